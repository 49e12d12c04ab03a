"""The steps between the matrix products, in plain torch. `kernels.ops` has their fused twins."""

import torch
from torch.nn import functional


def add_norm(
    update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `update` to `residual` in place, and return the sum's RMS norm."""
    if update is not None:
        residual += update
    return functional.rms_norm(residual, weight.shape, weight, eps)


def gated_silu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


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
