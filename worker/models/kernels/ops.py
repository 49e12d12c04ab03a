"""Each function of `models.ops` as one kernel, with float32 arithmetic."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_norm(update, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    x = tl.load(residual + cells, inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + cells, inside, other=0.0).to(tl.float32)
        tl.store(residual + cells, x, inside)
    tl.store(out + cells, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


def add_norm(
    update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    tokens, width = residual.shape
    out = torch.empty_like(residual)
    block = 1 << (width - 1).bit_length()
    warps = 4 if block <= 2048 else 8
    _add_norm[(tokens,)](update, residual, weight, out, eps, width, block, num_warps=warps)
    return out


@triton.jit
def _gated_silu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def gated_silu(gate_up: torch.Tensor) -> torch.Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    block = 1024
    _gated_silu[(tokens, -(-width // block))](gate_up, out, width, block)
    return out


@triton.jit
def _rotate_and_store(
    qkv,
    qk_norm,
    eps,
    rotations,
    slots,
    keys,
    values,
    queries,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for BLOCK of a token's heads, counted through queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, DIM // 2)[None, :]
    inside = heads < HEADS + 2 * KV_HEADS
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + half
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, inside, other=0.0).to(tl.float32)
    cos = tl.load(rotations + token * DIM + half)
    sin = tl.load(rotations + token * DIM + DIM // 2 + half)
    slot = tl.load(slots + token).to(tl.int64)

    target = values + (slot * KV_HEADS + heads - HEADS - KV_HEADS) * DIM + half
    tl.store(target, low, is_value & inside)
    tl.store(target + DIM // 2, high, is_value & inside)

    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / DIM + eps)
        weight = qk_norm + tl.where(is_query, 0, DIM) + half
        low *= scale * tl.load(weight).to(tl.float32)
        high *= scale * tl.load(weight + DIM // 2).to(tl.float32)
    low, high = low * cos - high * sin, high * cos + low * sin

    target = queries + (token * HEADS + heads) * DIM + half
    tl.store(target, low, is_query)
    tl.store(target + DIM // 2, high, is_query)
    target = keys + (slot * KV_HEADS + heads - HEADS) * DIM + half
    tl.store(target, low, ~is_query & ~is_value)
    tl.store(target + DIM // 2, high, ~is_query & ~is_value)


def rotate_and_store(
    qkv: torch.Tensor,
    qk_norm: torch.Tensor | None,
    eps: float,
    rotations: torch.Tensor,
    slots: torch.Tensor,
    kv: torch.Tensor,
) -> torch.Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = kv.shape[2]
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    block = 16
    _rotate_and_store[(tokens, -(-all_heads // block))](
        qkv, qk_norm, eps, rotations, slots, kv[0], kv[1], queries, heads, kv_heads, head_dim, block
    )
    return queries
