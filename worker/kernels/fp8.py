"""FP8 in blocks: 128 x 128 weights share a scale, and so do 128 adjacent inputs of a token.

Weights' scales are float32 [outputs / 128, inputs / 128], with rows padded to fours as cuBLAS asks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..quantization.matrix import FP8, FP8_BLOCK, FP8_MAX

GROUP = tl.constexpr(FP8_BLOCK)
_FP8_MAX = tl.constexpr(FP8_MAX)


class Fp8Inputs(NamedTuple):
    """A GEMM's inputs. For cuBLAS, the tokens are padded to fours, with any values."""

    codes: torch.Tensor  # [tokens, inputs]
    scales: torch.Tensor  # float32 [inputs / 128, tokens]
    tokens: int
    dtype: torch.dtype  # that they had, and that the outputs get

    @classmethod
    def empty(cls, x: torch.Tensor, width: int) -> "Fp8Inputs":
        padded = -(-len(x) // 4) * 4
        scales = x.new_empty(width // FP8_BLOCK, padded, dtype=torch.float32)
        return cls(x.new_empty(padded, width, dtype=FP8), scales, len(x), x.dtype)


@triton.jit
def store_quantized(values, codes, scales, padded_tokens, token, start, WIDTH: tl.constexpr):
    """Write a token's float32 `values` to `Fp8Inputs`, from the column `start` on."""
    BLOCK: tl.constexpr = values.shape[0]
    groups = values.reshape(BLOCK // GROUP, GROUP)
    scale = tl.maximum(tl.max(tl.abs(groups), 1), 1e-20) / _FP8_MAX
    quantized = (groups * (1 / scale)[:, None]).reshape(BLOCK)
    columns = start + tl.arange(0, BLOCK)
    tl.store(codes + token * WIDTH + columns, quantized, columns < WIDTH)
    group = start // GROUP + tl.arange(0, BLOCK // GROUP)
    tl.store(scales + group * padded_tokens + token, scale, group < WIDTH // GROUP)


@triton.jit
def scales_of_lines(scales, lines, DEPTH: tl.constexpr):
    """Where the scales of these lines of the weights start."""
    return scales + lines // GROUP * ((DEPTH // GROUP + 3) // 4 * 4)


@triton.jit
def scale_of_each_weight(scales, lines, live, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """[lines, BLOCK], where BLOCK covers DEPTH."""
    group = tl.arange(0, BLOCK // GROUP)[None, :]
    cells = scales_of_lines(scales, lines, DEPTH)[:, None] + group
    each = tl.load(cells, live & (group < DEPTH // GROUP), other=0.0)[:, :, None]
    each = tl.broadcast_to(each, (lines.shape[0], BLOCK // GROUP, GROUP))
    return each.reshape(lines.shape[0], BLOCK)


@triton.jit
def in_eights(BLOCK: tl.constexpr):
    """A row of offsets, of which a thread loads eight at once, be they of 8 or 16 bits.

    Otherwise FP8 weights would go through shared memory, to reach the threads of their inputs.
    """
    return tl.max_contiguous(tl.arange(0, BLOCK), min(BLOCK, 8))[None, :]
