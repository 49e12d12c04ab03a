"""Decodes MXFP4 weights, which `repack_mxfp4` has laid out as four int32 words for each block.

A nibble's three magnitude bits, placed at the bottom of a float's exponent and the top of its
mantissa, are its value times 2**-126, subnormals included. So decoding is bit moves and multiplies.
"""

import triton
import triton.language as tl

from ..layers.experts import MXFP4_BLOCK, MXFP4_SCALES_ALIGNMENT

CHUNK = tl.constexpr(128)  # weights whose scales fill an int32: Triton prefetches nothing narrower
_BLOCK = tl.constexpr(MXFP4_BLOCK)
_ALIGNMENT = tl.constexpr(MXFP4_SCALES_ALIGNMENT)
_HAS_BFLOAT16 = tl.constexpr(not triton.knobs.runtime.interpret)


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
def load_words(weights, lines, chunk, live, DEPTH: tl.constexpr):
    """[lines, CHUNK / 8]. `lines` is a column; `chunk` and `live` are columns or scalars."""
    inner = chunk * (CHUNK // 8) + tl.arange(0, CHUNK // 8)[None, :]
    words = weights.to(tl.pointer_type(tl.int32)) + lines * (DEPTH // 8) + inner
    return tl.load(words, live & (inner < DEPTH // 8), other=0)


@triton.jit
def load_scales(scales, lines, chunk, live, DEPTH: tl.constexpr):
    """[lines, CHUNK / 32], for the same arguments."""
    stride: tl.constexpr = (DEPTH // _BLOCK + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT // 4
    four = tl.load(scales.to(tl.pointer_type(tl.int32)) + lines * stride + chunk, live, other=0)
    return (_stack(four, four >> 8, four >> 16, four >> 24) & 255).reshape(lines.shape[0], 4)


@triton.jit
def decode(words, scales, dtype: tl.constexpr):
    """[lines, CHUNK]"""
    LINES: tl.constexpr = scales.shape[0]
    pairs = _stack(
        _tiny_pair(words, 0), _tiny_pair(words, 1), _tiny_pair(words, 2), _tiny_pair(words, 3)
    )
    pairs = pairs.reshape(LINES, 4, 4, 4).permute(0, 1, 3, 2)
    tiny = tl.join(pairs, pairs >> 16).reshape(LINES, 4, _BLOCK)
    scales = scales.reshape(LINES, 4, 1)
    if _HAS_BFLOAT16 and dtype == tl.bfloat16:
        scale = (scales.to(tl.int16) << 7).to(dtype, bitcast=True)
        values = tiny.to(tl.int16).to(dtype, bitcast=True) * tl.full((1,), 2.0**126, dtype) * scale
    else:
        scale = (scales << 23).to(tl.float32, bitcast=True)
        values = (tiny << 16).to(tl.float32, bitcast=True) * 2.0**126 * scale
    return values.reshape(LINES, CHUNK).to(dtype)
