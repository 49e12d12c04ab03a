"""What each engine's adapter provides."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Masks = NDArray[np.int32]  # [rows, ceil(vocab_size / 32)]; token t is bit t % 32 of word t // 32


class Matcher(Protocol):
    """One request's place in its grammar. One thread at a time may use it."""

    engine: str

    def advance(self, token_ids: list[int]) -> bool:
        """False if a token is rejected or the engine gave up; the matcher is then spent."""

    def error(self) -> str: ...

    def rollback(self, count: int) -> None: ...

    def forced_tokens(self) -> list[int]:
        """Tokens that spell the start of the only text that can follow."""


class Grammar(Protocol):
    def matcher(self) -> Matcher: ...


class Batch(Protocol):
    """An engine's native calls for many of its own matchers. Both return the rows that failed."""

    def fill(self, matchers: Sequence[Any], rows: list[int], out: Masks) -> list[int]: ...

    def advance(
        self, matchers: Sequence[Any], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]: ...
