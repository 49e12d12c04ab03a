"""SwiGLU as a kernel of its own, for GEMMs that cuBLAS does. Our own GEMM and GEMV fuse it."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gated_activation(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def gated_activation(gate_up: torch.Tensor) -> torch.Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _gated_activation[(tokens, -(-width // block))](gate_up, out, width, block)
    return out
