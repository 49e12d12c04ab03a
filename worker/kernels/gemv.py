"""GEMV: a linear layer for one token, where reading the weights is all the work.

A program holds its weights in registers, and with PDL loads them while earlier kernels still run.
It also holds the whole input, so the residual add and the RMS norm need no kernel of their own.
"""

import torch
import triton
import triton.language as tl

from ..layers.ops import Activation, LinearWeights, NormWeights, Residual
from ..quantization.matrix import FP8_BLOCK
from .activation import activate, constants
from .fp8 import in_eights, scale_of_each_weight
from .norm import scaled, shifted
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_MAX_DEPTH = 1 << 14
_WEIGHTS_PER_WARP, _FP8_WEIGHTS_PER_WARP = 1 << 11, 1 << 13
_FEW_WEIGHTS = 1 << 23


@triton.jit
def _gemv(
    x,
    pending,
    summed,
    gain,
    eps,
    weights,
    bias,
    scales,
    out,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PENDING_SCALE: tl.constexpr,
    NORM_SCALE: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
):
    """With `gain`, the input is the RMS norm of `x + pending`, and that sum goes to `summed`."""
    GATED: tl.constexpr = KIND is not None
    pdl_launch_dependents()
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inner = in_eights(BLOCK)
    inside = (inner < DEPTH) | (DEPTH == BLOCK)
    cells = weights + (columns % WIDTH).to(tl.int64)[:, None] * DEPTH + inner
    first = tl.load(cells, inside, other=0.0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(cells + WIDTH * DEPTH, inside, other=0.0, eviction_policy="evict_first")
    if scales is not None:  # the program's columns lie in one block
        line = tl.full((1,), tl.program_id(0) * COLUMNS, tl.int32)
        first_scales = scale_of_each_weight(scales, line, True, DEPTH, BLOCK)
        if GATED:
            second_scales = scale_of_each_weight(scales, line + WIDTH, True, DEPTH, BLOCK)
    if gain is not None:
        gains = tl.load(gain + inner, inside, other=0.0)
    pdl_wait()

    row, scale = tl.load(x + inner, inside, other=0.0).to(tl.float32), 1.0
    if pending is not None:
        row += scaled(tl.load(pending + inner, inside, other=0.0).to(tl.float32), PENDING_SCALE)
        tl.store(summed + inner, row, inside & (tl.program_id(0) == 0))
    if gain is not None:
        scale = scaled(tl.rsqrt(tl.sum(row * row, 1) / DEPTH + eps), NORM_SCALE)
        row *= shifted(gains.to(tl.float32), NORM_OFFSET)
    total = (
        tl.sum(first.to(tl.float32) * (row if scales is None else row * first_scales), 1) * scale
    )
    if bias is not None:
        total += tl.load(bias + columns % WIDTH).to(tl.float32)
    if GATED:
        if scales is not None:
            row *= second_scales
        up = tl.sum(second.to(tl.float32) * row, 1) * scale
        if bias is not None:
            up += tl.load(bias + WIDTH + columns % WIDTH).to(tl.float32)
        total = activate(total, up, KIND, LIMIT)
    tl.store(out + columns, total, columns < WIDTH)


def suits_gemv(x: torch.Tensor) -> bool:
    return len(x) == 1 and x.shape[1] <= _MAX_DEPTH


def gemv(
    x: torch.Tensor,
    layer: LinearWeights,
    out: torch.Tensor | None = None,
    activation: Activation | None = None,
) -> torch.Tensor:
    return _launch(Residual(x), None, None, layer, activation, out)


def normed_gemv(
    x: Residual, norm: NormWeights, layer: LinearWeights, activation: Activation | None
) -> tuple[torch.Tensor, Residual]:
    # The sum can't be made in place, since every program reads the whole stream.
    summed = x.stream if x.pending is None else torch.empty_like(x.stream)
    return _launch(x, summed, norm, layer, activation, None), Residual(summed)


def choose_columns_and_warps(weights: torch.Tensor, cells: int) -> tuple[int, int]:
    """`cells` are the weights of one output."""
    is_fp8 = weights.itemsize == 1
    per_warp = _FP8_WEIGHTS_PER_WARP if is_fp8 else _WEIGHTS_PER_WARP
    warps = max(4 if is_fp8 or weights.numel() <= _FEW_WEIGHTS else 8, cells // per_warp)
    return min(warps * per_warp // cells, FP8_BLOCK), warps


def _launch(
    x: Residual,
    summed: torch.Tensor | None,
    norm: NormWeights | None,
    layer: LinearWeights,
    activation: Activation | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    gated = activation is not None
    depth, width = x.stream.shape[1], len(layer.weight) // (1 + gated)
    out = x.stream.new_empty(1, width) if out is None else out
    block = 1 << (depth - 1).bit_length()
    columns, warps = choose_columns_and_warps(layer.weight, block << gated)
    _gemv[(-(-width // columns),)](
        x.stream,
        x.pending,
        summed,
        norm.weight if norm else None,
        norm.eps if norm else 0.0,
        layer.weight,
        layer.bias,
        layer.scales,
        out,
        width,
        depth,
        *constants(activation),
        columns,
        block,
        x.pending_scale,
        norm.scale if norm else 1.0,
        norm.offset if norm else 0.0,
        num_warps=warps,
        **PDL_LAUNCH,
    )
    return out
