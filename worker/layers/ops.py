"""The operations that layers are made of, in plain torch. `kernels.ops` has their fused forms."""

from typing import Literal, NamedTuple

import torch
from torch.nn import functional

from ..forward_batch import QKV, Rotations, TokenInputs
from ..lora import LoraLinear
from ..quantization.matrix import FP8, FP8_MAX
from ..rows import RowTables
from .experts import Experts, Routing


class Residual(NamedTuple):
    """The residual stream, with a sublayer's output that is yet to be added to it.

    The sum is left to the next norm, whose kernel reads both anyway.
    """

    stream: torch.Tensor
    pending: torch.Tensor | None = None
    pending_scale: float = 1.0

    def add(self, update: torch.Tensor, scale: float = 1.0) -> "Residual":
        assert self.pending is None
        return Residual(self.stream, update, scale)

    def select(self, tokens: torch.Tensor) -> "Residual":
        assert self.pending is None
        return Residual(self.stream.index_select(0, tokens))


class LinearWeights(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None
    scales: torch.Tensor | None = None  # of FP8 blocks, which only a GPU keeps: see `kernels.fp8`


class NormWeights(NamedTuple):
    """The gain is (`weight` + `offset`) * `scale`, in float32. In 16 bits it would lose bits."""

    weight: torch.Tensor
    eps: float
    scale: float = 1.0
    offset: float = 0.0


class HeadNorms(NamedTuple):
    """RMS norms over each head."""

    weight: torch.Tensor  # [2, head_dim]: for queries, and for keys if there are any
    eps: float
    offset: float = 0.0
    values: bool = False  # values are normalised too, without a weight


class Activation(NamedTuple):
    """Combines a gate and an up projection: SwiGLU, GeGLU, or gpt-oss's clamped SwiGLU."""

    kind: Literal["silu", "gelu_tanh", "clamped"]
    limit: float = 0.0

    @classmethod
    def named(cls, name: str) -> "Activation":
        """By config.json's name."""
        return {"silu": cls("silu"), "gelu_pytorch_tanh": cls("gelu_tanh")}[name]

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.kind == "silu":
            return functional.silu(gate).mul_(up)
        if self.kind == "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        gate = gate.clamp(max=self.limit)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


class Ops:
    def prepare_inputs(self, tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
        """Each token's id and position, then its KV slot by each page table.

        Draft tokens are also written to their rows.
        """
        rows, draft_ids = inputs.rows, inputs.draft_ids
        positions = inputs.offsets + inputs.decodes * (tables.lengths[rows] - 1)
        token_ids = torch.where(draft_ids >= 0, draft_ids, tables.tokens[rows, positions])
        tables.tokens[rows, positions] = token_ids
        return token_ids, positions, *tables.slots(rows, positions)

    def add_norm(
        self,
        x: Residual,
        norm: NormWeights,
        base: torch.Tensor | None = None,
        multiplier: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Add what is pending to the stream, in place, and return the sum's RMS norm.

        If they are given, `base` is added to that, and it is then multiplied by `multiplier`.
        """
        if x.pending is not None:
            x.stream.add_(x.pending, alpha=x.pending_scale)
        gain = norm.weight + norm.offset if norm.offset else norm.weight
        out = functional.rms_norm(x.stream, gain.shape, gain, norm.eps)
        out = out if norm.scale == 1 else out.mul_(norm.scale)
        out = out if base is None else out.add_(base)
        return out if multiplier is None else out.mul_(multiplier)

    def mean_square(self, x: torch.Tensor) -> torch.Tensor:
        """Of each row, in float32."""
        return x.float().square().mean(1)

    def uses_gemv(self, tokens: int) -> bool:
        """A GEMV multiplies FP8 weights by inputs that aren't quantised."""
        return False

    def linear(
        self, x: torch.Tensor, layer: LinearWeights, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if layer.bias is None:
            return torch.mm(x, layer.weight.T, out=out)
        return torch.addmm(layer.bias, x, layer.weight.T, out=out)

    def gated_linear(
        self, x: torch.Tensor, layer: LinearWeights, activation: Activation
    ) -> torch.Tensor:
        """The weight's rows are the gate's, and then the up projection's."""
        return self.gated_activation(self.linear(x, layer), activation)

    def gated_activation(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        return activation(*gate_up.split_with_sizes([gate_up.shape[-1] // 2] * 2, -1))

    def linear_of_gated(
        self, gate_up: torch.Tensor, activation: Activation, layer: LinearWeights
    ) -> torch.Tensor:
        return self.linear(self.gated_activation(gate_up, activation), layer)

    def add_lora(
        self,
        base: torch.Tensor,
        x: torch.Tensor,
        layer: LoraLinear,
        slots: torch.Tensor,
        activation: Activation | None,
    ) -> torch.Tensor:
        """Add each token's update to the `base` product, perhaps in place. Then activate."""
        layer.add_to(base, x, slots)
        return self.gated_activation(base, activation) if activation else base

    def normed_linear(
        self, x: Residual, norm: NormWeights, layer: LinearWeights, activation: Activation | None
    ) -> tuple[torch.Tensor, Residual]:
        """`add_norm`, and then `linear` or `gated_linear`. Also returns the summed stream."""
        normed, summed = self.add_norm(x, norm), Residual(x.stream)
        if activation is None:
            return self.linear(normed, layer), summed
        return self.gated_linear(normed, layer, activation), summed

    def soft_cap(self, logits: torch.Tensor, cap: float) -> torch.Tensor:
        """In place."""
        return logits.div_(cap).tanh_().mul_(cap)

    def rope_and_cache(
        self,
        qkv: torch.Tensor,  # [tokens, heads + 2 * kv_heads, head_dim]
        norms: HeadNorms | None,
        rotations: Rotations | None,
        slots: torch.Tensor,
        kv: torch.Tensor,  # [2, slots, kv_heads, head_dim]; no heads if the layer shares KV
        kv_scales: torch.Tensor | None = None,  # see `LayerCache.scales`
        gated: bool = False,  # `qkv` has a head of gates after each head of queries
    ) -> QKV:
        """Normalise and rotate queries and keys, and write keys and values to the cache."""
        kv_heads, head_dim = kv.shape[2:]
        heads, gates = (qkv.shape[1] - 2 * kv_heads) // (1 + gated), None
        if gated:
            gates = qkv[:, 1 : 2 * heads : 2]
            qkv = torch.cat([qkv[:, : 2 * heads : 2], qkv[:, 2 * heads :]], dim=1)
        qk, values = qkv.split_with_sizes([heads + kv_heads, kv_heads], 1)
        if norms is not None:
            qk, gains = (
                functional.rms_norm(qk, [head_dim], eps=norms.eps),
                norms.weight + norms.offset,
            )
            qk[:, :heads] *= gains[0]
            qk[:, heads:] *= gains[-1]
            if norms.values:
                values = functional.rms_norm(values, [head_dim], eps=norms.eps)
        if rotations is not None:
            qk = self.rotate(qk, rotations)
            if rotations.query_scales is not None:
                qk[:, :heads] *= rotations.query_scales[:, None, None]
        queries, keys = qk.split_with_sizes([heads, kv_heads], 1)
        if kv_scales is None:
            kv.index_copy_(1, slots.long(), torch.stack([keys, values]))
            return QKV(queries, keys, values, gates)
        scaled = torch.stack([keys, values]) / kv_scales[:, None, None, None]
        kv.view(torch.uint8)[:, slots] = scaled.clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
        return QKV(queries * kv_scales[0], keys, values, gates)

    def rotate(self, qk: torch.Tensor, rotations: Rotations) -> torch.Tensor:
        cos, sin = rotations.cos_sin[:, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        low, high, rest = qk.split([half, half, qk.shape[2] - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def gate_heads(self, x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """Both are [tokens, heads, head_dim]."""
        return x * gates.sigmoid()

    def add_gated(self, out: torch.Tensor, update: torch.Tensor, gates: torch.Tensor) -> None:
        """Add `update` to `out`, times the sigmoid of each token's gate: float32 [tokens, 1]."""
        out.addcmul_(update, gates.sigmoid())

    def router_logits(self, x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
        """At least float32, since rounding them would change which experts win."""
        return self.linear(x, layer)

    def experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        routing: Routing,
        experts: Experts,
        rows: torch.Tensor,
        padding_row: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's part of each token's weighted sum, and the experts' ids: -1 for padding."""
        ids, weights = routing.choose(logits)
        return experts.run(x, ids.masked_fill_(rows[:, None] == padding_row, -1), weights), ids
