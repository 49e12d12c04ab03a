"""What each engine's adapter provides."""

import abc
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .vocabulary import Vocabulary

Masks = NDArray[np.int32]  # [rows, ceil(vocab_size / 32)]; token t is bit t % 32 of word t // 32


class Matcher(abc.ABC):
    """One sequence's state in its grammar. Only one thread at a time may use it."""

    engine: str

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # The number of EOS tokens accepted. They are counted here and never reach the engine, since
        # either engine may fail at its next call after one.
        self.ends = 0

    def advance(self, token_ids: list[int]) -> bool:
        """Accept the tokens.

        Returns False if one is rejected or the engine gives up. The matcher is then unusable.
        """
        for is_end, run in itertools.groupby(token_ids, self.vocabulary.eos_ids.__contains__):
            if is_end and self._is_satisfied():
                self.ends += len(list(run))
            elif is_end or self.ends or not self._consume(list(run)):
                return False
        return True

    def rollback(self, count: int) -> None:
        if count > self.ends:
            self._undo(count - self.ends)
        self.ends = max(self.ends - count, 0)

    @abc.abstractmethod
    def forced_text(self) -> bytes:
        """The only text that can come next, as used in jump-forward decoding."""

    @abc.abstractmethod
    def fork(self) -> "Matcher":
        """An independent copy."""

    def error(self) -> str:
        return "the grammar allows no such token"

    @abc.abstractmethod
    def _consume(self, token_ids: list[int]) -> bool: ...

    @abc.abstractmethod
    def _is_satisfied(self) -> bool: ...

    @abc.abstractmethod
    def _undo(self, count: int) -> None: ...


class Grammar(Protocol):
    @property
    def size(self) -> int:
        """Roughly how many bytes of memory the compiled grammar holds."""

    def matcher(self) -> Matcher: ...


class MatcherBatch(Protocol):
    """An engine's native calls for many of its matchers at once.

    Each returns the rows that failed.
    """

    def fill(self, matchers: Sequence[Any], rows: list[int], out: Masks) -> list[int]: ...

    def advance(
        self, matchers: Sequence[Any], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]: ...

    def prepare(
        self, matchers: Sequence[Any], token_ids: list[int], out: Masks
    ) -> Callable[[], Iterable[int]]:
        """Return one call that does `advance` and `fill` for all, running almost no Python."""
