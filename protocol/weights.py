"""Messages of a weight update.

Every worker first checks the folder. The supervisor then takes the `Directory` through two states:

    draining  Fronts hold back the requests that haven't started, and say when the others are done.
    loading   Each scheduler has its workers load `next_weights`.

It ends with "serving", where `weights` are the new ones, or still the old ones if any load failed.
A scheduler runs requests only while its workers have exactly those, and loads them if they don't.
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


class Drained(Message, frozen=True):
    """A front has no request left that has started on the old weights."""

    sender: int
    serial: int


class LoadWeights(Message, frozen=True):
    weights: Weights


class LoadProgress(Message, frozen=True):
    """From a worker to its scheduler's watchdog, before each tensor."""

    sender: int
    size: int  # in bytes


class WeightsLoaded(Message, frozen=True):
    """From each worker to its scheduler, and then from the scheduler to the supervisor."""

    sender: int
    serial: int
    problem: str | None = None
