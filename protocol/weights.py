"""Messages of a weight update.

The supervisor has every worker check the folder, and only then names it in the `Directory`. Each
scheduler sees the change, finishes its running sequences, and has its workers load the weights.
"""

from .control import Message, Weights
from .sequences import Answer, Call


class UpdateWeights(Call, frozen=True):
    """To the supervisor, which answers once every replica has loaded the weights."""

    folder: str
    version: str | None


class WeightsUpdated(Answer, frozen=True, kw_only=True):
    version: str


class CheckWeights(Message, frozen=True):
    weights: Weights


class WeightsChecked(Message, frozen=True):
    sender: int
    serial: int
    problem: str | None


class LoadWeights(Message, frozen=True):
    weights: Weights


class WeightsLoaded(Message, frozen=True):
    """From each worker to its scheduler, and then from the scheduler to the supervisor."""

    sender: int
    serial: int
