"""Experts for a few tokens: a GEMV for each choice, with no sorting.

Unlike a dense GEMV, these can't load weights early, since the router says which.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..layers.experts import Experts, ExpertWeights
from . import mxfp4
from .activation import activate
from .fp8 import in_eights, scale_of_each_weight
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_WEIGHTS_PER_PROGRAM = 1 << 14


@triton.jit
def _products(x, weights, scales, lines, live, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """The given `lines` of the weights times `x`, yet to be summed over axis 1."""
    inner = in_eights(BLOCK)
    inside = live & (inner < DEPTH)
    row = tl.load(x + inner, inside, other=0.0).to(tl.float32)
    cells = weights + lines[:, None] * DEPTH + inner
    values = tl.load(cells, inside, other=0.0, eviction_policy="evict_first").to(tl.float32)
    if scales is not None:
        row = row * scale_of_each_weight(scales, lines, live, DEPTH, BLOCK)
    return values * row


@triton.jit
def _mxfp4_sums(
    x,
    experts,
    live,
    weights,
    scales,
    lines,
    LINES: tl.constexpr,  # of an expert
    DEPTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """[lines, experts]: the given `lines` of each of the `experts`, times its own row of `x`.

    MXFP4 decodes cheaply only into a tensor core's operand. So a dot has a row for each line,
    expert and split of K, and a column for each expert and split. Only matching cells are kept.
    """
    shape: tl.constexpr = lines.shape[0], experts.shape[0], SPLITS
    PARTS: tl.constexpr = experts.shape[0] * SPLITS
    row, column = tl.arange(0, lines.shape[0] * PARTS), tl.arange(0, max(PARTS, 16))
    lines = experts[None, :, None] * LINES + lines[:, None, None]
    lines = tl.broadcast_to(lines, shape).reshape(row.shape[0], 1)
    live = tl.broadcast_to(live[None, :, None], shape).reshape(row.shape[0], 1)
    x += (column // SPLITS * DEPTH)[:, None]
    total = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for done in range(0, tl.cdiv(DEPTH, mxfp4.CHUNK), SPLITS):
        inner = (done + column % SPLITS)[:, None] * mxfp4.CHUNK + tl.arange(0, mxfp4.CHUNK)[None, :]
        inputs = tl.load(x + inner, (column < TOP_K * SPLITS)[:, None] & (inner < DEPTH), other=0.0)
        chunk = (done + row % SPLITS)[:, None]
        inside = live & (chunk * mxfp4.CHUNK < DEPTH)
        words = mxfp4.load_words(weights, lines, chunk, live, DEPTH)
        block_scales = mxfp4.load_scales(scales, lines, chunk, inside, DEPTH)
        block = mxfp4.decode(words, block_scales, inputs.dtype)
        total = mxfp4.completed(tl.dot(block, inputs.T, total))
    sums = tl.sum(tl.where(live & (column[None, :] == row[:, None] % PARTS), total, 0.0), 1)
    return tl.sum(sums.reshape(shape), 2)


@triton.jit
def _moe_gate_up_gemv(
    x,
    ids,
    weights,
    scales,
    bias,
    out,
    FIRST: tl.constexpr,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
):
    pdl_launch_dependents()
    pdl_wait()
    choice = tl.program_id(1)
    expert = tl.load(ids + choice).to(tl.int64) - FIRST
    if (expert < 0) | (expert >= LOCAL):
        return
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    halves = tl.arange(0, 2 * COLUMNS)  # each column's gate, and then its up
    lines = halves % 2 * WIDTH + (tl.program_id(0) * COLUMNS + halves // 2) % WIDTH
    row, first_line = x + choice // TOP_K * DEPTH, expert * 2 * WIDTH
    if SPLITS == 0:
        products = _products(row, weights, scales, first_line + lines, True, DEPTH, BLOCK)
    else:
        one = tl.full((1,), expert, tl.int64)
        products = _mxfp4_sums(
            row, one, one >= 0, weights, scales, lines, 2 * WIDTH, DEPTH, 1, SPLITS
        )
    sums = tl.sum(products, 1)
    if bias is not None:
        sums += tl.load(bias + first_line + lines).to(tl.float32)
    gate, up = tl.split(sums.reshape(COLUMNS, 2))
    tl.store(out + choice * WIDTH + columns, activate(gate, up, KIND, LIMIT), columns < WIDTH)


@triton.jit
def _moe_down_gemv(
    x,
    ids,
    choice_weights,
    weights,
    scales,
    bias,
    out,
    FIRST: tl.constexpr,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    RANKS: tl.constexpr,  # TOP_K, rounded up to a power of two
):
    """A program takes all of a token's choices, so their weighted sum needs no other kernel."""
    pdl_launch_dependents()
    pdl_wait()
    token, ranks = tl.program_id(1), tl.arange(0, RANKS)
    x, ids, choice_weights = (
        x + token * TOP_K * DEPTH,
        ids + token * TOP_K,
        choice_weights + token * TOP_K,
    )
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    lines = columns % WIDTH
    experts = tl.load(ids + ranks, ranks < TOP_K, other=-1).to(tl.int64) - FIRST
    are_live = (experts >= 0) & (experts < LOCAL)
    shares = tl.load(choice_weights + ranks, are_live, other=0.0)[None, :]
    if SPLITS == 0:
        products = 0.0
        for rank in tl.static_range(TOP_K):
            expert = tl.load(ids + rank).to(tl.int64) - FIRST
            live = (expert >= 0) & (expert < LOCAL)
            products += tl.where(live, tl.load(choice_weights + rank), 0.0) * _products(
                x + rank * DEPTH, weights, scales, expert * WIDTH + lines, live, DEPTH, BLOCK
            )
    else:
        products = shares * _mxfp4_sums(
            x, experts, are_live, weights, scales, lines, WIDTH, DEPTH, TOP_K, SPLITS
        )
    sums = tl.sum(products, 1)
    if bias is not None:
        biases = tl.load(bias + experts[None, :] * WIDTH + lines[:, None], are_live[None, :], 0.0)
        sums += tl.sum(shares * biases, 1)
    tl.store(out + token * WIDTH + columns, sums, columns < WIDTH)


class GemvTiles(NamedTuple):
    columns: int
    block: int  # unless for MXFP4: the depth, rounded up to a power of two
    splits: int  # of K, for MXFP4; else 0
    warps: int = 4


def choose_gemv_tiles(layer: ExpertWeights, depth: int, gated: bool, top_k: int) -> GemvTiles:
    lines = 2 if gated else 1 << (top_k - 1).bit_length()  # that a program reads for each column
    if layer.is_mxfp4:
        return GemvTiles(16 if gated else max(16 // lines, 1), 0, 4)
    block = max(1 << (depth - 1).bit_length(), 32)
    columns = min(max(_WEIGHTS_PER_PROGRAM // (lines * block), 1), 16)
    return GemvTiles(columns, block, 0, 2 if block <= 1024 else 4)


def experts_gemv(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    (tokens, hidden), top_k, inner = x.shape, ids.shape[1], experts.inner_size
    shared = experts.local.start, len(experts.local), top_k
    activations, out = x.new_empty(tokens * top_k, inner), torch.empty_like(x)
    tiles = choose_gemv_tiles(experts.gate_up, hidden, True, top_k)
    _moe_gate_up_gemv[-(-inner // tiles.columns), tokens * top_k](
        x,
        ids,
        *experts.gate_up[:3],
        activations,
        *shared,
        inner,
        hidden,
        *tiles[:3],
        *experts.activation,
        num_warps=tiles.warps,
        **PDL_LAUNCH,
    )
    tiles = choose_gemv_tiles(experts.down, inner, False, top_k)
    _moe_down_gemv[-(-hidden // tiles.columns), tokens](
        activations,
        ids,
        weights,
        *experts.down[:3],
        out,
        *shared,
        hidden,
        inner,
        *tiles[:3],
        1 << (top_k - 1).bit_length(),
        num_warps=tiles.warps,
        **PDL_LAUNCH,
    )
    return out
