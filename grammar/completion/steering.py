"""Keeps one sequence on a path to a valid end within its `max_tokens`."""

import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from ...protocol.grammars import CompletionSource
from ..vocabulary import Vocabulary
from .automaton import DEAD
from .costs import NO_END, CompletionCosts, Work

MAX_CACHE_BYTES = 64 << 20  # a grammar's costs start afresh once they have grown by this much
_KEPT_UNUSED = 8  # grammars whose costs outlive their sequences


class CostCache:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._by_nodes = weakref.WeakValueDictionary[bytes, CompletionCosts]()
        self._recent = deque[CompletionCosts](maxlen=_KEPT_UNUSED)

    def get(self, nodes: bytes) -> CompletionCosts:
        costs = self._by_nodes.get(nodes)
        if costs is None or (costs.first_size and costs.size > costs.first_size + MAX_CACHE_BYTES):
            costs = self._by_nodes[nodes] = CompletionCosts(nodes, self.vocabulary)
            self._recent.append(costs)
        return costs


class NarrowedMask(NamedTuple):
    bits: np.ndarray
    by_budget: bool  # a token was removed only because too few are left after it


class Steering:
    """A mask depends only on the output, so every rank, and a resumed sequence, gets the same."""

    def __init__(self, source: CompletionSource, max_tokens: int, cache: CostCache) -> None:
        self._source, self._max_tokens, self._cache = source, max_tokens, cache
        self._vocabulary = cache.vocabulary
        self._brackets = source.prefill.count(b"[") + source.prefill.count(b"{")
        self._counted = 0  # the output tokens whose brackets have been counted
        self._costs: CompletionCosts | None = None
        self._state, self._followed = DEAD, 0
        self._last: tuple[tuple[int, int], np.ndarray, np.ndarray] | None = None

    def free_tokens(self, output: np.ndarray) -> int:
        """How many tokens can be sampled before any could be too costly. This follows no grammar.

        JSON recurses only through a bracket, so those bound the length of a completion.
        """
        source, (brackets, most) = self._source, self._vocabulary.brackets
        self._brackets += int(brackets[output[self._counted :]].sum())
        self._counted = len(output)
        spare = self._max_tokens - len(output) - 1
        spare -= source.reserve + source.reserve_per_bracket * self._brackets
        return max(spare // (1 + source.reserve_per_bracket * most), 0)

    def narrow(self, output: np.ndarray, mask: np.ndarray) -> Work[NarrowedMask | None]:
        """Remove from the engine's mask the tokens after which no end fits. None removes none."""
        costs, vocabulary = self._cache.get(self._source.nodes), self._vocabulary
        follow = costs.automaton.follow
        if costs is not self._costs:
            self._costs, self._state, self._followed, self._last = costs, costs.start, 0, None
            for byte in self._source.prefill:
                self._state = follow(self._state, bytes([byte]))
                yield
        for token_id in output[self._followed :].tolist():
            self._state = follow(self._state, vocabulary.spelled[token_id])
            self._followed += 1
            yield
        costs.first_size = costs.first_size or costs.size
        left = self._max_tokens - len(output) - 2  # without this token and the EOS
        key = self._state, hash(mask.tobytes())
        if self._state == DEAD or costs.highest.get(key, NO_END) <= left:
            return None
        if not self._last or self._last[0] != key:
            bits = np.unpackbits((mask & ~vocabulary.end_mask).view(np.uint8), bitorder="little")
            token_ids = bits.view(bool).nonzero()[0].astype(np.int32)
            self._last = key, token_ids, (yield from costs.of_tokens(self._state, token_ids))
            costs.highest[key] = int(self._last[2].max(initial=-1))
        _, token_ids, needed = self._last
        if costs.highest[key] <= left:
            return None
        ends = mask & vocabulary.end_mask
        if not ends.any():  # never leave no token, even if the engine refuses the completion
            left = max(left, int(needed.min()))
        by_budget = bool(np.count_nonzero((needed > left) & (needed < NO_END)))
        return NarrowedMask(vocabulary.mask_of(token_ids[needed <= left]) | ends, by_budget)
