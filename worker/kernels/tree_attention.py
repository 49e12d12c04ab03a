"""Attention under a tree mask. `attention.tree.TreeMask` says which keys a token sees.

A program takes several of a row's tokens, with all heads of one KV head, so they read the row's KV
once. Long rows are split, as in decoding, and the last split to finish merges them.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from .activation import tanh
from .online_softmax import dim_block, head_dims, init_softmax_state, layout_of
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

if TYPE_CHECKING:
    from ..attention.tree import TreeMask

_PROGRAMS = 264  # that keep a GPU busy
_MAX_MERGED_ROWS = 512  # splits times queries, since one program merges them
_MIN_SPLIT = tl.constexpr(256)  # tokens


@triton.jit
def _attend(
    state, query, cache, slots, inside, visible, layout, STRIDE: tl.constexpr, DRAFTS: tl.constexpr
):
    """One step of the online softmax."""
    m, l_sum, acc = state
    keys, values = cache
    dims, in_head = head_dims(layout)
    stored = (slots.to(tl.int64) * STRIDE)[:, None] + dims
    key = tl.load(keys + stored, inside[:, None] & in_head, other=0.0).to(query.dtype)
    value = tl.load(values + stored, inside[:, None] & in_head, other=0.0).to(query.dtype)
    if DRAFTS:  # another branch's values get no weight, but zero times NaN is NaN
        value = tl.where(value - value == 0, value, 0.0)
    scores = tl.dot(query, tl.trans(key))
    if layout.SCALE_BEFORE_CAP != 0:
        scores = tanh(scores * layout.SCALE_BEFORE_CAP)
    scores = tl.where(visible, scores * layout.SCALE, float("-inf"))
    m_new = tl.maximum(m, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - m_new[:, None]), tl.exp2(m - m_new)
    acc = tl.dot(weights.to(value.dtype), value, acc * decay[:, None])
    return m_new, l_sum * decay + tl.sum(weights, 1), acc


@triton.jit(do_not_specialize=["width", "tail_length", "tail_stride"])
def _tree_attention(
    queries,
    keys,
    values,
    kv_scales,
    sinks,
    out,
    pages,
    lengths,
    rows,
    positions,
    ancestors,
    tail_slots,
    partials,
    log_sums,
    arrivals,
    width,
    tail_length,
    tail_stride,
    layout,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The grid is (trees times KV heads, query tiles, splits)."""
    TILE: tl.constexpr = layout.TILE
    TOKENS: tl.constexpr = ROWS // layout.GROUP
    pdl_wait()
    pdl_launch_dependents()
    tree, kv_head = tl.program_id(0) // layout.KV_HEADS, tl.program_id(0) % layout.KV_HEADS
    split, splits = tl.program_id(2), tl.num_programs(2)
    row = tl.load(rows + tree).to(tl.int64)
    root = tl.load(lengths + row) - 1
    first = tl.maximum(root + 1 - layout.WINDOW if layout.WINDOW else root * 0, FIRST)
    size = tl.maximum(tl.cdiv(tl.cdiv(root - first, splits), TILE) * TILE, _MIN_SPLIT)
    count = tl.maximum(tl.cdiv(root - first, size), 1)
    if split >= count:
        return

    lanes = tl.arange(0, ROWS)
    node = tl.program_id(1) * TOKENS + lanes // layout.GROUP
    used = (lanes < TOKENS * layout.GROUP) & (node < width)
    token, heads = tree * width + node, kv_head * layout.GROUP + lanes % layout.GROUP
    dims, in_head = head_dims(layout)
    cells = (token * layout.KV_HEADS * layout.GROUP + heads)[:, None] * layout.DIM + dims
    query = tl.load(queries + cells, used[:, None] & in_head, other=0.0)
    if keys.dtype.element_ty.is_fp8():
        query = query.to(tl.float16)
    cache = keys + kv_head * layout.DIM, values + kv_head * layout.DIM
    m, l_sum, acc = init_softmax_state(sinks, heads, used & (split == 0), layout.DIM_BLOCK, layout)
    state = tl.maximum(m, -1e30), l_sum, acc  # a query may see nothing of a tile

    end = tl.minimum(first + (split + 1) * size, root)
    if layout.WINDOW:
        hidden = tl.load(positions + token, used, other=0) - layout.WINDOW
    for tile in range(first + split * size, end, TILE):
        position = tile + tl.arange(0, TILE)
        inside = position < end
        page = tl.load(pages + row * layout.MAX_PAGES + position // layout.PAGE, inside, other=0)
        visible = inside[None, :]
        if layout.WINDOW:
            visible = visible & (position[None, :] > hidden[:, None])
        slots = page * layout.PAGE + position % layout.PAGE
        state = _attend(state, query, cache, slots, inside, visible, layout, STRIDE, False)
    if split == count - 1:
        seen = tl.load(ancestors + token, used, other=1)
        for tile in tl.range(0, tail_length, TILE, num_stages=1):
            index = tile + tl.arange(0, TILE)
            in_tail = index < tail_length
            tail = tl.load(tail_slots + tree * tail_stride + index, in_tail, other=0)
            sees = (seen[:, None] >> index[None, :].to(tl.int64)) & 1 != 0
            state = _attend(state, query, cache, tail, in_tail, sees, layout, STRIDE, True)

    m, l_sum, acc = state
    if count > 1:
        group = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        lines = group * splits * ROWS + lanes
        parts = partials + lines[:, None] * layout.DIM_BLOCK + dims
        l_sum = tl.maximum(l_sum, 1e-30)
        tl.store(parts + split * ROWS * layout.DIM_BLOCK, acc / l_sum[:, None])
        tl.store(log_sums + lines + split * ROWS, m + tl.log2(l_sum))
        tl.debug_barrier()  # every thread's stores come before the one thread's atomic
        if tl.atomic_add(arrivals + group, 1, sem="acq_rel") != count - 1:
            return
        tl.store(arrivals + group, 0)
        m, l_sum, acc = tl.full(m.shape, -1e30, tl.float32), tl.zeros_like(m), tl.zeros_like(acc)
        for other in range(count):  # .cg, since this multiprocessor's own cache may be stale
            log_sum = tl.load(log_sums + lines + other * ROWS, cache_modifier=".cg")
            part = tl.load(parts + other * ROWS * layout.DIM_BLOCK, cache_modifier=".cg")
            m_new = tl.maximum(m, log_sum)
            weight, decay = tl.exp2(log_sum - m_new), tl.exp2(m - m_new)
            acc = acc * decay[:, None] + part * weight[:, None]
            m, l_sum = m_new, l_sum * decay + weight
    acc /= l_sum[:, None]
    if kv_scales is not None:
        acc *= tl.load(kv_scales + 1)
    tl.store(out + cells, acc, used[:, None] & in_head)


class TreeKernel:
    def __init__(self, tables: RowTables, spec: AttentionSpec) -> None:
        self._tables, self._spec = tables, spec
        self._layout = layout_of(tables, spec, False, 64 if spec.head_dim <= 128 else 32)
        self._arrivals = tables.lengths.new_zeros(_PROGRAMS)

    def run(
        self, mask: "TreeMask", queries: torch.Tensor, cache: LayerCache, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        spec, tables, kv, out = self._spec, self._tables, cache.tensor, torch.empty_like(queries)
        trees, width = mask.ancestors.shape
        group, dim = spec.heads // spec.kv_heads, dim_block(spec)
        wanted = min(width * group, 32 if dim <= 256 else 16)
        rows = triton.next_power_of_2(max(wanted, group, 16))
        grid = trees * spec.kv_heads, triton.cdiv(width, rows // group)
        splits = max(min(_PROGRAMS // (grid[0] * grid[1]), _MAX_MERGED_ROWS // rows), 1)
        lines = grid[0] * grid[1] * splits * rows if splits > 1 else 1
        tail = mask.tail_slots[cache.page_table]
        _tree_attention[(*grid, splits)](
            queries,
            kv[0],
            kv[1],
            cache.scales,
            sinks,
            out,
            tables.pages[cache.page_table],
            tables.lengths,
            mask.rows,
            mask.positions,
            mask.ancestors,
            tail,
            queries.new_empty(lines, dim, dtype=torch.float32),
            queries.new_empty(lines, dtype=torch.float32),
            self._arrivals,
            width,
            tail.shape[1],
            tail.stride(0),
            self._layout,
            kv.stride(1),
            mask.first,
            rows,
            num_stages=3 if dim <= 128 and cache.scales is None else 2,
            **PDL_LAUNCH,
        )
        return out
