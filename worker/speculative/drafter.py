"""Makes a step's drafts: a model's on the device, and those of the host's proposers in turn."""

import itertools

import numpy as np

from ...protocol.errors import Failure
from ...protocol.steps import NewRequest, Step
from ...protocol.stopping import StopRule
from ..host_tokens import HostTokenTable
from ..parallel import Parallel
from ..sampling.drafts import Drafts
from .proposers import DraftRequest, Proposer
from .speculator import PendingChains, Speculator
from .trees import PendingTrees, TreeSpeculator


class Drafter:
    """A step with drafts calls `launch`, then `draft` before its forward pass, and `complete`.

    No draft reaches `max_tokens` or holds a stop id, so only a sampled token can end a sequence.
    """

    def __init__(
        self,
        proposers: list[Proposer],
        host_tokens: HostTokenTable,
        eos_ids: tuple[int, ...],
        parallel: Parallel,
        speculator: Speculator | None = None,
        trees: TreeSpeculator | None = None,
    ) -> None:
        self.speculator, self.trees = speculator, trees
        self._proposers = proposers
        self._host_tokens = host_tokens
        self._eos_ids = eos_ids
        self._parallel = parallel
        self._limits: dict[int, int] = {}  # by row: the length at which it ends
        self._stop_ids: dict[int, frozenset[int]] = {}
        self._any_stop_ids: set[int] = set()  # of any row so far
        self._has_proposer = np.zeros(len(host_tokens.lengths), bool)
        self._pending: PendingChains | PendingTrees | None = None

    def add(self, new_requests: list[NewRequest]) -> None:
        for request in new_requests:
            row, sampling = request.row, request.sampling
            constrained = request.grammar_id is not None
            self._limits[row] = request.prompt_len + sampling.max_tokens
            self._stop_ids[row] = frozenset(
                StopRule(sampling, self._eos_ids, constrained).token_ids
            )
            self._any_stop_ids |= self._stop_ids[row]
            self._has_proposer[row] = any(
                constrained or not each.needs_grammar for each in self._proposers
            )

    def note_failures(self, failures: dict[int, Failure]) -> None:
        for row in failures:
            self._limits[row] = 0

    def launch(self, step: Step) -> bool:
        """Start the device's drafts. Returns whether the host's need the last step's tokens."""
        rows, limits = step.decode_rows, step.draft_limits
        assert limits is not None
        if self.trees and step.draft_trees:
            self._pending = self.trees.launch(rows, limits)
            return False
        if self.speculator:
            self._pending = self.speculator.launch(rows, np.minimum(limits, step.draft_depth))
        return bool(np.count_nonzero(self._has_proposer[rows] * limits))

    def draft(self, rows: np.ndarray, limits: np.ndarray) -> Drafts | None:
        """The logit rows of the forward pass. Drafts that are still on the device have no ids.

        None if there are no drafts, or they are trees, whose forward pass has been launched.
        """
        if isinstance(pending := self._pending, PendingTrees):
            return None
        table = self._propose(rows, limits)
        if pending is None:
            return None if table is None else Drafts.of(rows, table)
        if table is None:
            return pending.lay_out(rows)
        self._pending = None
        return self._merge(rows, table, pending)

    def complete(self, drafts: Drafts | None) -> Drafts | None:
        """Wait for the device's drafts, if `draft` hasn't, and cut them at stop ids."""
        pending, self._pending = self._pending, None
        if isinstance(pending, PendingTrees):
            drafts = pending.collect()
        elif pending and drafts:
            drafts = pending.fill_in(drafts)
        if not (drafts and self.speculator):
            return drafts
        token_ids = drafts.token_ids.tolist()
        for token_id in self._any_stop_ids.intersection(token_ids):
            for i in (drafts.token_ids == token_id).nonzero()[0].tolist():
                if token_id in self._stop_ids[drafts.rows[i]]:
                    drafts.cut(i)
        return drafts

    def _propose(self, rows: np.ndarray, limits: np.ndarray) -> np.ndarray | None:
        """The host's drafts: a line for each row, padded with at least one -1."""
        if not len(index := (self._has_proposer[rows] * limits).nonzero()[0]):
            return None
        tokens, lengths = self._host_tokens.tokens, self._host_tokens.lengths[rows]
        columns = (each.tolist() for each in (index, rows[index], lengths[index], limits[index]))
        requests = {  # by place in `rows`
            i: DraftRequest(row, tokens[row, :length], most)
            for i, row, length, limit in zip(*columns, strict=True)
            if (most := min(limit, self._limits[row] - length - 1)) > 0
            and tokens[row, length - 1] not in self._stop_ids[row]
        }
        table = np.full((len(rows), limits.max() + 1), -1, np.int32)
        for proposer in self._proposers:
            if not requests:
                break
            for i, draft in zip(requests, proposer.propose([*requests.values()]), strict=True):
                if draft := _before_stop(draft, self._stop_ids[requests[i].row]):
                    table[i, : len(draft)] = draft
            requests = {i: request for i, request in requests.items() if table[i, 0] < 0}
        self._parallel.broadcast(table)  # a matcher may be late on one rank
        return table if table.max() >= 0 else None

    def _merge(self, rows: np.ndarray, table: np.ndarray, pending: PendingChains) -> Drafts:
        """The host's draft replaces the model's, unless that starts with it and so goes further.

        Under rejection sampling it always does, since a choice by the sample would bias it.
        """
        assert self.speculator
        chains, (own, sources) = pending.collect(), np.full((2, *table.shape), -1, np.int32)
        own[pending.index, : chains.shape[1]] = chains
        sources[pending.index, : chains.shape[1]] = np.where(chains >= 0, pending.sources.T, -1)
        differs = (table >= 0) & ((table != own) | self.speculator.is_sampled_apart)
        replaced = differs.any(1)
        own[replaced], sources[replaced] = table[replaced], -1
        self.speculator.replaced(rows[replaced].tolist(), (table[replaced] >= 0).sum(1).tolist())
        return Drafts.of(rows, own, sources)


def _before_stop(token_ids: list[int], stop_ids: frozenset[int]) -> list[int]:
    return list(itertools.takewhile(lambda token_id: token_id not in stop_ids, token_ids))
