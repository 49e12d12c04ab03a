"""`Ops` on a GPU: each operation is one kernel, with float32 arithmetic."""

import torch

from ..forward_batch import QKV, TokenInputs
from ..layers.ops import LinearWeights, NormWeights, Ops, Residual
from ..rows import RowTables
from .activation import gated_activation
from .gemm import beats_cublas, gemm
from .gemv import gemv, normed_gemv, suits_gemv
from .inputs import prepare_inputs
from .norm import add_norm
from .rope_kv import rope_and_cache


class FusedOps(Ops):
    def __init__(self, invariant: bool) -> None:
        """`invariant`: give a token the same bits in any batch. That rules out cuBLAS and GEMV."""
        self._invariant = invariant

    def prepare_inputs(self, tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
        return prepare_inputs(tables, inputs)

    def add_norm(self, x: Residual, norm: NormWeights) -> torch.Tensor:
        return add_norm(x, norm)

    def linear(
        self, x: torch.Tensor, layer: LinearWeights, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if not self._invariant and suits_gemv(x):
            return gemv(x, layer, out)
        if self._invariant or beats_cublas(x, layer.weight):
            return gemm(x, layer, False, self._invariant, out)
        return super().linear(x, layer, out)

    def gated_linear(self, x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
        if self._invariant or beats_cublas(x, layer.weight):
            return gemm(x, layer, True, self._invariant)
        return gated_activation(super().linear(x, layer))

    def normed_linear(
        self, x: Residual, norm: NormWeights, layer: LinearWeights, gated: bool
    ) -> tuple[torch.Tensor, Residual]:
        if not self._invariant and suits_gemv(x.stream):
            return normed_gemv(x, norm, layer, gated)
        return super().normed_linear(x, norm, layer, gated)

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        qk_norm: NormWeights | None,
        rotations: torch.Tensor | None,
        slots: torch.Tensor,
        kv: torch.Tensor,
    ) -> QKV:
        return rope_and_cache(qkv, qk_norm, rotations, slots, kv)
