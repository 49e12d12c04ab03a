"""Asks the proposers in turn, until a row has a draft."""

import itertools

import numpy as np

from ...protocol.steps import NewRequest
from ...protocol.stopping import StopRule
from ..host_tokens import HostTokenTable
from ..parallel import Parallel
from ..sampling.drafts import Drafts
from ..sampling.sampler import CollectedSample, PendingSample
from .proposers import DraftRequest, Proposer


class Drafter:
    def __init__(
        self,
        proposers: list[Proposer],
        host_tokens: HostTokenTable,
        eos_ids: tuple[int, ...],
        parallel: Parallel,
    ) -> None:
        self._proposers = proposers
        self._host_tokens = host_tokens
        self._eos_ids = eos_ids
        self._parallel = parallel
        self._limits: dict[int, int] = {}  # by row: the length at which it ends
        self._stop_ids: dict[int, frozenset[int]] = {}

    def add(self, new_requests: list[NewRequest]) -> None:
        for request in new_requests:
            row, sampling = request.row, request.sampling
            self._limits[row] = request.prompt_len + sampling.max_tokens
            rule = StopRule(sampling, self._eos_ids, request.grammar_id is not None)
            self._stop_ids[row] = frozenset(rule.token_ids)
        rows = np.array([request.row for request in new_requests])
        for proposer in self._proposers:
            proposer.forget(rows, np.zeros_like(rows))

    def commit(self, pending: PendingSample, collected: CollectedSample) -> None:
        """Call it once the host token table has the step's tokens."""
        for row in collected.failures:
            self._limits[row] = 0
        if pending.drafts:  # the last token may stand where a rejected draft did
            for proposer in self._proposers:
                proposer.forget(pending.rows, self._host_tokens.lengths[pending.rows] - 1)

    def draft(self, rows: np.ndarray, limits: np.ndarray) -> Drafts | None:
        """No draft reaches `max_tokens` or holds a stop id, so only a sampled token can end one."""
        tokens, lengths = self._host_tokens.tokens, self._host_tokens.lengths[rows].tolist()
        requests = {  # by place in `rows`
            i: DraftRequest(row, tokens[row, :length], most)
            for i, (row, length, limit) in enumerate(
                zip(rows.tolist(), lengths, limits.tolist(), strict=True)
            )
            if (most := min(limit, self._limits[row] - length - 1)) > 0
            and tokens[row, length - 1] not in self._stop_ids[row]
        }
        # One line a row: its draft, then its sources, each padded with -1.
        table = np.full((len(rows), 2, limits.max() + 1), -1, np.int32)
        for proposer in self._proposers:
            if not requests:
                break
            for i, proposal in zip(requests, proposer.propose([*requests.values()]), strict=True):
                if proposal.token_ids:
                    draft = _before_stop(proposal.token_ids, self._stop_ids[requests[i].row])
                    table[i, 0, : len(draft)] = draft
                    table[i, 1, : len(proposal.sources)] = proposal.sources
            # A matcher may be late on one rank, and all must ask a draft model for the same rows.
            self._parallel.broadcast(table)
            # A source without its token is an answer too: rejection sampling must judge that stop.
            answered = (table[:, :, 0].max(1) >= 0).tolist()
            requests = {i: request for i, request in requests.items() if not answered[i]}
        return Drafts.of(rows, table[:, 0], table[:, 1]) if table.max() >= 0 else None


def _before_stop(token_ids: list[int], stop_ids: frozenset[int]) -> list[int]:
    return list(itertools.takewhile(lambda token_id: token_id not in stop_ids, token_ids))
