"""`Ops` on a GPU: each operation is one kernel, with float32 arithmetic."""

import torch

from ..forward_batch import QKV, Rotations, TokenInputs
from ..layers.experts import Experts, Routing
from ..layers.ops import Activation, HeadNorms, LinearWeights, NormWeights, Ops, Residual
from ..lora import LoraLinear
from ..rows import RowTables
from .activation import gated_activation, quantize, soft_cap
from .fp8_gemm import fp8_experts_gemm, fp8_gemm
from .gates import add_gated, gate_heads
from .gemm import beats_cublas, gemm
from .gemv import gemv, normed_gemv, suits_gemv
from .inputs import prepare_inputs
from .lora import add_lora
from .moe_gemm import experts_gemm, quantized_experts_gemm
from .moe_gemv import experts_gemv
from .norm import add_norm, add_norm_to_fp8, mean_square
from .rope_kv import rope_and_cache
from .routing import COUNT_STRIDE, ExpertLists, route

MAX_EXPERT_GEMV_TOKENS = 4  # more share enough experts for the grouped GEMM to read less


class FusedOps(Ops):
    def __init__(self, invariant: bool) -> None:
        """`invariant`: give a token the same bits in any batch. That rules out cuBLAS and GEMV."""
        self._invariant = invariant

    def prepare_inputs(self, tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
        return prepare_inputs(tables, inputs)

    def add_norm(
        self,
        x: Residual,
        norm: NormWeights,
        base: torch.Tensor | None = None,
        multiplier: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return add_norm(x, norm, base, multiplier)

    def mean_square(self, x: torch.Tensor) -> torch.Tensor:
        return mean_square(x)

    def uses_gemv(self, tokens: int) -> bool:
        return tokens == 1 and not self._invariant

    def linear(
        self, x: torch.Tensor, layer: LinearWeights, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if not self._invariant and suits_gemv(x):
            return gemv(x, layer, out)
        if layer.scales is not None:
            assert out is None
            return fp8_gemm(quantize(x), layer, self._invariant)
        if self._invariant or beats_cublas(x, layer.weight):
            return gemm(x, layer, None, self._invariant, out)
        return super().linear(x, layer, out)

    def gated_linear(
        self, x: torch.Tensor, layer: LinearWeights, activation: Activation
    ) -> torch.Tensor:
        if layer.scales is not None:
            if not self._invariant and suits_gemv(x):
                return gemv(x, layer, None, activation)
        elif self._invariant or beats_cublas(x, layer.weight):
            return gemm(x, layer, activation, self._invariant)
        return gated_activation(self.linear(x, layer), activation)

    def gated_activation(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        return gated_activation(gate_up, activation)

    def linear_of_gated(
        self, gate_up: torch.Tensor, activation: Activation, layer: LinearWeights
    ) -> torch.Tensor:
        return fp8_gemm(quantize(gate_up, activation), layer, self._invariant)

    def add_lora(
        self,
        base: torch.Tensor,
        x: torch.Tensor,
        layer: LoraLinear,
        slots: torch.Tensor,
        activation: Activation | None,
    ) -> torch.Tensor:
        return add_lora(base, x, layer, slots, activation)

    def normed_linear(
        self, x: Residual, norm: NormWeights, layer: LinearWeights, activation: Activation | None
    ) -> tuple[torch.Tensor, Residual]:
        if not self._invariant and suits_gemv(x.stream):
            return normed_gemv(x, norm, layer, activation)
        if layer.scales is not None:
            out = fp8_gemm(add_norm_to_fp8(x, norm), layer, self._invariant)
            return gated_activation(out, activation) if activation else out, Residual(x.stream)
        return super().normed_linear(x, norm, layer, activation)

    def soft_cap(self, logits: torch.Tensor, cap: float) -> torch.Tensor:
        return soft_cap(logits, cap)

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        norms: HeadNorms | None,
        rotations: Rotations | None,
        slots: torch.Tensor,
        kv: torch.Tensor,
        kv_scales: torch.Tensor | None = None,
        gated: bool = False,
    ) -> QKV:
        return rope_and_cache(qkv, norms, rotations, slots, kv, kv_scales, gated)

    def gate_heads(self, x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        return gate_heads(x, gates)

    def add_gated(self, out: torch.Tensor, update: torch.Tensor, gates: torch.Tensor) -> None:
        add_gated(out, update, gates)

    def router_logits(self, x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
        out = x.new_empty(len(x), len(layer.weight), dtype=torch.float32)
        if not self._invariant and suits_gemv(x):
            return gemv(x, layer, out)
        return gemm(x, layer, None, self._invariant, out)

    def experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        routing: Routing,
        experts: Experts,
        rows: torch.Tensor,
        padding_row: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lists, local = None, experts.local
        if self._invariant or experts.down.gemm or len(x) > MAX_EXPERT_GEMV_TOKENS:
            counts = rows.new_zeros(len(local), COUNT_STRIDE.value)
            lists = ExpertLists(counts, rows.new_empty(len(local), len(x)))
        ids, weights = route(logits, routing, rows, padding_row, local, lists)
        if lists is None:
            return experts_gemv(x, experts, ids, weights), ids
        if experts.down.gemm:
            return quantized_experts_gemm(x, experts, ids, weights, lists), ids
        if experts.down.scales is not None and not experts.down.is_mxfp4:
            return fp8_experts_gemm(x, experts, ids, weights, lists), ids
        return experts_gemm(x, experts, ids, weights, lists), ids
