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


@triton.jit(do_not_specialize_on_alignment=["gates"])
def _add_gated(out, update, gates, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    pdl_launch_dependents()
    pdl_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, token * WIDTH + columns
    added = tl.sigmoid(tl.load(gates + token * STRIDE)) * tl.load(update + cells, inside)
    tl.store(out + cells, tl.load(out + cells, inside) + added, inside)


def add_gated(out: torch.Tensor, update: torch.Tensor, gates: torch.Tensor) -> None:
    (tokens, width), block = out.shape, triton.next_power_of_2(out.shape[1])
    _add_gated[(tokens,)](out, update, gates, gates.stride(0), width, block, **PDL_LAUNCH)
