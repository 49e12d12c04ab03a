"""The online-softmax loop over a row's paged KV, which the decode and prefill kernels share.

With INVARIANT, a query's result has the same bits in both kernels, whichever queries share its
program: the KV tiles are the same, tensor cores sum in one order, and no other sum has an order.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..kv_cache import AttentionSpec
from ..rows import RowTables

KV_TILE = 64  # tokens, unless a kernel asks for fewer


class AttentionLayout(NamedTuple):
    """The constants of an attention kernel."""

    SCALE: tl.constexpr  # of the scores, times log2(e), since the softmax uses exp2
    MAX_PAGES: tl.constexpr
    PAGE: tl.constexpr
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    DIM: tl.constexpr
    DIM_BLOCK: tl.constexpr  # DIM, rounded up to a power of two
    INVARIANT: tl.constexpr
    TILE: tl.constexpr


def layout_of(
    tables: RowTables, spec: AttentionSpec, invariant: bool, tile: int = KV_TILE
) -> AttentionLayout:
    scale, paging = math.log2(math.e) * spec.scale, (tables.pages.shape[1], tables.page_size)
    heads = spec.kv_heads, spec.heads // spec.kv_heads
    dims = spec.head_dim, dim_block(spec)
    return AttentionLayout(*map(tl.constexpr, (scale, *paging, *heads, *dims, invariant, tile)))


def dim_block(spec: AttentionSpec) -> int:
    return max(1 << (spec.head_dim - 1).bit_length(), 16)  # a tensor core takes no fewer


@triton.jit
def head_dims(layout):
    """The offsets within a head, and which of them exist."""
    dims = tl.arange(0, layout.DIM_BLOCK)
    return dims, (dims < layout.DIM) | (layout.DIM == layout.DIM_BLOCK)


@triton.jit
def _sum_in_any_order(weights):
    """From 1 to 2, floats are evenly spaced, so their bits add up exactly as integers."""
    fractions = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(fractions, 1).to(tl.float32) * 2.0**-23


@triton.jit
def init_softmax_state(ROWS: tl.constexpr, layout):
    """For each query: its highest score m, the sum l of its weights, and its weighted values."""
    m = tl.full((ROWS,), float("-inf"), tl.float32)
    return m, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, layout.DIM_BLOCK), tl.float32)


@triton.jit
def attend_over(state, query, keys, values, pages, start, end, ends, layout):
    """Add the tokens from `start` to `end`. Each query sees those before its entry of `ends`.

    Without `ends`, the range is whole tiles, and every query sees all of it.
    `keys` and `values` point at one KV head, and `pages` at one row's page table.
    """
    m, l_sum, acc = state
    dims, in_head = head_dims(layout)
    for tile in range(start, end, layout.TILE):
        position = tile + tl.arange(0, layout.TILE)
        inside = (position < end) | (ends is None)
        page = tl.load(pages + position // layout.PAGE, inside, other=0)
        slot = (page * layout.PAGE + position % layout.PAGE).to(tl.int64)
        stored = (slot * (layout.KV_HEADS * layout.DIM))[:, None] + dims
        key = tl.load(keys + stored, inside[:, None] & in_head, other=0.0)
        value = tl.load(values + stored, inside[:, None] & in_head, other=0.0)
        scores = tl.dot(query, tl.trans(key))
        if ends is not None:
            scores = tl.where(position[None, :] < ends[:, None], scores, float("-inf"))
        m_new = tl.maximum(m, tl.max(scores, 1) * layout.SCALE)
        weights = tl.exp2(tl.fma(scores, layout.SCALE, -m_new[:, None]))
        decay = tl.exp2(m - m_new)
        acc = tl.dot(weights.to(value.dtype), value, acc * decay[:, None])
        gained = _sum_in_any_order(weights) if layout.INVARIANT else tl.sum(weights, 1)
        m, l_sum = m_new, tl.fma(l_sum, decay, gained)
    return m, l_sum, acc
