"""Finds stop strings in a sequence's output.

If a stop string may be starting in a token, that whole token is held back, with its id and
logprobs, and is scanned again with the next one. So delivered output is never retracted, and a
resumed sequence has no state to restore here.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from ...protocol.sequences import Sequence
from .tokens import OutputToken


class StopScan(NamedTuple):
    ready: int  # how many of the tokens may be delivered
    matched: str | None = None
    cut: int = 0  # after a match, how many bytes of those tokens to keep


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
        """Search the tokens, whose bytes are `pieces`, for the stop string that ends first.

        `delivered` is the number of earlier output tokens. `last` says that no more will come.
        Under a constraint, a stop string counts only if the text before it is a complete match.
        """
        text = b"".join(pieces)
        if self._first_bytes.isdisjoint(text):
            return StopScan(len(tokens))
        bounds = [0, *accumulate(map(len, pieces))]

        def token_at(offset: int) -> int:
            return bisect_right(bounds, offset) - 1

        # As with a stop token, a stop string must end after the first `min_tokens` tokens.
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
            # A constraint is known to be satisfied only at token boundaries, so cut there.
            cut = bounds[token_at(start)] if self._constrained else end if self._include else start
            return StopScan(token_at(end - 1) + 1, text[start:end].decode(), cut)

        if not last:
            for start in range(max(len(text) - self._longest + 1, 0), len(text)):
                if text[start] in self._first_bytes and tokens[token_at(start)].satisfied:
                    tail = text[start:]
                    if any(stop.startswith(tail) for stop in self._stops):
                        return StopScan(token_at(start))
        return StopScan(len(tokens))
