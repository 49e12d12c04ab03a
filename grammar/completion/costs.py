"""What each token costs: the fewest tokens that spell the shortest completion after it."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import msgspec
import numpy as np

from ..vocabulary import Vocabulary
from .automaton import DEAD, Automaton
from .nodes import RANKS, Nodes

Result = TypeVar("Result")
# A computation that yields often, so that its caller can spread it over several steps.
Work: TypeAlias = Generator[None, None, Result]

NO_END = 2**30  # the cost of a state from which no completion is known
_MAX_TOKEN_BYTES = 32  # longer tokens are not used to spell a completion
_UNKNOWN = -1
_RANKS = np.frombuffer(RANKS, np.uint8)


def run(work: Work[Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as stop:
            result: Result = stop.value
            return result


class CompletionCosts:
    """One grammar's automaton and costs. All its sequences share them, as a cache."""

    def __init__(self, nodes: bytes, vocabulary: Vocabulary) -> None:
        self.automaton = Automaton(msgspec.msgpack.decode(nodes, type=Nodes))
        self.start = self.automaton.start(0)
        self.highest: dict[tuple[int, int], int] = {}  # by state and the hash of its mask
        self.first_size = 0  # once it had followed its first output
        self._vocabulary = vocabulary
        self._tokens = {hash(b""): 0}  # by the hash of a text: its fewest tokens
        # The edges as an array, for the states that tokens have passed through. Each has a line of
        # 256 entries, which hold the offsets of other lines.
        self._table = np.full(256 * 64, _UNKNOWN, np.int32)
        self._offsets: dict[int, int] = {}  # by state
        self._states: list[int] = []  # by line
        self._offset(DEAD)

    @property
    def size(self) -> int:
        return self.automaton.size + self._table.nbytes + 100 * len(self._tokens)

    def of_tokens(self, state: int, token_ids: np.ndarray) -> Work[np.ndarray]:
        """Run all the tokens through the automaton at once, a byte of each at a time."""
        data, starts, lengths = self._vocabulary.packed
        order = np.argsort(~lengths[token_ids], kind="stable")  # the longest first
        by_length = token_ids[order]
        positions = starts[by_length]
        offsets = np.full(len(order), self._offset(state), np.int32)
        longer = len(order) - np.bincount(lengths[by_length]).cumsum()[:-1]
        for depth, count in enumerate(longer.tolist()):
            entries = offsets[:count] + data[depth:].take(positions[:count])
            found = self._table.take(entries)
            if found.min() == _UNKNOWN:
                for line in np.bincount(entries[found == _UNKNOWN] >> 8).nonzero()[0].tolist():
                    self._fill_line(line)
                    yield
                found = self._table.take(entries)
            offsets[:count] = found
            yield
        lines = offsets >> 8
        by_line = np.bincount(lines)
        for line in by_line.nonzero()[0].tolist():
            by_line[line] = yield from self.tokens_to_end(self._states[line])
        costs = np.empty(len(order), np.int32)
        costs[order] = by_line.take(lines)
        return costs

    def tokens_to_end(self, state: int) -> Work[int]:
        if (text := self.automaton.completion(state)) is None:
            return NO_END
        known, spellings = self._tokens, self._vocabulary.spellings
        # Most completions share their ends, so only the suffixes from `first` back are new.
        first = 0
        while hash(text[first:]) not in known:
            first += 1
            yield
        counts: dict[int, int] = {}  # by where the suffix starts
        for start in reversed(range(first)):
            count = NO_END
            for end in range(start + 1, min(start + _MAX_TOKEN_BYTES, len(text)) + 1):
                if text[start:end] in spellings:
                    count = min(count, 1 + (counts.get(end) or known[hash(text[end:])]))
            counts[start] = known[hash(text[start:])] = count
            yield
        return known[hash(text)]

    def _offset(self, state: int) -> int:
        if state not in self._offsets:
            self._offsets[state] = 256 * len(self._states)
            self._states.append(state)
            if self._offsets[state] == len(self._table):
                self._table = np.append(self._table, np.full_like(self._table, _UNKNOWN))
        return self._offsets[state]

    def _fill_line(self, line: int) -> None:
        by_rank = np.zeros(256, np.int32)  # the dead state's line is the first
        for each, after in self.automaton.edges(self._states[line]):
            if each & (each - 1):
                bits = np.frombuffer(each.to_bytes(32, "little"), np.uint8)
                by_rank[np.unpackbits(bits, bitorder="little").view(bool)] = self._offset(after)
            else:
                by_rank[each.bit_length() - 1] = self._offset(after)
        self._table[256 * line : 256 * (line + 1)] = by_rank[_RANKS]
