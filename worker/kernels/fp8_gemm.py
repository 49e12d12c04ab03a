"""GEMMs on FP8 blocks, dense and grouped by expert, for Hopper.

Tensor cores sum FP8 products with few bits, so each block's sum is scaled and added in float32.
That order is the same for any tiles, so our kernel is batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layers.experts import Experts, ExpertWeights
from ..layers.ops import LinearWeights
from ..quantization.matrix import FP8_BLOCK
from .activation import quantize
from .fp8 import GROUP, Fp8Inputs, scales_of_lines
from .gemm import place_in_bands
from .moe_gemm import sum_choices
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait
from .routing import ExpertLists, find_tile, list_arguments, most_tiles

_CUBLAS_FROM = 1 << 20  # outputs: fewer leave too many multiprocessors without one of its tiles


class Fp8Tiles(NamedTuple):
    rows: int  # tokens
    lines: int  # of the weights: at least 64, so that every size uses the same instruction
    warps: int
    stages: int
    weights_left: bool = False  # as an operand: few tokens then fill a tensor core's 64 rows


@triton.jit
def _tile_product(
    x,
    x_tiles,  # if given, TMA loads the rows from `top` on; else `sources` are gathered from `x`
    x_scales,
    padded_tokens,
    top,
    sources,
    weight_tiles,
    scales,
    line,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
):
    """[sources, LINES]. The lines are those of one block."""
    ROWS: tl.constexpr = sources.shape[0]
    total = tl.zeros((LINES, ROWS) if WEIGHTS_LEFT else (ROWS, LINES), tl.float32)
    x += sources.to(tl.int64)[:, None] * DEPTH + tl.arange(0, GROUP)[None, :]
    x_scales += sources
    scales = scales_of_lines(scales, line, DEPTH)
    next_x_scale, next_scale = tl.load(x_scales), tl.load(scales)
    for group in range(DEPTH // GROUP):
        scale, following = next_x_scale * next_scale, tl.minimum(group + 1, DEPTH // GROUP - 1)
        next_x_scale = tl.load(x_scales + following * padded_tokens)
        next_scale = tl.load(scales + following)
        start = group * GROUP
        inputs = tl.load(x + start) if x_tiles is None else x_tiles.load([top, start])
        block = weight_tiles.load([line, start])
        product = tl.dot(block, inputs.T) if WEIGHTS_LEFT else tl.dot(inputs, block.T)
        scale = scale[None, :] if WEIGHTS_LEFT else scale[:, None]
        total = tl.fma(product, tl.broadcast_to(scale, total.shape), total)
    if WEIGHTS_LEFT:
        total = total.T
    return total


@triton.jit(do_not_specialize=["padded_tokens", "count"])
def _fp8_gemm(
    x,
    x_tiles,
    x_scales,
    padded_tokens,
    weight_tiles,
    scales,
    bias,
    out,
    count,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
):
    top, left = place_in_bands(count, WIDTH, ROWS, LINES)
    if x_tiles is not None:  # TMA is slow on a tile that overhangs, so the last one overlaps
        top = tl.minimum(top, count - ROWS)
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, LINES)[None, :]
    pdl_wait()
    pdl_launch_dependents()
    inputs = x, x_tiles, x_scales, padded_tokens, top, tl.minimum(rows, count - 1)
    total = _tile_product(*inputs, weight_tiles, scales, left, DEPTH, LINES, WEIGHTS_LEFT)
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns, total, (rows < count)[:, None])


@triton.jit(do_not_specialize=["padded_tokens", "list_stride"])
def _fp8_grouped_gemm(
    x,
    x_tiles,
    x_scales,
    padded_tokens,
    weight_tiles,
    scales,
    out,
    counts,
    choices,
    list_stride,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
):
    """Without `x_tiles`, `x` has a row for each token and `out` is sorted by expert.

    With them, `x` is sorted by expert and `out` has a row for each choice.
    """
    pdl_wait()
    pdl_launch_dependents()
    tile, left = tl.program_id(0) // (WIDTH // LINES), tl.program_id(0) % (WIDTH // LINES) * LINES
    expert, top, length, offset = find_tile(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if top >= length:
        return
    places = tl.minimum(top + tl.arange(0, ROWS), length - 1)  # the last is repeated, to fill up
    choice = tl.load(choices + expert * list_stride + places)
    if x_tiles is None:
        sources, targets = choice // TOP_K, offset + places
    else:
        sources, targets = offset + places, choice
    inputs, line = (x, x_tiles, x_scales, padded_tokens, offset + top, sources), expert * WIDTH
    total = _tile_product(*inputs, weight_tiles, scales, line + left, DEPTH, LINES, WEIGHTS_LEFT)
    cells = out + targets.to(tl.int64)[:, None] * WIDTH + left + tl.arange(0, LINES)[None, :]
    tl.store(cells, total, (top + tl.arange(0, ROWS) < length)[:, None])


def choose_fp8_tiles(count: int, width: int) -> Fp8Tiles:
    if count <= 16:
        return Fp8Tiles(16, 64, 4, 6, weights_left=True)
    programs = -(-count // 64) * width // 64
    return Fp8Tiles(64, 64, 4, 6) if programs <= 200 else Fp8Tiles(64, 128, 4, 4)


def choose_fp8_grouped_tiles(rows_per_expert: float) -> Fp8Tiles:
    if rows_per_expert <= 20:
        return Fp8Tiles(16 if rows_per_expert <= 8 else 32, 128, 4, 3, weights_left=True)
    return Fp8Tiles(64, 128, 4, 3)


def fp8_gemm(x: Fp8Inputs, layer: LinearWeights, invariant: bool) -> torch.Tensor:
    (weights, bias, scales), count = layer, x.tokens
    assert scales is not None
    if count > 64 and count * len(weights) >= _CUBLAS_FROM and not invariant:
        recipes = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
        operands = x.codes, weights.T, x.scales.T, recipes[0], scales.T, recipes[1]
        out = functional.scaled_mm(*operands, output_dtype=x.dtype)[:count]
        return out if bias is None else out.add_(bias)
    (width, depth), tiles = weights.shape, choose_fp8_tiles(count, len(weights))
    out = x.codes.new_empty(count, width, dtype=x.dtype)
    _fp8_gemm[(-(-count // tiles.rows) * (width // tiles.lines),)](
        x.codes,
        _describe(x.codes, tiles.rows) if count >= tiles.rows and not tiles.weights_left else None,
        x.scales,
        len(x.codes),
        _describe(weights, tiles.lines),
        scales,
        bias,
        out,
        count,
        width,
        depth,
        *tiles[:2],
        tiles.weights_left,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **PDL_LAUNCH,
    )
    return out


def fp8_experts_gemm(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, lists: ExpertLists
) -> torch.Tensor:
    shape = len(x), ids.shape[1], experts.total
    gate_up = fp8_grouped_gemm(quantize(x), experts.gate_up, False, lists, shape)
    inner = quantize(gate_up, experts.activation)
    outputs = fp8_grouped_gemm(inner, experts.down, True, lists, shape)
    return sum_choices(outputs, None, ids, weights, experts.local)


def fp8_grouped_gemm(
    x: Fp8Inputs,
    layer: ExpertWeights,
    is_sorted: bool,
    lists: ExpertLists,
    shape: tuple[int, int, int],  # tokens, top k, and the experts of all ranks
) -> torch.Tensor:
    (tokens, top_k, all_experts), (experts, width, depth) = shape, layer.weight.shape
    tiles = choose_fp8_grouped_tiles(tokens * top_k / all_experts)
    out = x.codes.new_empty(tokens * top_k, width, dtype=x.dtype)
    _fp8_grouped_gemm[(most_tiles(len(out), experts, tiles.rows) * (width // tiles.lines),)](
        x.codes,
        _describe(x.codes, tiles.rows) if is_sorted else None,
        x.scales,
        len(x.codes),
        _describe(layer.weight.flatten(0, 1), tiles.lines),
        layer.scales,
        out,
        *list_arguments(lists, top_k),
        width,
        depth,
        *tiles[:2],
        tiles.weights_left,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **PDL_LAUNCH,
    )
    return out


def _describe(codes: torch.Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [rows, FP8_BLOCK])
