"""Drafts from a small model. It has its own KV cache, with the target's rows and page numbers."""

from collections import deque

import numpy as np

from ...protocol.settings import EngineConfig
from ...protocol.steps import Chunk, Step
from ..forward_batch import TokenInputs
from ..host_tokens import HostTokenTable
from ..model_runner import ModelRunner
from ..sampling.sampler import Sampler
from ..transfer import Event
from .speculator import PendingChains, Speculator

_MAX_LAG = 64  # tokens
_IN_STEP = np.iinfo(np.int32).max


class ModelSpeculator(Speculator):
    """It prefills a prompt in the same steps as the target, so a prefix hit has its KV too.

    Drafting runs a row's last two tokens, since a wholly accepted draft's last token was never run.
    In steps without drafts it falls behind, and then catches up in one pass for many tokens.
    """

    def __init__(
        self,
        config: EngineConfig,
        target: ModelRunner,
        sampler: Sampler,
        runner: ModelRunner,
        host_tokens: HostTokenTable,
    ) -> None:
        super().__init__(config, target, sampler, runner.kv_cache)
        self._runner, self._lengths = runner, host_tokens.lengths
        self._max_tokens = config.max_num_batched_tokens  # of one forward pass
        # By row: the tokens that have their KV. _IN_STEP while it drafts, when only the device
        # knows how many there are: all but the last two.
        self._computed = np.zeros(len(self._lengths), np.int32)
        self._decoding = np.zeros(len(self._lengths), bool)
        self._drafting = np.zeros(len(self._lengths), bool)  # in this step
        self._replacements: list[Chunk] = []
        self._prefills: deque[Event] = deque(maxlen=2)

    def before_changes(self, step: Step) -> None:
        """A row's whole pages outlive it in the prefix cache, and a beam's in its children."""
        if step.removed_rows:
            rows, size = np.array(step.removed_rows), self._tables.page_size
            self._leave_step(rows := np.unique(rows[self._decoding[rows]]))
            parents = [request.parent_row for request in step.new_requests]
            forked = np.isin(rows, [row for row in parents if row is not None])
            ends = self._lengths[rows] - 1
            self._catch_up(rows[forked | (ends // size > self._computed[rows] // size)])
            self._decoding[rows] = False
        for request in step.new_requests:
            self._computed[request.row] = len(request.token_ids) - 1

    def launch(self, rows: np.ndarray, lengths: np.ndarray) -> PendingChains | None:
        self._catch_up(drafting := rows[lengths > 0])
        self._computed[drafting], self._drafting[drafting] = _IN_STEP, True
        return super().launch(rows, lengths)

    def replaced(self, rows: list[int], lengths: list[int]) -> None:
        self._replacements = [
            Chunk(row, int(self._lengths[row]), length, samples=False)
            for row, length in zip(rows, lengths, strict=True)
            if length
        ]

    def after_forward(self, step: Step) -> None:
        self._leave_step(plain := step.decode_rows[~self._drafting[step.decode_rows]])
        self._drafting[:], self._decoding[step.decode_rows] = False, True
        lags = self._lengths[plain] - self._computed[plain]
        if lags.max(initial=0) > _MAX_LAG or lags.sum() > self._max_tokens // 2 + 2 * len(lags):
            self._catch_up(plain)
        for chunk in step.chunks:
            self._computed[chunk.row] = chunk.start + chunk.count
        chunks = [Chunk(each.row, each.start, each.count, samples=False) for each in step.chunks]
        self._prefill(chunks + self._replacements)
        self._replacements = []

    def _fill_logits(self, inputs: TokenInputs, depth: int) -> None:
        count = len(inputs.rows)
        if not depth:
            packed = inputs.packed.new_empty(4, -(-count // 2) * 4)[:, : 2 * count]  # aligned
            packed.copy_(inputs.packed.repeat(1, 2))
            inputs = TokenInputs(packed)
            inputs.offsets[count:] -= (self._tables.lengths[inputs.rows[count:]] > 1).int()
        self._runner.model.lm_head(
            self._runner.forward_decoding(inputs)[:count], self._runner.logits
        )

    def _leave_step(self, rows: np.ndarray) -> None:
        """The host's lengths may be a step old, which only makes it compute some tokens again."""
        rows = rows[self._computed[rows] == _IN_STEP]
        self._computed[rows] = np.maximum(self._lengths[rows] - 2, 0)

    def _catch_up(self, rows: np.ndarray) -> None:
        """Up to the last token that the host knows, which the target may not have run yet."""
        rows = rows[self._computed[rows] < self._lengths[rows] - 1]
        columns = rows.tolist(), self._computed[rows].tolist(), (self._lengths[rows] - 1).tolist()
        self._prefill([Chunk(r, at, end - at, False) for r, at, end in zip(*columns, strict=True)])
        self._computed[rows] = self._lengths[rows] - 1

    def _prefill(self, chunks: list[Chunk]) -> None:
        """In as many passes as they need. Only a catch-up's may need more than one."""
        while chunks:
            taken, room = [], self._max_tokens
            while chunks and room:
                row, start, count = (chunk := chunks.pop(0)).row, chunk.start, chunk.count
                taken.append(Chunk(row, start, min(count, room), samples=False))
                if count > room:
                    chunks.insert(0, Chunk(row, start + room, count - room, samples=False))
                room -= taken[-1].count
            if len(self._prefills) == 2:  # FlashInfer has two sets of plan buffers
                self._prefills[0].wait()
            self._runner.run(np.empty(0, np.int32), taken)
            self._prefills.append(Event(self._tables.device))
