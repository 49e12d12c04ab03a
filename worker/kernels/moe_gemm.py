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
from .pdl import AMPLE_SHARED_MEMORY, HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait
from .routing import COUNT_STRIDE, ExpertLists

_USE_TMA = HOPPER or not torch.cuda.is_available()
_SORTED_ROWS = 4  # that a program copies


class GroupedTiles(NamedTuple):
    rows: int  # choices of one expert
    lines: int  # of the weights; in a gated layer, half are the gate's
    depth: int  # for MXFP4, a chunk
    warps: int
    stages: int
    weights_left: bool = True  # as an operand: few tokens then fill a tensor core's 64 rows
    sorts_inputs: bool = False  # of a gated layer, so that TMA can load them
    tma_weights: bool = True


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


@triton.jit(do_not_specialize=["list_stride"])
def _sort_by_expert(
    x,
    out,
    counts,
    choices,
    list_stride,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Copy each choice's token to its place, since TMA can't gather rows."""
    pdl_wait()
    pdl_launch_dependents()
    expert, top, length, offset = _find_tile(counts, tl.program_id(0), EXPERTS, EXPERT_BLOCK, ROWS)
    places = top + tl.arange(0, ROWS)[:, None]
    tokens = tl.load(choices + expert * list_stride + places, places < length, other=0) // TOP_K
    for start in tl.static_range(0, WIDTH, 1024):
        columns = start + tl.arange(0, 1024)[None, :]
        inside = (places < length) & (columns < WIDTH)
        rows = tl.load(x + tokens.to(tl.int64) * WIDTH + columns, inside)
        tl.store(out + (offset + places).to(tl.int64) * WIDTH + columns, rows, inside)


@triton.jit(do_not_specialize=["list_stride"])
def _grouped_gemm(
    x,
    x_tiles,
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
    `x_tiles`, if given, replaces `x`, and is always sorted.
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
        if x_tiles is None:
            inputs = tl.load(x + inner, inside, other=0.0)
        else:
            inputs = x_tiles.load([offset + top, start])
        if weight_tiles is not None:
            column = start if scales is None else start // 8
            if KIND is None:
                block = weight_tiles.load([expert * WIDTH + left, column])
            else:
                block = weight_tiles.load([(expert * 2 * WIDTH + left) // 8, 0, 0, column])
                block = block.reshape(LINES, block.shape[3])
        elif scales is None:
            block = tl.load(weights + lines * DEPTH + inner, inside, other=0.0)
        else:
            block = mxfp4.load_words(weights, lines, start // STEP, True, DEPTH)
        if scales is not None:
            block_scales = mxfp4.load_scales(scales, lines, start // STEP, True, DEPTH)
            block = mxfp4.decode(block, block_scales, inputs.dtype)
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
    if not AMPLE_SHARED_MEMORY:  # to fit 100 KB of shared memory
        return GroupedTiles(16 if rows_per_expert <= 8 else 64, 64, 128, 4, 2)
    if is_mxfp4:  # decoding is the cost, and each tile of rows pays it anew
        if rows_per_expert <= 8:
            return GroupedTiles(16, 128, 128, 4, 3)
        if rows_per_expert <= 20:
            return GroupedTiles(32, 128, 128, 4, 3, sorts_inputs=True)
        if rows_per_expert <= 48:
            return GroupedTiles(64, 128, 128, 4, 3, sorts_inputs=True)
        if rows_per_expert <= 512:
            return GroupedTiles(128, 64, 128, 4, 3, sorts_inputs=True)
        return GroupedTiles(256, 128, 128, 8, 3, sorts_inputs=True, tma_weights=False)
    if rows_per_expert <= 20:
        rows = 16 if rows_per_expert <= 8 else 32
        return GroupedTiles(rows, 128, 128, 8, 3) if gated else GroupedTiles(rows, 128, 64, 4, 3)
    if rows_per_expert <= 48:
        return GroupedTiles(64, 128, 64, 4, 3)
    return (
        GroupedTiles(128, 256, 64, 8, 4, weights_left=False)
        if gated
        else GroupedTiles(128, 128, 64, 4, 3, weights_left=False)
    )


def _describe_tiles(weights: torch.Tensor, tiles: GroupedTiles, gated: bool) -> TensorDescriptor:
    """For TMA, which then interleaves a gated layer's lines as the kernel wants them."""
    step = tiles.depth
    if weights.dtype == torch.uint8:
        weights, step = weights.view(torch.int32), step // 8
    (experts, lines, depth), flat = weights.shape, weights.flatten(0, 1)
    if not gated:
        return TensorDescriptor.from_tensor(flat, [tiles.lines, step])
    shape = [(experts * lines - lines // 2) // 8, 2, 8, depth]
    strides = [8 * depth, lines // 2 * depth, depth, 1]
    return TensorDescriptor(flat, shape, strides, [tiles.lines // 16, 2, 8, step])


def _most_tiles(choices: int, experts: int, rows: int) -> int:
    return min(choices, (choices + experts * (rows - 1)) // rows)


def grouped_gemm(
    x: torch.Tensor,
    layer: ExpertWeights,
    activation: Activation | None,
    lists: ExpertLists,
    shape: tuple[int, int, int],  # tokens, top k, and the experts of all ranks
) -> torch.Tensor:
    (tokens, top_k, all_experts), depth, gated = shape, x.shape[1], activation is not None
    weights, scales, bias = layer
    choices, experts, width = tokens * top_k, len(weights), weights.shape[1] // (1 + gated)
    tiles = choose_grouped_tiles(choices / all_experts, gated, scales is not None)
    routed = *lists, lists.choices.stride(0), experts, 1 << (experts - 1).bit_length(), top_k
    x_tiles = weight_tiles = None
    if _USE_TMA and depth % 8 == width % 8 == 0:
        if tiles.tma_weights:
            weight_tiles = _describe_tiles(weights, tiles, gated)
        if gated and tiles.sorts_inputs:
            x, unsorted = x.new_empty(choices, depth), x
            grid = (_most_tiles(choices, experts, _SORTED_ROWS),)
            _sort_by_expert[grid](unsorted, x, *routed, depth, _SORTED_ROWS, **PDL_LAUNCH)
        if tiles.sorts_inputs or not gated:
            x_tiles = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.depth])
    out = x.new_empty(choices, width)
    across = -(-weights.shape[1] // tiles.lines)
    _grouped_gemm[(_most_tiles(choices, experts, tiles.rows) * across,)](
        x,
        x_tiles,
        weights,
        weight_tiles,
        scales,
        bias,
        out,
        *routed,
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
