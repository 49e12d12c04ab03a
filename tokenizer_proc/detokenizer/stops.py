"""Finds stop strings in a sequence's output.

If a stop string may be starting in a token, that whole token is held back, with its id and
logprobs, and is scanned again with the next one. So delivered output is never retracted.

Stop strings apply to the answer. Only those that hold the closing marker also end the thinking.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from ...protocol.sequences import Delta, Finish, Sequence
from ..formats import THINK_FORMATS
from ..formats.parser import OutputParser
from .tokens import OutputToken


class StopScan(NamedTuple):
    ready: int  # how many of the tokens may be delivered
    matched: str | None = None
    cut: int = 0  # after a match, how many bytes of those tokens to keep


class _AnswerFinder:
    """Finds where the answer starts. The reply's own parser can't: it gets no held tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self.delivered = 0  # bytes
        self._parsed = 0
        self._parser = OutputParser(sequence.text, sequence.constraint)

    def locate(self, text: bytes, last: bool) -> tuple[int, bool]:
        """Return where in the undelivered text the answer may start, and whether it does."""
        reply = self._parser.reply
        if not reply.answering:
            # Markers are ASCII, and as Latin-1 a position in the text is one in its bytes.
            new = text[self._parsed - self.delivered :].decode("latin-1")
            self._parsed += len(new)
            self._parser.feed([new], Delta(0, finish=Finish("length") if last else None))
        if reply.answer_from is None:
            return len(text), False
        return max(reply.answer_from - self.delivered, 0), reply.answering


class StopChecker:
    def __init__(self, sequence: Sequence) -> None:
        self._stops = [stop.encode() for stop in sequence.text.stop]
        self._first_bytes = frozenset(stop[0] for stop in self._stops)
        self._longest = max(map(len, self._stops))
        self._include = sequence.text.include_stop
        self._constrained = sequence.constraint is not None
        self._min_tokens = sequence.sampling.min_tokens
        self._answer, self._stops_in_thinking = None, set[bytes]()
        if (name := sequence.text.reasoning_format) and not sequence.text.prefill:
            self._answer, end = _AnswerFinder(sequence), THINK_FORMATS[name].end.encode()
            self._stops_in_thinking = {stop for stop in self._stops if end in stop}

    def replay(self, text: bytes) -> None:
        """Pass over the output that a resumed sequence had delivered."""
        if self._answer:
            self._answer.locate(text, False)
            self._answer.delivered = len(text)

    def scan(
        self, tokens: list[OutputToken], pieces: list[bytes], delivered: int, last: bool
    ) -> StopScan:
        """Search the tokens, whose bytes are `pieces`, for the stop string that ends first.

        `delivered` is the number of earlier output tokens. `last` says that no more will come.
        Under a constraint, a stop string counts only if the text before it is a complete match.
        """
        text = b"".join(pieces)
        answer = self._answer.locate(text, last) if self._answer else (0, True)
        found = StopScan(len(tokens))
        if not self._first_bytes.isdisjoint(text):
            found = self._search(tokens, pieces, delivered, last, *answer)
        if self._answer:
            self._answer.delivered += sum(map(len, pieces[: found.ready]))
        return found

    def _search(
        self,
        tokens: list[OutputToken],
        pieces: list[bytes],
        delivered: int,
        last: bool,
        answer_start: int,
        answering: bool,
    ) -> StopScan:
        text = b"".join(pieces)
        bounds = [0, *accumulate(map(len, pieces))]

        def token_at(offset: int) -> int:
            return bisect_right(bounds, offset) - 1

        # As with a stop token, a stop string must end after the first `min_tokens` tokens.
        protected = bounds[min(max(self._min_tokens - delivered, 0), len(tokens))]
        matches = []
        for stop in self._stops if answering else self._stops_in_thinking:
            first = 0 if stop in self._stops_in_thinking else answer_start
            start = text.find(stop, max(protected - len(stop) + 1, first))
            while start >= 0 and not tokens[token_at(start)].satisfied:
                start = text.find(stop, start + 1)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            # A constraint is known to be satisfied only at token boundaries, so cut there.
            cut = bounds[token_at(start)] if self._constrained else end if self._include else start
            return StopScan(token_at(end - 1) + 1, text[start:end].decode(), cut)

        if last:
            return StopScan(len(tokens))
        # Text that may yet turn out to be the answer is held too.
        undecided = len(text) if answering else answer_start
        for start in range(max(len(text) - self._longest + 1, 0), undecided):
            if text[start] in self._first_bytes and tokens[token_at(start)].satisfied:
                tail = text[start:]
                stops = self._stops if start >= answer_start else self._stops_in_thinking
                if any(stop.startswith(tail) for stop in stops):
                    return StopScan(token_at(start))
        return StopScan(token_at(undecided))
