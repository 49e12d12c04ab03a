"""The residual add and the RMS norm in one kernel, with a program for each token."""

import torch
import triton
import triton.language as tl

from ..layers.ops import NormWeights, Residual
from .fp8 import Fp8Inputs, store_quantized
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait


@triton.jit
def scaled(x, SCALE: tl.constexpr):
    """Costs nothing where the scale is 1."""
    if SCALE != 1:
        x *= SCALE
    return x


@triton.jit
def shifted(x, OFFSET: tl.constexpr):
    if OFFSET != 0:
        x += OFFSET
    return x


@triton.jit(do_not_specialize=["padded_tokens"])
def _add_norm(
    pending,
    stream,
    weight,
    base,
    multiplier,
    out,
    out_scales,  # if given, the output is `Fp8Inputs`
    padded_tokens,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PENDING_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    OFFSET: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = scaled(shifted(tl.load(weight + columns, inside).to(tl.float32), OFFSET), SCALE)
    pdl_launch_dependents()
    pdl_wait()
    x = tl.load(stream + cells, inside, other=0.0).to(tl.float32)
    if pending is not None:
        x += scaled(tl.load(pending + cells, inside, other=0.0).to(tl.float32), PENDING_SCALE)
        tl.store(stream + cells, x, inside)
    result = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if base is not None:
        result += tl.load(base + cells, inside).to(tl.float32)
    if multiplier is not None:
        result *= tl.load(multiplier).to(tl.float32)
    if out_scales is None:
        tl.store(out + cells, result, inside)
    else:
        token = tl.program_id(0).to(tl.int64)
        store_quantized(result, out, out_scales, padded_tokens, token, 0, WIDTH)


def add_norm(
    x: Residual, norm: NormWeights, base: torch.Tensor | None, multiplier: torch.Tensor | None
) -> torch.Tensor:
    out = torch.empty_like(x.stream)
    _launch(x, norm, base, multiplier, out, None)
    return out


def add_norm_to_fp8(x: Residual, norm: NormWeights) -> Fp8Inputs:
    out = Fp8Inputs.empty(x.stream, x.stream.shape[1])
    _launch(x, norm, None, None, out.codes, out.scales)
    return out


def _launch(
    x: Residual,
    norm: NormWeights,
    base: torch.Tensor | None,
    multiplier: torch.Tensor | None,
    out: torch.Tensor,
    out_scales: torch.Tensor | None,
) -> None:
    tokens, width = x.stream.shape
    block = 1 << (width - 1).bit_length()
    _add_norm[(tokens,)](
        x.pending,
        x.stream,
        norm.weight,
        base,
        multiplier,
        out,
        out_scales,
        len(out),
        norm.eps,
        width,
        block,
        x.pending_scale,
        norm.scale,
        norm.offset,
        num_warps=4 if block <= 2048 else 8,
        **PDL_LAUNCH,
    )


@triton.jit
def _mean_square(x, out, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * STRIDE + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token, tl.sum(row * row) / WIDTH)


def mean_square(x: torch.Tensor) -> torch.Tensor:
    """Unlike torch's, its sums have the same order in any batch."""
    (tokens, width), out = x.shape, x.new_empty(len(x), dtype=torch.float32)
    _mean_square[(tokens,)](x, out, x.stride(0), width, 1 << (width - 1).bit_length())
    return out
