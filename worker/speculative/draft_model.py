"""Drafts from a small model, which shares the rows and the page numbers of the large one."""

import numpy as np

from ...protocol.steps import Chunk
from ..runner import Runner
from ..sampling.sampler import Sampler
from ..transfer import Fence, to_host
from .proposers import History, Proposal, Proposer


class ModelProposer(Proposer):
    """It computes a row's KV only once drafts are wanted, so it costs nothing while they aren't."""

    def __init__(self, runner: Runner, sampler: Sampler, max_tokens: int) -> None:
        self._runner = runner
        self._sampler = sampler
        self._max_tokens = max_tokens  # of one forward pass

    def propose(self, limits: list[tuple[History, int]]) -> list[Proposal]:
        for history, _ in limits:
            self._catch_up(history)
        rounds, place = [], 0
        for offset in range(max(limit for _, limit in limits)):
            index = [i for i, (_, limit) in enumerate(limits) if limit > offset]
            rows = [limits[i][0].row for i in index]
            # After a wholly accepted draft, its last token has not been run either.
            behind = [h.row for h, _ in limits if not offset and h.draft_computed < h.length - 1]
            offsets = np.array([offset] * len(rows) + [-1] * len(behind), np.int32)
            self._runner.run(np.array(rows + behind, np.int32), offsets=offsets)
            drawn = self._sampler.propose(np.array(rows, np.int32), offset, place)
            rounds.append((index, place, to_host(drawn)))
            place += len(rows)
        Fence(self._runner.tables.device).wait()

        proposals = [Proposal([], []) for _ in limits]
        for offset, (index, place, drawn) in enumerate(rounds):
            for number, (i, token_id) in enumerate(zip(index, drawn.tolist(), strict=True)):
                if token_id >= 0 and len(proposals[i].token_ids) == offset:
                    proposals[i].token_ids.append(token_id)
                    proposals[i].sources.append(place + number)
        for (history, _), proposal in zip(limits, proposals, strict=True):
            history.draft_computed = history.length + len(proposal.token_ids) - 1
        return proposals

    def _catch_up(self, history: History) -> None:
        """Up to its last two tokens, which run with the first draft."""
        while (count := min(history.length - 2 - history.draft_computed, self._max_tokens)) > 0:
            chunk = Chunk(history.row, history.draft_computed, count, samples=False)
            self._runner.run(np.empty(0, np.int32), [chunk])
            history.draft_computed += count
            Fence(self._runner.tables.device).wait()  # only two prefills may be planned at a time
