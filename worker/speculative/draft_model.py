"""Drafts from a small model. It has its own KV cache, with the target's rows and page numbers."""

import numpy as np

from ...protocol.steps import Chunk
from ..model_runner import ModelRunner
from ..sampling.sampler import Sampler
from ..transfer import Event, to_host
from .proposers import DraftRequest, Proposal, Proposer


class ModelProposer(Proposer):
    """It computes a row's KV only once drafts are wanted, so it costs nothing while they aren't.

    That prefill is one forward pass a step, and a row gets no draft until it has caught up. A page
    that rows share is computed once.
    """

    def __init__(self, runner: ModelRunner, sampler: Sampler, max_tokens: int) -> None:
        self._runner = runner
        self._sampler = sampler
        self._max_tokens = max_tokens  # of one forward pass
        self._computed = np.zeros(len(runner.tables.lengths), np.int32)  # tokens that have their KV
        # By page: a hash of all the tokens up to its end, if it has their KV. Otherwise 0.
        self._page_hashes = np.zeros(0, np.uint64)
        positions = runner.tables.tokens.shape[1]
        self._hash_factors = np.random.default_rng(0).integers(1, 2**64, positions, np.uint64)

    def forget(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        self._computed[rows] = np.minimum(self._computed[rows], lengths)

    def propose(self, requests: list[DraftRequest]) -> list[Proposal]:
        ready = self._catch_up(requests)
        self.catching_up = len(ready) < len(requests)
        drafts = dict(zip((r.row for r in ready), self._draft(ready) if ready else (), strict=True))
        return [drafts.get(request.row, Proposal([])) for request in requests]

    def _draft(self, requests: list[DraftRequest]) -> list[Proposal]:
        # After a wholly accepted draft, its last token has not been run either.
        behind = [
            request.row
            for request in requests
            if self._computed[request.row] < len(request.token_ids) - 1
        ]
        rounds, place = [], 0
        for offset in range(max(request.max_tokens for request in requests)):
            index = [i for i, request in enumerate(requests) if request.max_tokens > offset]
            rows = [requests[i].row for i in index]
            offsets = np.array([offset] * len(rows) + [-1] * len(behind), np.int32)
            self._runner.run(np.array(rows + behind, np.int32), offsets=offsets)
            drawn = self._sampler.propose(np.array(rows, np.int32), offset, place)
            rounds.append((index, place, to_host(drawn)))
            place, behind = place + len(rows), []
        Event(self._runner.tables.device).wait()

        proposals = [Proposal([], []) for _ in requests]
        for offset, (index, place, drawn) in enumerate(rounds):
            for number, (i, token_id) in enumerate(zip(index, drawn.tolist(), strict=True)):
                if token_id >= 0 and len(proposals[i].token_ids) == offset:
                    proposals[i].token_ids.append(token_id)
                    proposals[i].sources.append(place + number)
        for request, proposal in zip(requests, proposals, strict=True):
            last = len(request.token_ids) - 1
            self._computed[request.row] = last + len(proposal.token_ids)
            self._note_overwritten(request.row, last, last + request.max_tokens)
        return proposals

    def _catch_up(self, requests: list[DraftRequest]) -> list[DraftRequest]:
        """Prefill within the budget. Returns the requests that lack at most two tokens' KV."""
        ready, chunks, budget = [], [], self._max_tokens
        for request in requests:
            row, known = request.row, request.token_ids[:-2]
            if budget and self._computed[row] < len(known):
                if (chunk := self._next_chunk(row, known, budget)).count:
                    chunks.append(chunk)
                budget -= chunk.count
            if self._computed[row] >= len(known):
                ready.append(request)
        if chunks:
            self._runner.run(np.empty(0, np.int32), chunks)
            Event(self._runner.tables.device).wait()  # FlashInfer has two sets of plan buffers
        return ready

    def _next_chunk(self, row: int, token_ids: np.ndarray, budget: int) -> Chunk:
        """Skip the pages that already have these tokens' KV, and count the chunk as computed."""
        size = self._runner.tables.page_size
        pages = self._runner.tables.host_pages[row, : len(token_ids) // size]
        if (missing := pages.max(initial=0) + 1 - len(self._page_hashes)) > 0:
            self._page_hashes = np.pad(self._page_hashes, (0, missing))
        terms = (token_ids.astype(np.uint64) + 1) * self._hash_factors[: len(token_ids)]
        hashes = terms.cumsum()[size - 1 :: size]
        cached = np.logical_and.accumulate(self._page_hashes[pages] == hashes).sum()
        start = int(max(self._computed[row], cached * size))
        end = self._computed[row] = min(start + budget, len(token_ids))
        self._note_overwritten(row, start, end)
        self._page_hashes[pages[: end // size]] = hashes[: end // size]
        return Chunk(row, start, end - start, samples=False)

    def _note_overwritten(self, row: int, start: int, end: int) -> None:
        size = self._runner.tables.page_size
        pages = self._runner.tables.host_pages[row, start // size : -(-end // size)]
        self._page_hashes[pages[pages < len(self._page_hashes)]] = 0
