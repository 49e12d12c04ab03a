"""A GEMM that sums each output in one order whatever the number of rows, so it is batch-invariant.

For decode batches it also beats cuBLAS, whose kernels don't use PDL.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layers.ops import Activation, LinearWeights
from .activation import activate, constants
from .pdl import (
    AMPLE_SHARED_MEMORY,
    CAPABILITY,
    HOPPER,
    PDL_LAUNCH,
    pdl_launch_dependents,
    pdl_wait,
    prefetch,
)

_PROCESSORS = 132  # of an H100 or H200
_FEW_ROWS, _FEW_WEIGHTS, _MOST_WEIGHTS = 16, 1 << 23, 1 << 27
# Up to here it beats cuBLAS. The larger tiles need an H100's or H200's shared memory.
_MAX_ROWS = 512 if CAPABILITY == (9, 0) else _FEW_ROWS
# Older GPUs have no TMA, and Triton's fallback for it spills registers. The interpreter's is fine.
_USE_TMA = HOPPER or not torch.cuda.is_available()
_BAND = tl.constexpr(8)  # row tiles that go through the weights together, to share them in L2


class Tiles(NamedTuple):
    rows: int
    columns: int  # gate and up together
    depth: int
    warps: int
    stages: int


_FOR_FEW = [Tiles(16, 16, 512, 2, 3), Tiles(16, 32, 256, 4, 3), Tiles(16, 64, 256, 4, 3)]
# Each takes over half of a multiprocessor's shared memory. Otherwise, with PDL, the first ones to
# fall idle would get all the programs, and couldn't read at the GPU's full bandwidth.
_WEIGHT_BOUND = [Tiles(16, 32, 256, 4, 6), Tiles(16, 64, 256, 4, 4)]
_FOR_MANY = [  # at least 64 rows, so that every size uses the same tensor-core instruction
    Tiles(64, 16, 256, 4, 4),
    Tiles(64, 32, 128, 4, 5),
    Tiles(64, 64, 128, 4, 5),
    Tiles(64, 128, 64, 4, 6),
    Tiles(128, 128, 64, 8, 5),
    Tiles(128, 256, 64, 8, 4),
]


@triton.jit
def place_in_bands(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The first row and column of this program's tile."""
    in_band: tl.constexpr = _BAND * ((WIDTH + COLUMNS - 1) // COLUMNS)
    band, place = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(count, ROWS) - band * _BAND, _BAND)
    return (band * _BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x,
    weights,
    bias,
    out,
    x_tiles,
    weight_tiles,
    count,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """With an activation's KIND, `weights` are WIDTH gate rows and then WIDTH up rows.

    If the descriptors `x_tiles` and `weight_tiles` are given, TMA loads. The bits are the same.
    """
    GATED: tl.constexpr = KIND is not None
    top, left = place_in_bands(count, WIDTH, ROWS, COLUMNS)
    if x_tiles is not None:  # TMA is slow on a tile that overhangs, so the last one overlaps
        top = tl.minimum(top, count - ROWS)
    rows = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = left + tl.arange(0, COLUMNS)
    firsts = weights + (columns % WIDTH).to(tl.int64)[:, None] * DEPTH
    if PREFETCH:  # while the kernel before still runs
        eighths = firsts + tl.arange(0, 8)[None, :] * (DEPTH // 8)
        prefetch(eighths, DEPTH // 4)
        if GATED:
            prefetch(eighths + WIDTH * DEPTH, DEPTH // 4)
    pdl_wait()
    pdl_launch_dependents()

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        inner = start + tl.arange(0, STEP)[None, :]
        inside = (inner < DEPTH) | (DEPTH % STEP == 0)
        if x_tiles is not None:
            lines = x_tiles.load([top, start])
        else:
            lines = tl.load(x + rows * DEPTH + inner, (rows < count) & inside, other=0.0)
        if weight_tiles is not None:
            total = tl.dot(lines, weight_tiles.load([left, start]).T, total)
            if GATED:
                second = tl.dot(lines, weight_tiles.load([WIDTH + left, start]).T, second)
        else:
            total = tl.dot(lines, tl.load(firsts + inner, inside, other=0.0).T, total)
            if GATED:
                values = tl.load(firsts + WIDTH * DEPTH + inner, inside, other=0.0)
                second = tl.dot(lines, values.T, second)
    if bias is not None:
        total += tl.load(bias + columns % WIDTH).to(tl.float32)[None, :]
        if GATED:
            second += tl.load(bias + WIDTH + columns % WIDTH).to(tl.float32)[None, :]
    if GATED:
        total = activate(total, second, KIND, LIMIT)
    tl.store(out + rows * STRIDE + columns, total, (rows < count) & (columns < WIDTH)[None, :])


def beats_cublas(x: torch.Tensor, weights: torch.Tensor) -> bool:
    if weights.numel() <= _FEW_WEIGHTS:
        return len(x) <= _MAX_ROWS
    return _is_weight_bound(len(x), weights)


def _is_weight_bound(count: int, weights: torch.Tensor) -> bool:
    """Few rows by a large layer, with lines enough to fill the GPU without split-K."""
    is_large = _FEW_WEIGHTS < weights.numel() <= _MOST_WEIGHTS and len(weights) >= 4096
    return count <= _FEW_ROWS and is_large and CAPABILITY == (9, 0)


def choose_tiles(count: int, width: int, invariant: bool) -> Tiles:
    """The smallest tiles with which all programs fit the GPU at once."""
    options = _FOR_MANY if invariant or (count > _FEW_ROWS and AMPLE_SHARED_MEMORY) else _FOR_FEW
    options = [tiles for tiles in options if tiles.rows <= 64 or count > 64]
    programs = [-(-count // tiles.rows) * -(-width // tiles.columns) for tiles in options]
    fitting = (tiles for tiles, n in zip(options, programs, strict=True) if n <= _PROCESSORS)
    return next(fitting, options[-1])


def gemm(
    x: torch.Tensor,
    layer: LinearWeights,
    activation: Activation | None,
    invariant: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    (weights, bias, _), gated = layer, activation is not None
    count, width = len(x), len(weights) // (1 + gated)
    out = x.new_empty(count, width) if out is None else out
    if not count:
        return out
    tiles = choose_tiles(count, len(weights), invariant)
    if _is_weight_bound(count, weights) and not invariant:
        tiles = _WEIGHT_BOUND[len(weights) > _WEIGHT_BOUND[0].columns * _PROCESSORS]
    columns = max(tiles.columns // (1 + gated), 16)
    small = weights.numel() <= _FEW_WEIGHTS and x.shape[1] % 64 == 0
    sources = [None, None]
    if _USE_TMA and x.shape[1] % 8 == 0 and count >= tiles.rows:  # TMA needs aligned rows
        sources[0] = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.depth])
        sources[1] = TensorDescriptor.from_tensor(weights, [columns, tiles.depth])
    _gemm[(-(-count // tiles.rows) * -(-width // columns),)](
        x,
        weights,
        bias,
        out,
        *sources,
        count,
        out.stride(0),
        width,
        x.shape[1],
        *constants(activation),
        tiles.rows,
        columns,
        tiles.depth,
        small and count <= _FEW_ROWS,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **PDL_LAUNCH,
    )
    return out
