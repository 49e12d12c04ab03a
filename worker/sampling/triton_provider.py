"""The provider with our Triton kernels: one pass over the logits to sample, one for logprobs."""

import torch
import triton
import triton.language as tl

from ...protocol.errors import StartError
from .kernels import draw, history, scan, score
from .kernels.rows import CAPACITY, THREADS, SamplerArgs, Scratch
from .noise import GROUP
from .provider import Batch, Provider, Scores
from .tables import Needs, Tables

BANS = Needs.BAD_WORDS | Needs.HOLD
SCORES = Needs.LOGPROBS | Needs.ADJUSTED_LOGPROBS
# For the scan kernel and for the per-row kernels: how many groups of 64 ids a program reads at
# once, and the launch options. None may depend on the batch size, to keep sums batch-invariant.
PART, SCAN_LAUNCH = 32, {"num_warps": 4, "enable_fp_fusion": False}
TILE, ROW_LAUNCH = 64, {"num_warps": 8, "enable_fp_fusion": False, "maxnreg": 128}


class TritonProvider(Provider):
    variants = (~(BANS | SCORES), ~SCORES)

    def __init__(self, tables: Tables) -> None:
        if not (tables.needs.is_cuda or triton.knobs.runtime.interpret):
            raise StartError("The sampling backend 'triton' needs an NVIDIA GPU.")
        super().__init__(tables._replace(allowed=tables.allowed.view(torch.int64)))
        rows, self._width = len(tables.needs), tables.counts.shape[1]
        self._groups = max(triton.next_power_of_2(self._width // GROUP), THREADS.value)

        def buffer(width: int, dtype: torch.dtype) -> torch.Tensor:
            fill = -torch.inf if dtype.is_floating_point else 0
            return torch.full((rows, width), fill, dtype=dtype, device=tables.needs.device)

        self._scratch = Scratch(
            maxima=buffer(self._groups, torch.float32),
            parts=buffer(2 * self._groups // PART, torch.float32),
            banned=buffer(self._groups, torch.int64),
            floor=buffer(1, torch.float32),
            listed=buffer(self._groups, torch.int32),
            candidates=buffer(CAPACITY.value, torch.float32),
            candidate_ids=buffer(CAPACITY.value, torch.int32),
        )
        self._scratch.parts[:, self._groups // PART :] = 0  # the mass of parts past the end

    def draw(self, logits: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        args, rows = self._args(logits, batch, out), len(logits)
        if batch.needs & BANS:
            history.ban[(rows,)](args, self.tables.held_ids.shape[1], **ROW_LAUNCH)
        scan.scan[triton.cdiv(batch.token_count, PART * GROUP), rows](args, False, **SCAN_LAUNCH)
        draw.draw[(rows,)](args, **ROW_LAUNCH)

    def score(
        self, logits: torch.Tensor, batch: Batch, token_ids: torch.Tensor, out: Scores
    ) -> None:
        args, rows = self._args(logits, batch, token_ids), len(logits)
        scan.scan[triton.cdiv(batch.token_count, PART * GROUP), rows](args, True, **SCAN_LAUNCH)
        score.score[(rows,)](args, out, out.top.shape[1], **ROW_LAUNCH)

    def commit(self, batch: Batch, token_ids: torch.Tensor) -> None:
        sizes = batch.padding_row, self.tables.tokens.shape[1], self._width
        history.commit[(len(token_ids),)](
            self.tables, batch.rows, batch.offsets, token_ids, *sizes, num_warps=1
        )

    def _args(self, logits: torch.Tensor, batch: Batch, token_ids: torch.Tensor) -> SamplerArgs:
        sizes = logits.stride(0), batch.token_count, self.tables.tokens.shape[1], self._width
        constants = *sizes, self._groups, PART, TILE
        return SamplerArgs(
            logits,
            batch.rows,
            batch.mask_index,
            batch.offsets,
            batch.masks.view(torch.int64),
            token_ids,
            self.tables,
            self._scratch,
            *map(tl.constexpr, constants),
        )
