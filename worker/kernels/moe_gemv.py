"""Experts for a few tokens: a GEMV for each choice, with no sorting and no tensor cores.

Unlike a dense GEMV, these can't load weights early, since the router says which.
"""

import torch
import triton
import triton.language as tl

from ..layers.experts import Experts, ExpertWeights
from . import mxfp4
from .activation import activate
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_WEIGHTS_PER_PROGRAM = 1 << 14
# Inputs are scaled up by this, so that their products with `tiny_value`s are not subnormal.
_MXFP4_SHIFT = tl.constexpr(2.0**100)


@triton.jit
def _products(x, weights, scales, lines, live, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """The given `lines` of the weights times `x`, yet to be summed over axis 1."""
    if scales is None:
        inner = tl.arange(0, BLOCK)[None, :]
        inside = live & (inner < DEPTH)
        row = tl.load(x + inner, inside, other=0.0).to(tl.float32)
        cells = weights + lines[:, None] * DEPTH + inner
        products = tl.load(cells, inside, other=0.0, eviction_policy="evict_first") * row
    else:  # BLOCK words of eight weights at a time
        weights = mxfp4.row_of_words(weights, lines[:, None], DEPTH)
        scales = mxfp4.row_of_scales(scales, lines[:, None], DEPTH)
        products = tl.zeros((lines.shape[0], BLOCK), tl.float32)
        for start in tl.static_range(0, DEPTH // 8, BLOCK):
            at = start + tl.arange(0, BLOCK)
            inside = live & ((at < DEPTH // 8) | (start + BLOCK <= DEPTH // 8))
            words = tl.load(
                weights + at[None, :], inside[None, :], other=0, eviction_policy="evict_first"
            )
            scale = tl.load(scales + at[None, :] // 4, inside[None, :], other=0)
            sums = tl.zeros(words.shape, tl.float32)
            for nibble in tl.static_range(8):
                row = (
                    tl.load(x + mxfp4.input_of(at, nibble), inside, other=0.0).to(tl.float32)
                    * _MXFP4_SHIFT
                )
                sums = tl.fma(mxfp4.tiny_value(words, nibble), row[None, :], sums)
            products = tl.fma(sums, mxfp4.scale_value(scale), products)
        products *= 2.0**126 / _MXFP4_SHIFT
    return products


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
    lines = (expert * 2 + halves % 2) * WIDTH + (tl.program_id(0) * COLUMNS + halves // 2) % WIDTH
    row = x + choice // TOP_K * DEPTH
    sums = tl.sum(_products(row, weights, scales, lines, True, DEPTH, BLOCK), 1)
    if bias is not None:
        sums += tl.load(bias + lines).to(tl.float32)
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
):
    """A program takes all of a token's choices, so their weighted sum needs no other kernel."""
    pdl_launch_dependents()
    pdl_wait()
    token = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    products, biases = 0.0, tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        expert = tl.load(ids + choice).to(tl.int64) - FIRST
        live = (expert >= 0) & (expert < LOCAL)
        weight = tl.where(live, tl.load(choice_weights + choice), 0.0)
        lines = expert * WIDTH + columns % WIDTH
        products += weight * _products(
            x + choice * DEPTH, weights, scales, lines, live, DEPTH, BLOCK
        )
        if bias is not None:
            biases += weight * tl.load(bias + lines, live, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, tl.sum(products, 1) + biases, columns < WIDTH)


def launch_shape(layer: ExpertWeights, depth: int, gated: bool, top_k: int) -> tuple[int, int, int]:
    """A program's columns, block and warps."""
    if layer.scales is not None:
        return 8, 128, 4
    block = max(1 << (depth - 1).bit_length(), 32)
    lines = 2 if gated else 1 << (top_k - 1).bit_length()  # that it reads for each column
    return min(max(_WEIGHTS_PER_PROGRAM // (lines * block), 1), 16), block, 4


def experts_gemv(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    (tokens, hidden), top_k, inner = x.shape, ids.shape[1], experts.inner_size
    shared = experts.local.start, len(experts.local), top_k
    activations, out = x.new_empty(tokens * top_k, inner), torch.empty_like(x)
    columns, block, warps = launch_shape(experts.gate_up, hidden, True, top_k)
    _moe_gate_up_gemv[-(-inner // columns), tokens * top_k](
        x,
        ids,
        *experts.gate_up,
        activations,
        *shared,
        inner,
        hidden,
        columns,
        block,
        *experts.activation,
        num_warps=warps,
        **PDL_LAUNCH,
    )
    columns, block, warps = launch_shape(experts.down, inner, False, top_k)
    _moe_down_gemv[-(-hidden // columns), tokens](
        activations,
        ids,
        weights,
        *experts.down,
        out,
        *shared,
        hidden,
        inner,
        columns,
        block,
        num_warps=warps,
        **PDL_LAUNCH,
    )
    return out
