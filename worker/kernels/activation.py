"""Gated activations. Our GEMMs and GEMVs fuse them; after cuBLAS they are a kernel of their own."""

import torch
import triton
import triton.language as tl

from ..layers.ops import Activation
from .fp8 import Fp8Inputs, store_quantized
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activate(gate, up, KIND: tl.constexpr, LIMIT: tl.constexpr):
    """The kernel form of `Activation.__call__`."""
    if KIND == "silu":
        out = gate * tl.sigmoid(gate) * up
    elif KIND == "gelu_tanh":
        out = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike tl.minimum, this keeps a NaN
        out = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    return out


def constants(activation: Activation | None) -> tuple[str | None, float]:
    """KIND and LIMIT, for a kernel whose activation is optional."""
    return activation or (None, 0.0)


@triton.jit
def _gated_activation(
    gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, LIMIT: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activate(gate, up, KIND, LIMIT), inside)


def gated_activation(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _gated_activation[(tokens, -(-width // block))](gate_up, out, width, block, *activation)
    return out


@triton.jit(do_not_specialize=["padded_tokens"])
def _quantize(
    x,
    codes,
    scales,
    padded_tokens,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
):
    pdl_launch_dependents()
    pdl_wait()
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, start = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK
    columns = start + tl.arange(0, BLOCK)
    cells = x + token * (WIDTH if KIND is None else 2 * WIDTH) + columns
    values = tl.load(cells, columns < WIDTH, other=0.0).to(tl.float32)
    if KIND is not None:
        up = tl.load(cells + WIDTH, columns < WIDTH, other=0.0).to(tl.float32)
        values = activate(values, up, KIND, LIMIT)
    store_quantized(values, codes, scales, padded_tokens, token, start, WIDTH)


def quantize(x: torch.Tensor, activation: Activation | None = None) -> Fp8Inputs:
    """With an activation, `x` is a gate's outputs and then an up projection's."""
    width = x.shape[1] // (2 if activation else 1)
    out, block = Fp8Inputs.empty(x, width), min(1 << (width - 1).bit_length(), 2048)
    _quantize[(len(x) * -(-width // block),)](
        x,
        out.codes,
        out.scales,
        len(out.codes),
        width,
        block,
        *constants(activation),
        num_warps=max(block // 512, 1),
        **PDL_LAUNCH,
    )
    return out


@triton.jit
def _soft_cap(logits, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, cap):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + tl.program_id(0).to(tl.int64) * STRIDE + columns
    tl.store(
        cells, cap * tanh(tl.load(cells, columns < WIDTH).to(tl.float32) / cap), columns < WIDTH
    )


def soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    (rows, width), block = logits.shape, 2048
    _soft_cap[(rows, -(-width // block))](logits, logits.stride(0), width, block, cap)
    return logits
