"""The operations that layers are made of, in plain torch. `kernels.ops` has their fused forms."""

from typing import NamedTuple

import torch
from torch.nn import functional

from ..forward_batch import QKV, TokenInputs
from ..rows import RowTables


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


class NormWeights(NamedTuple):
    weight: torch.Tensor
    eps: float
    scale: float = 1.0  # applied in float32, where folding it into the weight would lose bits


class Ops:
    def prepare_inputs(self, tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
        """Each token's id, position and KV slot. Draft tokens are also written to their rows."""
        rows, draft_ids = inputs.rows, inputs.draft_ids
        positions = inputs.offsets + inputs.decodes * (tables.lengths[rows] - 1)
        token_ids = torch.where(draft_ids >= 0, draft_ids, tables.tokens[rows, positions])
        tables.tokens[rows, positions] = token_ids
        return token_ids, positions, tables.slots(rows, positions)

    def add_norm(self, x: Residual, norm: NormWeights) -> torch.Tensor:
        """Add what is pending to the stream, in place, and return the sum's RMS norm."""
        if x.pending is not None:
            x.stream.add_(x.pending, alpha=x.pending_scale)
        normed = functional.rms_norm(x.stream, norm.weight.shape, norm.weight, norm.eps)
        return normed if norm.scale == 1 else normed.mul_(norm.scale)

    def linear(
        self, x: torch.Tensor, layer: LinearWeights, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.is_cpu and 4 <= len(x) <= 64:  # for so few rows, MKL is a fifth quicker transposed
            out = x.new_empty(len(x), len(layer.weight)) if out is None else out
            out.copy_(torch.mm(layer.weight, x.T).T)
            return out if layer.bias is None else out.add_(layer.bias)
        if layer.bias is None:
            return torch.mm(x, layer.weight.T, out=out)
        return torch.addmm(layer.bias, x, layer.weight.T, out=out)

    def gated_linear(self, x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
        """SwiGLU. The weight's rows are the gate's, and then the up projection's."""
        gate, up = self.linear(x, layer).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def normed_linear(
        self, x: Residual, norm: NormWeights, layer: LinearWeights, gated: bool
    ) -> tuple[torch.Tensor, Residual]:
        """`add_norm`, and then `linear` or `gated_linear`. Also returns the summed stream."""
        normed = self.add_norm(x, norm)
        return (self.gated_linear if gated else self.linear)(normed, layer), Residual(x.stream)

    def rope_and_cache(
        self,
        qkv: torch.Tensor,  # [tokens, heads + 2 * kv_heads, head_dim]
        qk_norm: NormWeights | None,  # its weight is [2, head_dim]: for queries, and for keys
        rotations: torch.Tensor | None,  # [tokens, rotary_dim]: cosines, then sines
        slots: torch.Tensor,
        kv: torch.Tensor,  # [2, slots, kv_heads, head_dim]
    ) -> QKV:
        """Normalise and rotate queries and keys, and write keys and values to the cache."""
        kv_heads, head_dim = kv.shape[2:]
        heads = qkv.shape[1] - 2 * kv_heads
        qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if qk_norm is not None:
            qk = functional.rms_norm(qk, [head_dim], eps=qk_norm.eps)
            qk[:, :heads] *= qk_norm.weight[0]
            qk[:, heads:] *= qk_norm.weight[1]
        if rotations is not None:
            cos, sin = rotations[:, None].chunk(2, dim=-1)
            half = cos.shape[-1]
            low, high, rest = qk.split([half, half, head_dim - 2 * half], dim=-1)
            qk = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        kv[0, slots] = qk[:, heads:]
        kv[1, slots] = values
        return QKV(qk[:, :heads], qk[:, heads:], values)
