"""Decodes MXFP4 weights, which `repack_mxfp4` has laid out as four int32 words for each block.

A nibble's three magnitude bits, placed at the bottom of a float's exponent and the top of its
mantissa, are its value times 2**-126, subnormals included. So decoding is bit moves and multiplies.
"""

import torch
import triton
import triton.language as tl

from ..layers.experts import MXFP4_BLOCK, MXFP4_SCALES_ALIGNMENT
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

BLOCK = tl.constexpr(MXFP4_BLOCK)
_ALIGNMENT = tl.constexpr(MXFP4_SCALES_ALIGNMENT)
_HAS_BFLOAT16 = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def row_of_words(weights, lines, DEPTH: tl.constexpr):
    return weights.to(tl.pointer_type(tl.int32)) + lines * (DEPTH // 8)


@triton.jit
def row_of_scales(scales, lines, DEPTH: tl.constexpr):
    return scales + lines * ((DEPTH // BLOCK + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)


@triton.jit
def input_of(word, NIBBLE: tl.constexpr):
    """Which input this nibble multiplies, in the row's word of that index."""
    return word // 4 * BLOCK + word % 4 * 2 + NIBBLE % 4 * 8 + NIBBLE // 4


@triton.jit
def tiny_value(words, NIBBLE: tl.constexpr):
    """One of the eight weights in each word, times 2**-126, as float32."""
    return (((words << (28 - 4 * NIBBLE)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)


@triton.jit
def scale_value(scales):
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _stack(a, b, c, d):
    """Along two new axes of 2. With `arange` instead, Triton would decode via shared memory."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _tiny_pair(words, PAIR: tl.constexpr):
    """Two weights times 2**-126, as the bfloat16 halves of an int32.

    The product copies each nibble to the sign's place and to the magnitude's. Shifts are slower.
    """
    nibbles = (words >> (PAIR // 2 * 8)) & (0x000F000F << (PAIR % 2 * 4))
    return (nibbles * (0x1040 >> (PAIR % 2 * 4))) & -0x7E3F7E40


@triton.jit
def split_scales(words):
    """From int32 [rows, n] to their bytes, [rows, 4 * n]."""
    scales = _stack(words, words >> 8, words >> 16, words >> 24) & 255
    return scales.reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def decode(words, scales, dtype: tl.constexpr):
    """From words [rows, depth / 8] and their scales [rows, depth / 32] to [rows, depth]."""
    ROWS: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    pairs = _stack(
        _tiny_pair(words, 0), _tiny_pair(words, 1), _tiny_pair(words, 2), _tiny_pair(words, 3)
    )
    pairs = pairs.reshape(ROWS, BLOCKS, 4, 4).permute(0, 1, 3, 2)
    tiny = tl.join(pairs, pairs >> 16).reshape(ROWS, BLOCKS, BLOCK)
    scales = scales.reshape(ROWS, BLOCKS, 1)
    if _HAS_BFLOAT16 and dtype == tl.bfloat16:
        scale = (scales.to(tl.int16) << 7).to(dtype, bitcast=True)
        values = tiny.to(tl.int16).to(dtype, bitcast=True) * tl.full((1,), 2.0**126, dtype) * scale
    else:
        values = (tiny << 16).to(tl.float32, bitcast=True) * 2.0**126 * scale_value(scales)
    return values.reshape(ROWS, BLOCKS * BLOCK).to(dtype)


@triton.jit(do_not_specialize=["count"])
def _dequantize(weights, scales, out, count, DEPTH: tl.constexpr, BLOCKS: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    inside = blocks < count
    at = row_of_scales(scales, blocks // (DEPTH // BLOCK), DEPTH) + blocks % (DEPTH // BLOCK)
    blocks = blocks.to(tl.int64)
    words = tl.load(row_of_words(weights, blocks, BLOCK) + tl.arange(0, 4), inside)
    values = decode(words, tl.load(at, inside), out.dtype.element_ty)
    tl.store(out + blocks * BLOCK + tl.arange(0, BLOCK), values, inside)


def dequantize(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = packed.new_empty(*packed.shape[:-1], 2 * packed.shape[-1], dtype=dtype)
    count, blocks = out.numel() // MXFP4_BLOCK, 128
    _dequantize[(-(-count // blocks),)](
        packed, scales, out, count, out.shape[-1], blocks, **PDL_LAUNCH
    )
    return out
