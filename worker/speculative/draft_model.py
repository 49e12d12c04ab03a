"""Drafts from a small model. It has its own KV cache, with the target's rows and page numbers."""

import numpy as np

from ...protocol.steps import Chunk
from ..model_runner import ModelRunner
from ..sampling.sampler import Sampler
from ..transfer import Event, to_host
from .proposers import DraftRequest, Proposal, Proposer


class ModelProposer(Proposer):
    """It computes a row's KV only once drafts are wanted, so it costs nothing while they aren't."""

    def __init__(self, runner: ModelRunner, sampler: Sampler, max_tokens: int) -> None:
        self._runner = runner
        self._sampler = sampler
        self._max_tokens = max_tokens  # of one forward pass
        self._computed = np.zeros(len(runner.tables.lengths), np.int32)  # tokens that have their KV

    def forget(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        self._computed[rows] = np.minimum(self._computed[rows], lengths)

    def propose(self, requests: list[DraftRequest]) -> list[Proposal]:
        for request in requests:
            self._catch_up(request.row, len(request.token_ids) - 2)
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
            self._computed[request.row] = len(request.token_ids) + len(proposal.token_ids) - 1
        return proposals

    def _catch_up(self, row: int, length: int) -> None:
        for start in range(self._computed[row], length, self._max_tokens):
            chunk = Chunk(row, start, min(length - start, self._max_tokens), samples=False)
            self._runner.run(np.empty(0, np.int32), [chunk])
            Event(self._runner.tables.device).wait()  # FlashInfer has two sets of plan buffers
