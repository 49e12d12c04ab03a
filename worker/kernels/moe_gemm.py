"""Experts for many tokens: two grouped GEMMs, and each token's weighted sum in a fixed order.

The grid is sized for the worst case. Each program finds its expert and its tile of that expert's
list from the counts on the device, so a CUDA graph can replay any routing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layers.experts import Experts, ExpertWeights
from ..layers.ops import Activation
from . import mxfp4
from .activation import activate, constants
from .pdl import HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait
from .routing import COUNT_STRIDE, ExpertLists

_USE_TMA = HOPPER or not torch.cuda.is_available()


class GroupedTiles(NamedTuple):
    rows: int  # choices of one expert
    lines: int  # of the weights; in a gated layer, half are the gate's
    depth: int  # for MXFP4, a multiple of 128
    warps: int
    stages: int
    weights_left: bool = True  # as an operand: few tokens then fill a tensor core's 64 rows


@triton.jit
def _find_tile(counts, tile, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Its expert; its start in that list; the list's length; and the lists' lengths before it."""
    ids = tl.arange(0, BLOCK)
    count = tl.load(counts + ids * COUNT_STRIDE, ids < EXPERTS, other=0)
    tiles = tl.cdiv(count, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    start = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    length = tl.load(counts + expert * COUNT_STRIDE, expert < EXPERTS, other=0)
    return expert, start, length, tl.sum(tl.where(before, count, 0))


@triton.jit
def _load_mxfp4(weights, scales, lines, start, DEPTH: tl.constexpr, STEP: tl.constexpr, dtype):
    inner = tl.multiple_of(start // 8, STEP // 8) + tl.arange(0, STEP // 8)[None, :]
    words = tl.load(mxfp4.row_of_words(weights, lines, DEPTH) + inner, inner < DEPTH // 8, other=0)
    # Four scales in one load, since Triton prefetches nothing narrower.
    scales = mxfp4.row_of_scales(scales, lines, DEPTH).to(tl.pointer_type(tl.int32))
    four = tl.load(scales + start // 128 + tl.arange(0, STEP // 128)[None, :])
    return mxfp4.decode(words, mxfp4.split_scales(four), dtype)


@triton.jit(do_not_specialize=["list_stride"])
def _grouped_gemm(
    x,
    weights,
    weight_tiles,
    scales,
    bias,
    out,
    counts,
    choices,
    list_stride,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
):
    """With an activation, `x` has a row for each token and `out` is sorted by expert.

    Without one, `x` is sorted by expert and `out` has a row for each choice.
    """
    pdl_wait()
    pdl_launch_dependents()
    COLUMNS: tl.constexpr = LINES if KIND is None else LINES // 2
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, left = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    expert, top, length, offset = _find_tile(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if top >= length:
        return
    places = tl.minimum(top + tl.arange(0, ROWS), length - 1)  # the last is repeated, to fill up
    choice = tl.load(choices + expert * list_stride + places)
    line = tl.arange(0, LINES)[:, None]
    if KIND is None:
        sources, targets = offset + places, choice
        lines = expert * WIDTH + (left + line) % WIDTH
    else:  # eight lines of the gate, and eight of the up: a thread's accumulators then hold pairs
        sources, targets = choice // TOP_K, offset + places
        lines = (expert * 2 + line // 8 % 2) * WIDTH + (left + line // 16 * 8 + line % 8) % WIDTH
    lines = lines.to(tl.int64)

    total = tl.zeros((LINES, ROWS) if WEIGHTS_LEFT else (ROWS, LINES), tl.float32)
    x += sources.to(tl.int64)[:, None] * DEPTH
    for start in range(0, DEPTH, STEP):
        inner = start + tl.arange(0, STEP)[None, :]
        inside = (inner < DEPTH) | (DEPTH % STEP == 0)
        inputs = tl.load(x + inner, inside, other=0.0)
        if scales is not None:
            block = _load_mxfp4(weights, scales, lines, start, DEPTH, STEP, inputs.dtype)
        elif weight_tiles is None:
            block = tl.load(weights + lines * DEPTH + inner, inside, other=0.0)
        elif KIND is None:
            block = weight_tiles.load([expert * WIDTH + left, start])
        else:
            corner = [(expert * 2 * WIDTH + left) // 8, 0, 0, start]
            block = weight_tiles.load(corner).reshape(LINES, STEP)
        total = tl.dot(block, inputs.T, total) if WEIGHTS_LEFT else tl.dot(inputs, block.T, total)
    if WEIGHTS_LEFT:
        total = total.T
    if bias is not None:
        total += tl.load(bias + lines.T).to(tl.float32)
    if KIND is not None:
        pairs = total.reshape(ROWS, COLUMNS // 8, 2, 8).permute(0, 1, 3, 2)
        gate, up = pairs.reshape(ROWS, COLUMNS, 2).split()
        total = activate(gate, up, KIND, LIMIT)
    columns = left + tl.arange(0, COLUMNS)[None, :]
    cells = out + targets.to(tl.int64)[:, None] * WIDTH + columns
    tl.store(cells, total, (columns < WIDTH) & (top + tl.arange(0, ROWS) < length)[:, None])


@triton.jit
def _weighted_sum(
    outputs,
    ids,
    weights,
    out,
    FIRST: tl.constexpr,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pdl_launch_dependents()
    pdl_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        expert = tl.load(ids + choice) - FIRST
        live = (expert >= 0) & (expert < LOCAL)
        output = tl.load(outputs + choice * WIDTH + columns, live & (columns < WIDTH), other=0.0)
        total += tl.load(weights + choice, live, other=0.0) * output
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def choose_grouped_tiles(rows_per_expert: float, gated: bool, is_mxfp4: bool) -> GroupedTiles:
    """Tiles are tall enough that most experts need one, so their weights are read once."""
    if not HOPPER:  # to fit 100 KB of shared memory
        return GroupedTiles(16 if rows_per_expert <= 8 else 64, 64, 128, 4, 2)
    if rows_per_expert <= 8:
        return GroupedTiles(16, 64, 128, 4, 4)
    if rows_per_expert <= 20:
        return GroupedTiles(32, 64, 128, 4, 4)
    if rows_per_expert <= 48:
        return GroupedTiles(64, 128, 128 if is_mxfp4 else 64, 4, 3)
    if is_mxfp4:
        return GroupedTiles(128, 128, 128, 8, 4)
    return GroupedTiles(128, 256, 64, 8, 4, weights_left=False)


def _describe_tiles(weights: torch.Tensor, tiles: GroupedTiles, gated: bool) -> TensorDescriptor:
    """For TMA, which then interleaves a gated layer's lines as the kernel wants them."""
    (experts, lines, depth), flat = weights.shape, weights.flatten(0, 1)
    if not gated:
        return TensorDescriptor.from_tensor(flat, [tiles.lines, tiles.depth])
    shape = [(experts * lines - lines // 2) // 8, 2, 8, depth]
    strides = [8 * depth, lines // 2 * depth, depth, 1]
    return TensorDescriptor(flat, shape, strides, [tiles.lines // 16, 2, 8, tiles.depth])


# From here on, decoding MXFP4 once for each tile costs more than a pass to decode it all first.
DEQUANTIZE_FROM = 384  # choices for each expert


def grouped_gemm(
    x: torch.Tensor,
    layer: ExpertWeights,
    activation: Activation | None,
    lists: ExpertLists,
    shape: tuple[int, int, int],  # tokens, top k, and the experts of all ranks
) -> torch.Tensor:
    (tokens, top_k, all_experts), depth = shape, x.shape[1]
    weights, scales, bias = layer
    choices, experts, width = (
        tokens * top_k,
        len(weights),
        weights.shape[1] // (1 + bool(activation)),
    )
    if scales is not None and choices >= DEQUANTIZE_FROM * all_experts:
        weights, scales = mxfp4.dequantize(weights, scales, x.dtype), None
    tiles = choose_grouped_tiles(choices / all_experts, activation is not None, scales is not None)
    weight_tiles = None
    if _USE_TMA and scales is None and depth % 8 == width % 8 == 0:
        weight_tiles = _describe_tiles(weights, tiles, activation is not None)
    out = x.new_empty(choices, width)
    most_tiles = min(choices, (choices + experts * (tiles.rows - 1)) // tiles.rows)
    _grouped_gemm[(most_tiles * -(-weights.shape[1] // tiles.lines),)](
        x,
        weights,
        weight_tiles,
        scales,
        bias,
        out,
        *lists,
        lists.choices.stride(0),
        experts,
        1 << (experts - 1).bit_length(),
        top_k,
        width,
        depth,
        *constants(activation),
        *tiles[:3],
        tiles.weights_left,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **PDL_LAUNCH,
    )
    return out


def experts_gemm(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, lists: ExpertLists
) -> torch.Tensor:
    (tokens, hidden), top_k, block = x.shape, ids.shape[1], 1024
    shape = tokens, top_k, experts.total
    activations = grouped_gemm(x, experts.gate_up, experts.activation, lists, shape)
    outputs = grouped_gemm(activations, experts.down, None, lists, shape)
    out, local = torch.empty_like(x), experts.local
    _weighted_sum[tokens, -(-hidden // block)](
        outputs, ids, weights, out, local.start, len(local), top_k, hidden, block, **PDL_LAUNCH
    )
    return out
