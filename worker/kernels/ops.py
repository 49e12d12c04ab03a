"""Each function of `models.ops` as one kernel, with float32 arithmetic."""

import torch
import triton
import triton.language as tl

from ..models import ops as plain
from ..models.weights import Linear
from ..rows import RowTables
from .gemm import beats_cublas, gemm
from .gemv import Norm, gemv, suits_gemv
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait


@triton.jit(do_not_specialize=["count", "stride"])
def _prepare_inputs(
    inputs,
    out,
    count,
    stride,
    lengths,
    tokens,
    pages,
    MAX_LEN: tl.constexpr,
    MAX_PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    row = tl.load(inputs + index, inside, other=0).to(tl.int64)
    relative = tl.load(inputs + 2 * stride + index, inside, other=0) != 0
    position = tl.load(inputs + stride + index, inside, other=0)
    position += tl.load(lengths + row, relative, other=1) - 1
    draft = tl.load(inputs + 3 * stride + index, inside, other=-1)
    known = tl.load(tokens + row * MAX_LEN + position)
    tl.store(tokens + row * MAX_LEN + position, draft, draft >= 0)
    page = tl.load(pages + row * MAX_PAGES + position // PAGE)
    tl.store(out + index, tl.where(draft >= 0, draft, known), inside)
    tl.store(out + stride + index, position, inside)
    tl.store(out + 2 * stride + index, page * PAGE + position % PAGE, inside)


def prepare_inputs(tables: RowTables, inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    count, stride, block = inputs.shape[1], inputs.stride(0), 256
    out = inputs.new_empty(3, stride)
    sizes = tables.tokens.shape[1], tables.pages.shape[1], tables.page_size, block
    _prepare_inputs[(-(-count // block),)](
        inputs, out, count, stride, tables.lengths, tables.tokens, tables.pages, *sizes
    )
    return out[:, :count].unbind()


@triton.jit
def _add_norm(update, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    pdl_launch_dependents()
    pdl_wait()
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
    _add_norm[(tokens,)](
        update, residual, weight, out, eps, width, block, num_warps=warps, **PDL_LAUNCH
    )
    return out


@triton.jit
def _gated_silu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def linear(
    x: torch.Tensor, layer: Linear, invariant: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    if not invariant and suits_gemv(x):
        return gemv(x, layer, out=out)
    if invariant or beats_cublas(x, layer.weight):
        return gemm(x, layer.weight, layer.bias, False, invariant, out)
    return plain.linear(x, layer, invariant, out)


def gated_silu(x: torch.Tensor, layer: Linear, invariant: bool) -> torch.Tensor:
    if invariant or beats_cublas(x, layer.weight):
        return gemm(x, layer.weight, layer.bias, True, invariant)
    gate_up = plain.linear(x, layer, invariant)
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    block = 1024
    _gated_silu[(tokens, -(-width // block))](gate_up, out, width, block)
    return out


def normed_linear(
    update: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    layer: Linear,
    invariant: bool,
    gated: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    if invariant or not suits_gemv(residual):
        x = add_norm(update, residual, weight, eps)
        return (gated_silu if gated else linear)(x, layer, invariant), residual
    # Not in place, since every program reads the whole residual.
    summed = residual if update is None else torch.empty_like(residual)
    norm = Norm(update, summed, weight, eps)
    return gemv(residual, layer, gated, norm), summed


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
    pdl_launch_dependents()
    pdl_wait()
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
    # Attention over `qkv` gives a neighbour's values no weight, but zero times NaN is NaN.
    tl.store(source, 0.0, is_value & inside & (low - low != 0))
    tl.store(source + DIM // 2, 0.0, is_value & inside & (high - high != 0))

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
    tl.store(source, low, ~is_query & ~is_value)
    tl.store(source + DIM // 2, high, ~is_query & ~is_value)


def rotate_and_store(
    qkv: torch.Tensor,
    qk_norm: torch.Tensor | None,
    eps: float,
    rotations: torch.Tensor,
    slots: torch.Tensor,
    kv: torch.Tensor,
) -> torch.Tensor:
    """Unlike its twin, it also leaves the keys in `qkv` as they are cached."""
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = kv.shape[2]
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    block = 16
    _rotate_and_store[(tokens, -(-all_heads // block))](
        qkv,
        qk_norm,
        eps,
        rotations,
        slots,
        kv[0],
        kv[1],
        queries,
        heads,
        kv_heads,
        head_dim,
        block,
        **PDL_LAUNCH,
    )
    return queries
