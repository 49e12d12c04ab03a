"""The inner loop that decode attention and chunk attention share.

With INVARIANT, a query's result has the same bits in both, however many share its program: the
tiles are the same, tensor cores sum in one order, and every other operation is spelled out.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..rows import RowTables

TILE = 64  # tokens of KV, unless a kernel asks for fewer


class AttentionLayout(NamedTuple):
    """The constants of a kernel."""

    SCALE: tl.constexpr
    MAX_PAGES: tl.constexpr
    PAGE: tl.constexpr
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    DIM: tl.constexpr
    INVARIANT: tl.constexpr
    TILE: tl.constexpr


def layout_of(
    tables: RowTables, heads: int, kv_heads: int, dim: int, invariant: bool, tile: int = TILE
) -> AttentionLayout:
    scale, paging = math.log2(math.e) / math.sqrt(dim), (tables.pages.shape[1], tables.page_size)
    shape = kv_heads, heads // kv_heads, dim
    return AttentionLayout(*map(tl.constexpr, (scale, *paging, *shape, invariant, tile)))


@triton.jit
def _sum_in_any_order(weights):
    """From 1 to 2, floats are evenly spaced, so their bits add up exactly as integers."""
    fractions = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(fractions, 1).to(tl.float32) * 2.0**-23


@triton.jit
def init_softmax_state(ROWS: tl.constexpr, DIM: tl.constexpr):
    """For each query: its highest score, the sum of its weights, and its weighted values."""
    m = tl.full((ROWS,), float("-inf"), tl.float32)
    return m, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM), tl.float32)


@triton.jit
def attend_over(state, query, keys, values, pages, start, end, ends, layout):
    """Add the tokens from `start` to `end`, of which each query sees those before its `ends`.

    Without `ends`, they are whole tiles, and all see all. The pointers are at one row and head.
    """
    m, l_sum, acc = state
    for tile in range(start, end, layout.TILE):
        position = tile + tl.arange(0, layout.TILE)
        inside = (position < end) | (ends is None)
        page = tl.load(pages + position // layout.PAGE, inside, other=0)
        slot = (page * layout.PAGE + position % layout.PAGE).to(tl.int64)
        stored = (slot * (layout.KV_HEADS * layout.DIM))[:, None] + tl.arange(0, layout.DIM)
        key = tl.load(keys + stored, inside[:, None], other=0.0)
        value = tl.load(values + stored, inside[:, None], other=0.0)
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
