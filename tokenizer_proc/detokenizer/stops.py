"""Stop strings.

A token in which one may be starting is withheld whole, with its id and logprobs, and scanned
again with the next. So nothing that was delivered is ever taken back, and a resumed sequence
has no state to recover here.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from ...protocol.sequences import Sequence
from .tokens import OutputToken


class StopScan(NamedTuple):
    ready: int  # tokens that may be delivered
    matched: str | None = None
    cut: int = 0  # with a match: the bytes of these tokens to keep


class StopChecker:
    def __init__(self, sequence: Sequence) -> None:
        self._stops = [stop.encode() for stop in sequence.text.stop]
        self._first_bytes = frozenset(stop[0] for stop in self._stops)
        self._longest = max(map(len, self._stops))
        self._include = sequence.text.include_stop
        self._constrained = sequence.constraint is not None
        self._min_tokens = sequence.sampling.min_tokens

    def scan(
        self, tokens: list[OutputToken], pieces: list[bytes], delivered: int, last: bool
    ) -> StopScan:
        """`delivered` tokens came before these, and none comes after them if they are `last`."""
        text = b"".join(pieces)
        if self._first_bytes.isdisjoint(text):
            return StopScan(len(tokens))
        bounds = [0, *accumulate(map(len, pieces))]

        def token_at(offset: int) -> int:
            return bisect_right(bounds, offset) - 1

        # As with a stop id, the token that completes it must come after the first `min_tokens`.
        protected = bounds[min(max(self._min_tokens - delivered, 0), len(tokens))]
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(protected - len(stop) + 1, 0))
            while start >= 0 and not tokens[token_at(start)].satisfied:
                start = text.find(stop, start + 1)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            # Only at the token's start is the constraint known to be satisfied.
            cut = bounds[token_at(start)] if self._constrained else end if self._include else start
            return StopScan(token_at(end - 1) + 1, text[start:end].decode(), cut)

        if not last:
            for start in range(max(len(text) - self._longest + 1, 0), len(text)):
                if text[start] in self._first_bytes and tokens[token_at(start)].satisfied:
                    tail = text[start:]
                    if any(stop.startswith(tail) for stop in self._stops):
                        return StopScan(token_at(start))
        return StopScan(len(tokens))
