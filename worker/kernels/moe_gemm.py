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
from .activation import activate, constants, gated_activation
from .pdl import AMPLE_SHARED_MEMORY, HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait
from .routing import COUNT_STRIDE, ExpertLists, find_tile, list_arguments, most_tiles

_USE_TMA = HOPPER or not torch.cuda.is_available()
_SORTED_ROWS = 4  # that a program copies
# From here on, decoding MXFP4 once for each tile costs more than a pass to decode it all first.
DEQUANTIZE_FROM = 384  # choices for each expert


class GroupedTiles(NamedTuple):
    rows: int  # choices of one expert
    lines: int  # of the weights; in a gated layer, half are the gate's
    depth: int  # for MXFP4, a chunk
    warps: int
    stages: int
    weights_left: bool = True  # as an operand: few tokens then fill a tensor core's 64 rows
    sorts_inputs: bool = False  # of a gated layer, so that TMA can load them


@triton.jit(do_not_specialize=["list_stride"])
def _sort_by_expert(
    x,
    out,
    sorted_places,
    offsets,
    counts,
    choices,
    list_stride,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Copy each choice's token to its place, since TMA can't gather rows.

    If given, `sorted_places` gets each choice's place, and `offsets` the bounds of the experts'.
    """
    pdl_wait()
    pdl_launch_dependents()
    expert, top, length, offset = find_tile(counts, tl.program_id(0), EXPERTS, EXPERT_BLOCK, ROWS)
    places = top + tl.arange(0, ROWS)[:, None]
    choice = tl.load(choices + expert * list_stride + places, places < length, other=0)
    tokens = choice // TOP_K
    if offsets is not None:
        tl.store(sorted_places + choice, offset + places, places < length)
        if tl.program_id(0) == 0:
            ids = tl.arange(0, EXPERT_BLOCK)
            ends = tl.cumsum(tl.load(counts + ids * COUNT_STRIDE, ids < EXPERTS, other=0), 0)
            tl.store(offsets, 0)
            tl.store(offsets + 1 + ids, ends, ids < EXPERTS)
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
    expert, top, length, offset = find_tile(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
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
        if scales is not None:
            words = mxfp4.load_words(weights, lines, start // STEP, True, DEPTH)
            block_scales = mxfp4.load_scales(scales, lines, start // STEP, True, DEPTH)
            block = mxfp4.decode(words, block_scales, inputs.dtype)
        elif weight_tiles is None:
            block = tl.load(weights + lines * DEPTH + inner, inside, other=0.0)
        elif KIND is None:
            block = weight_tiles.load([expert * WIDTH + left, start])
        else:
            corner = [(expert * 2 * WIDTH + left) // 8, 0, 0, start]
            block = weight_tiles.load(corner).reshape(LINES, STEP)
        total = tl.dot(block, inputs.T, total) if WEIGHTS_LEFT else tl.dot(inputs, block.T, total)
        if scales is not None:
            total = mxfp4.completed(total)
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
    places,  # of the choices' outputs, if those are not in the choices' order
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
        place = choice if places is None else tl.load(places + choice, live, other=0).to(tl.int64)
        output = tl.load(outputs + place * WIDTH + columns, live & (columns < WIDTH), other=0.0)
        total += tl.load(weights + choice, live, other=0.0) * output
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def choose_grouped_tiles(
    rows_per_expert: float, depth: int, gated: bool, is_mxfp4: bool
) -> GroupedTiles:
    """Tiles are tall enough that most experts need one, so their weights are read once."""
    if not AMPLE_SHARED_MEMORY:  # to fit 100 KB of shared memory
        return GroupedTiles(16 if rows_per_expert <= 8 else 64, 64, 128, 4, 2)
    if is_mxfp4:  # decoding is the cost, and each tile of rows pays it anew
        if rows_per_expert <= 8:
            return GroupedTiles(16, 128, 128, 4, 3)
        if rows_per_expert <= 20:
            return GroupedTiles(32, 128, 128, 4, 3, sorts_inputs=True)
        if rows_per_expert <= 48:
            return GroupedTiles(64, 128, 128, 8, 3, sorts_inputs=True)
        return GroupedTiles(128, 128, 128, 8, 2 if gated else 4, sorts_inputs=True)
    if rows_per_expert <= 20:
        rows = 16 if rows_per_expert <= 8 else 32
        return GroupedTiles(rows, 128, 128, 8, 3) if gated else GroupedTiles(rows, 128, 64, 4, 3)
    if rows_per_expert <= 48:
        return GroupedTiles(64, 128, 64, 4, 3)
    if gated or depth > 1024:
        return GroupedTiles(128, 256, 64, 8, 4, weights_left=False)
    return GroupedTiles(128, 128, 64, 4, 3, weights_left=False)  # two at once hide their stores


def _describe_tiles(weights: torch.Tensor, tiles: GroupedTiles, gated: bool) -> TensorDescriptor:
    """For TMA, which then interleaves a gated layer's lines as the kernel wants them."""
    (experts, lines, depth), flat = weights.shape, weights.flatten(0, 1)
    if not gated:
        return TensorDescriptor.from_tensor(flat, [tiles.lines, tiles.depth])
    shape = [(experts * lines - lines // 2) // 8, 2, 8, depth]
    strides = [8 * depth, lines // 2 * depth, depth, 1]
    return TensorDescriptor(flat, shape, strides, [tiles.lines // 16, 2, 8, tiles.depth])


def _sorted(
    x: torch.Tensor,
    lists: ExpertLists,
    top_k: int,
    places: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    out = x.new_empty(len(x) * top_k, x.shape[1])
    _sort_by_expert[(most_tiles(len(out), len(lists.counts), _SORTED_ROWS),)](
        x,
        out,
        places,
        offsets,
        *list_arguments(lists, top_k),
        x.shape[1],
        _SORTED_ROWS,
        **PDL_LAUNCH,
    )
    return out


def grouped_gemm(
    x: torch.Tensor,
    layer: ExpertWeights,
    activation: Activation | None,
    lists: ExpertLists,
    shape: tuple[int, int, int],  # tokens, top k, and the experts of all ranks
) -> torch.Tensor:
    (tokens, top_k, all_experts), depth, gated = shape, x.shape[1], activation is not None
    weights, scales, bias, _ = layer
    choices, experts, width = tokens * top_k, len(weights), weights.shape[1] // (1 + gated)
    if scales is not None and choices >= DEQUANTIZE_FROM * all_experts:
        weights, scales = mxfp4.dequantize(weights, scales, x.dtype), None
    tiles = choose_grouped_tiles(choices / all_experts, depth, gated, scales is not None)
    x_tiles = weight_tiles = None
    if _USE_TMA and depth % 8 == width % 8 == 0:
        if scales is None:
            weight_tiles = _describe_tiles(weights, tiles, gated)
        if gated and tiles.sorts_inputs:
            x = _sorted(x, lists, top_k)
        if tiles.sorts_inputs or not gated:
            x_tiles = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.depth])
    out = x.new_empty(choices, width)
    across = -(-weights.shape[1] // tiles.lines)
    _grouped_gemm[(most_tiles(choices, experts, tiles.rows) * across,)](
        x,
        x_tiles,
        weights,
        weight_tiles,
        scales,
        bias,
        out,
        *list_arguments(lists, top_k),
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
    shape = len(x), ids.shape[1], experts.total
    activations = grouped_gemm(x, experts.gate_up, experts.activation, lists, shape)
    outputs = grouped_gemm(activations, experts.down, None, lists, shape)
    return sum_choices(outputs, None, ids, weights, experts.local)


def quantized_experts_gemm(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, lists: ExpertLists
) -> torch.Tensor:
    """For `QuantizedGemm`s, whose inputs and outputs are both sorted by expert."""
    assert experts.gate_up.gemm and experts.down.gemm
    places, offsets = torch.empty_like(ids), ids.new_empty(len(experts.local) + 1)
    gate_up = experts.gate_up.gemm(_sorted(x, lists, ids.shape[1], places, offsets), offsets)
    outputs = experts.down.gemm(gated_activation(gate_up, experts.activation), offsets)
    return sum_choices(outputs, places, ids, weights, experts.local)


def sum_choices(
    outputs: torch.Tensor,
    places: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    local: range,
) -> torch.Tensor:
    (tokens, top_k), hidden, block = ids.shape, outputs.shape[1], 1024
    out, sizes = outputs.new_empty(tokens, hidden), (local.start, len(local), top_k, hidden, block)
    _weighted_sum[tokens, -(-hidden // block)](
        outputs, places, ids, weights, out, *sizes, **PDL_LAUNCH
    )
    return out
