"""Sigmoid gates: on attention's output, and on a shared expert's."""

import torch
import triton
import triton.language as tl

from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait


@triton.jit
def _gate_heads(
    x,
    gates,
    out,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pdl_launch_dependents()
    pdl_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, token * WIDTH + columns
    gate = tl.load(
        gates + token * TOKEN_STRIDE + columns // DIM * HEAD_STRIDE + columns % DIM, inside
    )
    gated = tl.load(x + cells, inside).to(tl.float32) * tl.sigmoid(gate.to(tl.float32))
    tl.store(out + cells, gated, inside)


def gate_heads(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    (tokens, heads, dim), out, block = x.shape, torch.empty_like(x), 1024
    _gate_heads[(tokens, -(-heads * dim // block))](
        x, gates, out, heads * dim, dim, *gates.stride()[:2], block, **PDL_LAUNCH
    )
    return out


@triton.jit
def _add_gated(out, update, x, weight, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    pdl_launch_dependents()
    pdl_wait()
    total, added = tl.load(out + cells, inside), tl.load(update + cells, inside)
    gate = tl.sigmoid(tl.sum(tl.load(x + cells, inside, 0.0).to(tl.float32) * weights))
    tl.store(out + cells, total.to(tl.float32) + gate * added.to(tl.float32), inside)


def add_gated(
    out: torch.Tensor, update: torch.Tensor, x: torch.Tensor, weight: torch.Tensor
) -> None:
    tokens, width = out.shape
    _add_gated[(tokens,)](
        out, update, x, weight, width, triton.next_power_of_2(width), **PDL_LAUNCH
    )
