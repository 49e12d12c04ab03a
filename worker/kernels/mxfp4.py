"""Decodes MXFP4 weights, which `repack_mxfp4` has laid out as four int32 words for each block.

A nibble's three magnitude bits, placed at the bottom of a float's exponent and the top of its
mantissa, are its value times 2**-126, subnormals included. So decoding is bit moves and multiplies.
"""

import torch
import triton
import triton.language as tl

from ..layers.experts import MXFP4_BLOCK, MXFP4_SCALES_ALIGNMENT
from .pdl import CAPABILITY, PDL_LAUNCH, pdl_launch_dependents, pdl_wait

CHUNK = tl.constexpr(128)  # weights whose scales fill an int32: Triton prefetches nothing narrower
_BLOCK = tl.constexpr(MXFP4_BLOCK)
_ALIGNMENT = tl.constexpr(MXFP4_SCALES_ALIGNMENT)
_HAS_BFLOAT16 = tl.constexpr(not triton.knobs.runtime.interpret)
_HAS_WGMMA = tl.constexpr(CAPABILITY[0] == 9)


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
def _first_scale(lines, DEPTH: tl.constexpr):
    return lines * ((DEPTH // _BLOCK + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)


@triton.jit
def load_words(weights, lines, chunk, live, DEPTH: tl.constexpr):
    """[lines, CHUNK / 8]. `lines` is a column; `chunk` and `live` are columns or scalars."""
    inner = chunk * (CHUNK // 8) + tl.arange(0, CHUNK // 8)[None, :]
    words = weights.to(tl.pointer_type(tl.int32)) + lines * (DEPTH // 8) + inner
    return tl.load(words, live & (inner < DEPTH // 8), other=0)


@triton.jit
def load_scales(scales, lines, chunk, live, DEPTH: tl.constexpr):
    """[lines, CHUNK / 32], for the same arguments."""
    row = (scales + _first_scale(lines, DEPTH)).to(tl.pointer_type(tl.int32))
    four = tl.load(row + chunk, live, other=0)
    return (_stack(four, four >> 8, four >> 16, four >> 24) & 255).reshape(lines.shape[0], 4)


@triton.jit
def decode(words, scales, dtype: tl.constexpr):
    """From words [lines, depth / 8] and their scales [lines, depth / 32] to [lines, depth]."""
    LINES: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    pairs = _stack(
        _tiny_pair(words, 0), _tiny_pair(words, 1), _tiny_pair(words, 2), _tiny_pair(words, 3)
    )
    pairs = pairs.reshape(LINES, BLOCKS, 4, 4).permute(0, 1, 3, 2)
    tiny = tl.join(pairs, pairs >> 16).reshape(LINES, BLOCKS, _BLOCK)
    scales = scales.reshape(LINES, BLOCKS, 1)
    if _HAS_BFLOAT16 and dtype == tl.bfloat16:
        scale = (scales.to(tl.int16) << 7).to(dtype, bitcast=True)
        values = tiny.to(tl.int16).to(dtype, bitcast=True) * tl.full((1,), 2.0**126, dtype) * scale
    else:
        scale = (scales << 23).to(tl.float32, bitcast=True)
        values = (tiny << 16).to(tl.float32, bitcast=True) * 2.0**126 * scale
    return values.reshape(LINES, BLOCKS * _BLOCK).to(dtype)


@triton.jit
def completed(total):
    """Waits for the dot that gave `total`, whose left operand was decoded into registers.

    Otherwise the next iteration may decode into registers that the dot has yet to read, and now and
    then give wrong sums: https://github.com/triton-lang/triton/issues/9433.
    """
    if _HAS_WGMMA:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)
    return total


@triton.jit(do_not_specialize=["count"])
def _dequantize(weights, scales, out, count, DEPTH: tl.constexpr, BLOCKS: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    inside = blocks < count
    scales += _first_scale(blocks // (DEPTH // _BLOCK), DEPTH) + blocks % (DEPTH // _BLOCK)
    blocks = blocks.to(tl.int64)
    words = tl.load(weights.to(tl.pointer_type(tl.int32)) + blocks * 4 + tl.arange(0, 4), inside)
    values = decode(words, tl.load(scales, inside).to(tl.int32), out.dtype.element_ty)
    tl.store(out + blocks * _BLOCK + tl.arange(0, _BLOCK), values, inside)


def dequantize(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = packed.new_empty(*packed.shape[:-1], 2 * packed.shape[-1], dtype=dtype)
    count, blocks = out.numel() // MXFP4_BLOCK, 128
    _dequantize[(-(-count // blocks),)](
        packed, scales, out, count, out.shape[-1], blocks, **PDL_LAUNCH
    )
    return out
