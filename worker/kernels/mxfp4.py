"""Decodes MXFP4 weights: e2m1 nibbles, the low one first, with a power-of-two scale for each 32.

A nibble's three magnitude bits, placed at the bottom of a float's exponent and the top of its
mantissa, are its value times 2**-126, subnormals included. So decoding is shifts and one multiply.
"""

import torch
import triton
import triton.language as tl

from ..layers.experts import MXFP4_BLOCK, MXFP4_SCALES_ALIGNMENT
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

BLOCK = tl.constexpr(MXFP4_BLOCK)
_ALIGNMENT = tl.constexpr(MXFP4_SCALES_ALIGNMENT)


@triton.jit
def row_of_scales(scales, lines, DEPTH: tl.constexpr):
    return scales + lines * ((DEPTH // BLOCK + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)


@triton.jit
def tiny_value(words, NIBBLE: tl.constexpr):
    """One of the eight weights in each int32, times 2**-126, as float32."""
    return (((words << (28 - 4 * NIBBLE)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)


@triton.jit
def scale_value(scales):
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def decode(packed, scales):
    """From uint8 [rows, depth / 2] and its scales [rows, depth / 32] to float32 [rows, depth]."""
    rows: tl.constexpr = packed.shape[0]
    depth: tl.constexpr = packed.shape[1] * 2
    words = packed.to(tl.int32)
    values = tl.join(tiny_value(words, 0), tiny_value(words, 1)) * 2.0**126
    blocks = values.reshape(rows, depth // BLOCK, BLOCK) * scale_value(scales)[:, :, None]
    return blocks.reshape(rows, depth)


@triton.jit(do_not_specialize=["count"])
def _dequantize(packed, scales, out, count, DEPTH: tl.constexpr, BLOCKS: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    inside = blocks < count
    at = row_of_scales(scales, blocks // (DEPTH // BLOCK), DEPTH) + blocks % (DEPTH // BLOCK)
    blocks = blocks.to(tl.int64)
    nibbles = tl.load(packed + blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2), inside)
    values = decode(nibbles, tl.load(at, inside))
    tl.store(out + blocks * BLOCK + tl.arange(0, BLOCK), values, inside)


def dequantize(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = packed.new_empty(*packed.shape[:-1], 2 * packed.shape[-1], dtype=dtype)
    count, blocks = out.numel() // MXFP4_BLOCK, 128
    _dequantize[(-(-count // blocks),)](
        packed, scales, out, count, out.shape[-1], blocks, **PDL_LAUNCH
    )
    return out
