"""The decoder's steps, in plain torch. `kernels.ops` has their fused twins."""

import torch
from torch.nn import functional

from ..rows import RowTables
from .weights import Linear


def prepare_inputs(tables: RowTables, inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each token's id, position and KV slot.

    `inputs` has four lines: its row; its position; whether that counts from the row's last token;
    and its id if it is a draft, which is then written to the row, or else -1.
    """
    rows, positions, relative, draft_ids = inputs
    positions = positions + relative * (tables.lengths[rows] - 1)
    token_ids = torch.where(draft_ids >= 0, draft_ids, tables.tokens[rows, positions])
    tables.tokens[rows, positions] = token_ids
    return token_ids, positions, tables.slots(rows, positions)


def linear(
    x: torch.Tensor, layer: Linear, invariant: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Only the fused twin can be `invariant`: give a row the same bits in any batch."""
    assert not invariant
    if x.is_cpu and 4 <= len(x) <= 64:  # for so few rows, MKL is a fifth quicker this way round
        out = x.new_empty(len(x), len(layer.weight)) if out is None else out
        out.copy_(torch.mm(layer.weight, x.T).T)
        return out if layer.bias is None else out.add_(layer.bias)
    if layer.bias is None:
        return torch.mm(x, layer.weight.T, out=out)
    return torch.addmm(layer.bias, x, layer.weight.T, out=out)


def add_norm(
    update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `update` to `residual` in place, and return the sum's RMS norm."""
    if update is not None:
        residual += update
    return functional.rms_norm(residual, weight.shape, weight, eps)


def gated_silu(x: torch.Tensor, layer: Linear, invariant: bool) -> torch.Tensor:
    gate, up = linear(x, layer, invariant).chunk(2, dim=-1)
    return functional.silu(gate) * up


def normed_linear(
    update: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    layer: Linear,
    invariant: bool,
    gated: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`add_norm`, then `linear` or `gated_silu`. Also returns the sum, which may have moved."""
    x = add_norm(update, residual, weight, eps)
    return (gated_silu if gated else linear)(x, layer, invariant), residual


def rotate_and_store(
    qkv: torch.Tensor,  # [tokens, heads + 2 * kv_heads, head_dim]
    qk_norm: torch.Tensor | None,
    eps: float,
    rotations: torch.Tensor,  # [tokens, head_dim], from the rope table
    slots: torch.Tensor,
    kv: torch.Tensor,  # [2, slots, kv_heads, head_dim]
) -> torch.Tensor:
    """Normalise and rotate queries and keys, cache keys and values, and return the queries."""
    kv_heads, head_dim = kv.shape[2:]
    heads = qkv.shape[1] - 2 * kv_heads
    qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    if qk_norm is not None:
        qk = functional.rms_norm(qk, [head_dim], eps=eps)
        qk[:, :heads] *= qk_norm[0]
        qk[:, heads:] *= qk_norm[1]
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high = qk.chunk(2, dim=-1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    kv[0, slots] = qk[:, heads:]
    kv[1, slots] = values
    return qk[:, :heads]
