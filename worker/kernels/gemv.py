"""Products for one row, where reading the weights is all the work.

A program holds its weights in registers, and loads them while the kernels before it still run.
It also holds the whole row, so the row's norm needs no kernel of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..models.weights import Linear
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_MOST_DEPTH = 1 << 14
_WEIGHTS_A_WARP = 1 << 11
_FEW_WEIGHTS = 1 << 23


class Norm(NamedTuple):
    """The product is of the RMS norm of `x + update`, and that sum is left in `summed`."""

    update: torch.Tensor | None
    summed: torch.Tensor | None
    gain: torch.Tensor | None
    eps: float


_NO_NORM = Norm(None, None, None, 0.0)


@triton.jit
def _gemv(
    x,
    update,
    summed,
    gain,
    eps,
    weights,
    bias,
    out,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pdl_launch_dependents()
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, BLOCK)[None, :]
    inside = (inner < DEPTH) | (DEPTH == BLOCK)
    cells = weights + (columns % WIDTH).to(tl.int64)[:, None] * DEPTH + inner
    first = tl.load(cells, inside, other=0.0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(cells + WIDTH * DEPTH, inside, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        gains = tl.load(gain + inner, inside, other=0.0)
    pdl_wait()

    row, scale = tl.load(x + inner, inside, other=0.0).to(tl.float32), 1.0
    if update is not None:
        row += tl.load(update + inner, inside, other=0.0).to(tl.float32)
        tl.store(summed + inner, row, inside & (tl.program_id(0) == 0))
    if gain is not None:
        scale = tl.rsqrt(tl.sum(row * row, 1) / DEPTH + eps)
        row *= gains.to(tl.float32)
    total = tl.sum(first.to(tl.float32) * row, 1) * scale
    if bias is not None:
        total += tl.load(bias + columns % WIDTH).to(tl.float32)
    if GATED:
        value = tl.sum(second.to(tl.float32) * row, 1) * scale
        if bias is not None:
            value += tl.load(bias + WIDTH + columns % WIDTH).to(tl.float32)
        total *= tl.sigmoid(total) * value
    tl.store(out + columns, total, columns < WIDTH)


def suits_gemv(x: torch.Tensor) -> bool:
    return len(x) == 1 and x.shape[1] <= _MOST_DEPTH


def gemv(
    x: torch.Tensor,
    layer: Linear,
    gated: bool = False,
    norm: Norm = _NO_NORM,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """If `gated`, the weights are gates and then values, and the result is their gated SiLU."""
    depth, width = x.shape[1], len(layer.weight) // (1 + gated)
    out = x.new_empty(1, width) if out is None else out
    block = 1 << (depth - 1).bit_length()
    cells = block << gated  # for the weights of one column
    warps = max(4 if layer.weight.numel() <= _FEW_WEIGHTS else 8, cells // _WEIGHTS_A_WARP)
    columns = warps * _WEIGHTS_A_WARP // cells
    _gemv[(-(-width // columns),)](
        x,
        *norm,
        layer.weight,
        layer.bias,
        out,
        width,
        depth,
        gated,
        columns,
        block,
        num_warps=warps,
        **PDL_LAUNCH,
    )
    return out
