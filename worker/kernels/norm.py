"""The residual add and the RMS norm in one kernel, with a program for each token."""

import torch
import triton
import triton.language as tl

from ..layers.ops import NormWeights, Residual
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait


@triton.jit
def scaled(x, SCALE: tl.constexpr):
    """Costs nothing where the scale is 1."""
    if SCALE != 1:
        x *= SCALE
    return x


@triton.jit
def _add_norm(
    pending,
    stream,
    weight,
    out,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PENDING_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = scaled(tl.load(weight + columns, inside).to(tl.float32), SCALE)
    pdl_launch_dependents()
    pdl_wait()
    x = tl.load(stream + cells, inside, other=0.0).to(tl.float32)
    if pending is not None:
        x += scaled(tl.load(pending + cells, inside, other=0.0).to(tl.float32), PENDING_SCALE)
        tl.store(stream + cells, x, inside)
    tl.store(out + cells, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)


def add_norm(x: Residual, norm: NormWeights) -> torch.Tensor:
    tokens, width = x.stream.shape
    out = torch.empty_like(x.stream)
    block = 1 << (width - 1).bit_length()
    _add_norm[(tokens,)](
        x.pending,
        x.stream,
        norm.weight,
        out,
        norm.eps,
        width,
        block,
        x.pending_scale,
        norm.scale,
        num_warps=4 if block <= 2048 else 8,
        **PDL_LAUNCH,
    )
    return out
