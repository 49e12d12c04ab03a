"""What an observer implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ..sampling import Batch


class Commit(NamedTuple):
    """The tokens that have just been accepted into one sequence's output."""

    sequence_id: int
    output_index: int  # the first token's index in the output
    token_ids: list[int]


class HostOutput(Protocol):
    def consume(self, commits: list[Commit | None]) -> Sequence[Sequence[Any] | None]:
        """For each logit row that has a commit, return a list with one JSON value for each token.

        A row's commit is None if it committed nothing, or its request didn't ask for this observer.
        """


class DeviceOutput(Protocol):
    def copy_to_host(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> HostOutput:
        """Pass each tensor through `copy`. The copies may be read once `consume` is called."""


class Observer(ABC):
    """A plug-in that sees the logits and the sampled tokens.

    `before_grammar` and `after_sample` are captured in CUDA graphs, once for each batch size. So
    they must not wait for the device, and their Python doesn't run on later steps.
    """

    name: str  # the name by which requests ask for it

    def is_active(self, batch: Batch) -> bool:
        """Called in each step where a request wants this observer. False makes its values null."""
        return True

    @abstractmethod
    def before_grammar(self, logits: torch.Tensor, batch: Batch) -> Any:
        """Read the model's logits, [rows, token_count]. Return a state, or None to skip."""

    @abstractmethod
    def after_sample(self, state: Any, token_ids: torch.Tensor) -> DeviceOutput:
        """`token_ids` is int64 [rows], and 0 for a row that drew nothing."""

    def on_end(self, sequence_id: int) -> None:  # noqa: B027
        """A sequence that asked for this observer has ended, for whatever reason."""


@dataclass(frozen=True)
class PerToken:
    """The usual output: row i of `values`, a number or a list, goes with logit row i's token."""

    values: torch.Tensor

    def copy_to_host(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "PerToken":
        return PerToken(copy(self.values))

    def consume(self, commits: list[Commit | None]) -> list[list[Any]]:
        return [[value] for value in self.values[: len(commits)].tolist()]
