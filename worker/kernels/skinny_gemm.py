"""A GEMM for 2 to 16 tokens and small weights, built like the GEMV, but on tensor cores.

A program loads its weights while earlier kernels still run, and also adds the residual and takes
the RMS norm. Its warps split the depth between them (split-K), so it has no loop.
"""

import torch
import triton
import triton.language as tl

from ..layers.ops import Activation, LinearWeights, NormWeights, Residual
from .activation import activate, constants
from .norm import scaled, shifted
from .pdl import AMPLE_SHARED_MEMORY, PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_COLUMNS = tl.constexpr(16)
_WARPS = tl.constexpr(8)
_MAX_ROWS, _MAX_WEIGHTS = 16, 1 << 23
_MAX_CELLS = 3 << 15  # of the operands in a program's shared memory
_FITS = AMPLE_SHARED_MEMORY or not torch.cuda.is_available()  # the interpreter has no limit


@triton.jit
def _product(lines, rows, bias, columns):
    """[COLUMNS, ROWS], from each warp's part of the depth."""
    total = tl.sum(tl.dot(lines, tl.trans(rows, 0, 2, 1)), 0)
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)[:, None]
    return total


@triton.jit(do_not_specialize=["count"])
def _skinny_gemm(
    x,
    pending,
    summed,
    gain,
    eps,
    weights,
    bias,
    out,
    count,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    PART: tl.constexpr,  # of the depth, for each warp
    PENDING_SCALE: tl.constexpr,
    NORM_SCALE: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
):
    """With `gain`, the input is the RMS norm of `x + pending`, and that sum goes to `summed`."""
    pdl_launch_dependents()
    columns, tokens = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, ROWS)
    inner = tl.arange(0, _WARPS)[:, None, None] * PART + tl.arange(0, PART)[None, None, :]
    inside = (inner < DEPTH) | (DEPTH == _WARPS * PART)
    cells = weights + (columns % WIDTH)[None, :, None] * DEPTH + inner
    first = tl.load(cells, inside, other=0.0, eviction_policy="evict_first")
    if KIND is not None:
        second = tl.load(cells + WIDTH * DEPTH, inside, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        gains = tl.load(gain + inner, inside, other=0.0)
    pdl_wait()

    places, used = tokens[None, :, None] * DEPTH + inner, inside & (tokens < count)[None, :, None]
    rows = tl.load(x + places, used, other=0.0)
    if gain is not None:
        rows = rows.to(tl.float32)
        if pending is not None:
            rows += scaled(tl.load(pending + places, used, other=0.0).to(tl.float32), PENDING_SCALE)
            tl.store(summed + places, rows, used & (tl.program_id(0) == 0))
        squares = tl.sum(tl.sum(rows * rows, 2, keep_dims=True), 0, keep_dims=True)
        rows *= scaled(tl.rsqrt(squares / DEPTH + eps), NORM_SCALE)
        rows = (rows * shifted(gains.to(tl.float32), NORM_OFFSET)).to(first.dtype)
    total = _product(first, rows, bias, columns % WIDTH)
    if KIND is not None:
        total = activate(total, _product(second, rows, bias, WIDTH + columns % WIDTH), KIND, LIMIT)
    wanted = (columns < WIDTH)[:, None] & (tokens < count)[None, :]
    tl.store(out + tokens[None, :] * STRIDE + columns[:, None], total, wanted)


def suits_skinny_gemm(x: torch.Tensor, layer: LinearWeights, gated: bool) -> bool:
    if not 1 < len(x) <= _MAX_ROWS or layer.scales is not None or not _FITS:
        return False
    rows, part = _blocks(x)
    cells = (rows + (_COLUMNS.value << gated)) * _WARPS.value * part
    return layer.weight.numel() <= _MAX_WEIGHTS and cells <= _MAX_CELLS


def skinny_gemm(
    x: Residual,
    norm: NormWeights | None,
    layer: LinearWeights,
    activation: Activation | None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Residual]:
    """Also returns the summed stream, which is a copy, since every program reads all of it."""
    (count, depth), width = x.stream.shape, len(layer.weight) // (1 + (activation is not None))
    out = x.stream.new_empty(count, width) if out is None else out
    summed = x.stream if x.pending is None else torch.empty_like(x.stream)
    _skinny_gemm[(triton.cdiv(width, _COLUMNS.value),)](
        x.stream,
        x.pending,
        summed,
        norm.weight if norm else None,
        norm.eps if norm else 0.0,
        layer.weight,
        layer.bias,
        out,
        count,
        out.stride(0),
        width,
        depth,
        *constants(activation),
        *_blocks(x.stream),
        x.pending_scale,
        norm.scale if norm else 1.0,
        norm.offset if norm else 0.0,
        num_warps=_WARPS.value,
        **PDL_LAUNCH,
    )
    return out, Residual(summed)


def _blocks(x: torch.Tensor) -> tuple[int, int]:
    """The rows, and each warp's part of the depth. A tensor core takes no fewer than 8 by 16."""
    rows, depth = map(triton.next_power_of_2, x.shape)
    return max(rows, 8), max(depth // _WARPS.value, 16)
