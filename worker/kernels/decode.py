"""Split-KV decode attention. It reads lengths and pages on the device, so graphs can replay it.

A step's KV is cut into splits of equal length, about as many as keep the GPU busy. So one long row
among short ones is shared out, while the grid and the scratch memory have fixed bounds. Each
program attends over one split for one KV head, and the last to finish a row merges its splits.

For batch invariance, rows are not split, and the KV tiles are those of the prefill kernel.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from .online_softmax import (
    attend_over,
    dim_block,
    head_dims,
    init_softmax_state,
    kv_tile,
    layout_of,
)
from .pdl import HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait, pdl_wait_unless
from .shared_prefix import FIRST_SPLIT, SHARED_LENGTH, SPLIT_COUNT, SharedPrefixAttention

_FIELDS = tl.constexpr(8)  # int32s in a split's record
_SHORT_TILE = 32  # tokens of KV: one warp takes it, so that many programs share a multiprocessor
_AMPLE_SPLIT = tl.constexpr(256)  # tokens: shorter splits cost more to merge than they gain


@triton.jit(do_not_specialize=["row_count", "spare"])
def _plan_splits(
    rows,
    row_count,
    positions,
    decodes,
    shared,  # the plan of `SharedPrefixAttention`
    splits,
    spare,
    TOKENS: tl.constexpr,
    MIN_SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the records of BLOCK splits. At most `row_count + spare` of all are not empty."""
    index = tl.arange(0, ROWS)
    row = tl.load(rows + index, index < row_count, other=0)
    length = tl.load(positions + index, index < row_count, other=-1) + 1
    if decodes is not None:
        length *= tl.load(decodes + index, index < row_count, other=0)
    skipped = tl.zeros((ROWS,), tl.int32)  # tokens behind the window, or in a shared prefix
    if WINDOW:
        skipped = tl.maximum(length - WINDOW, 0)
    if shared is not None:
        skipped = tl.load(shared + SHARED_LENGTH * TOKENS + index, index < row_count, other=0)
    length -= skipped
    size = tl.max(length)
    if MIN_SPLITS:
        total = tl.sum(length)
        size = tl.maximum(
            tl.cdiv(total, spare), tl.minimum(tl.cdiv(total, MIN_SPLITS), _AMPLE_SPLIT)
        )
        size = tl.cdiv(size, TILE) * TILE
    size = tl.maximum(size, 1)
    count = tl.cdiv(length, size)
    first = tl.cumsum(count, 0) - count

    split = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    owns = (first[None, :] <= split[:, None]) & (split[:, None] < (first + count)[None, :])
    own_first = tl.sum(tl.where(owns, first[None, :], 0), 1)
    start = (split - own_first) * size
    record = splits + split * _FIELDS
    token = tl.sum(tl.where(owns, index[None, :], 0), 1)
    tl.store(record, token)
    tl.store(record + 1, tl.sum(tl.where(owns, row[None, :], 0), 1))
    end = tl.minimum(start + size, tl.sum(tl.where(owns, length[None, :], 0), 1))
    if WINDOW or shared is not None:
        own_skipped = tl.sum(tl.where(owns, skipped[None, :], 0), 1)
        start, end = start + own_skipped, end + own_skipped
    tl.store(record + 2, start)
    tl.store(record + 3, end)
    tl.store(record + 4, own_first)
    tl.store(record + 5, tl.sum(tl.where(owns, count[None, :], 0), 1))
    tl.store(record + 6, 0 if shared is None else tl.load(shared + FIRST_SPLIT * TOKENS + token))
    tl.store(record + 7, 0 if shared is None else tl.load(shared + SPLIT_COUNT * TOKENS + token))


@triton.jit
def _merge(partials, log_sums, own, shared, heads, is_head, layout, AT_ONCE: tl.constexpr):
    """Combine a row's splits by their log-sum-exp, always in the same order.

    `own` and `shared` are each a first split and a count.
    """
    count = own[1] + shared[1]
    HEADS: tl.constexpr = layout.KV_HEADS * layout.GROUP
    DIM: tl.constexpr = layout.DIM_BLOCK
    dims = tl.arange(0, DIM)
    m = tl.full(heads.shape, float("-inf"), tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    merged = tl.zeros((heads.shape[0], DIM), tl.float32)
    for done in range(0, count, AT_ONCE):
        split = done + tl.arange(0, AT_ONCE)
        place = split + tl.where(split < own[1], own[0], shared[0] - own[1])
        cell = place[:, None] * HEADS + heads[None, :]
        inside = (split < count)[:, None] & is_head[None, :]
        # .cg: other programs wrote these, so this multiprocessor's own cache may be stale.
        log_sum = tl.load(log_sums + cell, inside, other=-1e30, cache_modifier=".cg")
        partial = tl.load(
            partials + cell[:, :, None] * DIM + dims,
            inside[:, :, None],
            other=0.0,
            cache_modifier=".cg",
        )
        m_new = tl.maximum(m, tl.max(log_sum, 0))
        weight, decay = tl.exp2(log_sum - m_new[None, :]), tl.exp2(m - m_new)
        merged = merged * decay[:, None] + tl.sum(weight[:, :, None] * partial, 0)
        total = total * decay + tl.sum(weight, 0)
        m = m_new
    return merged / total[:, None]


@triton.jit(do_not_specialize=["overlaps", "follows_shared"])
def _decode_attention(
    queries,
    keys,
    values,
    kv_scales,
    sinks,
    out,
    pages,
    splits,
    partials,
    log_sums,
    arrivals,
    overlaps,  # with the kernel before it
    follows_shared,  # if that kernel is the shared prefixes', the merge must wait for it
    layout,
    SLOT_STRIDE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
):
    KV_HEADS: tl.constexpr = layout.KV_HEADS
    GROUP: tl.constexpr = layout.GROUP
    DIM: tl.constexpr = layout.DIM
    HEADS: tl.constexpr = KV_HEADS * GROUP
    DOT_ROWS: tl.constexpr = max(GROUP_BLOCK, 16)  # the least that a tensor core takes
    split, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    record = splits + split * _FIELDS
    token, row = tl.load(record), tl.load(record + 1)
    start, end = tl.load(record + 2), tl.load(record + 3)
    first, count = tl.load(record + 4), tl.load(record + 5)
    shared = tl.load(record + 6), tl.load(record + 7)
    cache = keys + kv_head * DIM, values + kv_head * DIM, pages + row * layout.MAX_PAGES
    pdl_wait_unless(overlaps)
    pdl_launch_dependents()
    if count == 0:
        return

    dims, in_head = head_dims(layout)
    heads, is_head = kv_head * GROUP + tl.arange(0, DOT_ROWS), tl.arange(0, DOT_ROWS) < GROUP
    cells = (token * HEADS + heads)[:, None] * DIM + dims
    query = tl.load(queries + cells, is_head[:, None] & in_head, other=0.0)
    # Only a row's first split has the sink, or the merge would count it once for each.
    state = init_softmax_state(sinks, heads, is_head & (split == first), layout.DIM_BLOCK, layout)
    ends = tl.full((DOT_ROWS,), end, tl.int32)
    m, l_sum, acc = attend_over(state, query, cache, start, end, ends, layout, SLOT_STRIDE)
    acc /= l_sum[:, None]
    if kv_scales is not None:
        acc *= tl.load(kv_scales + 1)

    if count + shared[1] == 1:
        tl.store(out + cells, acc, is_head[:, None] & in_head)
        return
    partial = partials + (split * HEADS + heads)[:, None] * layout.DIM_BLOCK + dims
    tl.store(partial, acc, is_head[:, None])
    tl.store(log_sums + split * HEADS + heads, m + tl.log2(l_sum), is_head)
    tl.debug_barrier()  # every thread's stores come before the one thread's atomic
    arrived = arrivals + token * KV_HEADS + kv_head
    if tl.atomic_add(arrived, 1, sem="acq_rel") == count - 1:
        if follows_shared:
            pdl_wait()
        tl.store(arrived, 0)
        group = kv_head * GROUP + tl.arange(0, GROUP_BLOCK)
        in_group = tl.arange(0, GROUP_BLOCK) < GROUP
        AT_ONCE: tl.constexpr = max(4096 // (GROUP_BLOCK * layout.DIM_BLOCK), 1)
        merged = _merge(
            partials, log_sums, (first, count), shared, group, in_group, layout, AT_ONCE
        )
        target = out + (token * HEADS + group)[:, None] * DIM + dims
        tl.store(target, merged, in_group[:, None] & in_head)


class DecodeAttention:
    # Programs that share the KV, beyond one for each row and KV head. Long rows get twice as many,
    # which fills the GPU, and many long rows up to 8 times, so that the last wave is short.
    PROGRAMS = 512
    WARPS = 1  # for a short tile of heads of 128
    STAGES = 3
    _PLAN_BLOCK = 8

    def __init__(self, tables: RowTables, spec: AttentionSpec, invariant: bool = False) -> None:
        heads, kv_heads, head_dim = spec.heads, spec.kv_heads, dim_block(spec)
        self._tables = tables
        self._kv_heads = kv_heads
        tile = kv_tile(spec) if invariant else _SHORT_TILE
        self._stages = 2 if invariant or head_dim > 128 else self.STAGES
        pairs = HOPPER and not invariant and spec.head_dim == head_dim >= 64
        self._fp8_stages = 5 if pairs and head_dim <= 128 else 2  # 5 holds two tiles
        self._layout = layout_of(tables, spec, invariant, tile, pairs)
        self._group_block = triton.next_power_of_2(heads // kv_heads)
        cells = max(tile, 2 * self._group_block) * head_dim  # what registers must hold
        self._warps = self.WARPS * max(cells // (_SHORT_TILE * 128), 1)
        programs = self.PROGRAMS * 128 // max(head_dim, 128)  # wide heads are slow to merge
        self._min_splits = 0 if invariant else max(programs // kv_heads, 1)
        most = self._max_splits(tables.logit_rows) + self._PLAN_BLOCK
        self._shared = None  # merging its splits would change a row's bits with the batch
        if not invariant and SharedPrefixAttention.supports(spec):
            self._shared = SharedPrefixAttention(tables, spec, tables.logit_rows, most)
            most += self._shared.max_splits
        self._planned_shared: SharedPrefixAttention | None = None
        device = tables.device
        self._scratch = (
            torch.zeros(most, _FIELDS.value, dtype=torch.int32, device=device),
            torch.empty(most, heads, head_dim, dtype=torch.float32, device=device),
            torch.empty(most, heads, dtype=torch.float32, device=device),
            torch.zeros(tables.logit_rows, kv_heads, dtype=torch.int32, device=device),
        )

    @property
    def can_share_prefixes(self) -> bool:
        return self._shared is not None

    def stage_shared_prefixes(self, rows: np.ndarray) -> int:
        return self._shared.stage(rows) if self._shared else 0

    def plan(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        decodes: torch.Tensor | None = None,
        shares_prefixes: bool = False,
    ) -> None:
        """Plan the splits, once a step for all layers. There is an entry for each token.

        So a row with drafts comes several times. Tokens for which `decodes` is 0 are left out.
        A kernel without PDL, such as torch's, must follow: `run` reads the plan before its wait.
        """
        shared = self._planned_shared = self._shared if shares_prefixes else None
        splits, tables = self._max_splits(len(rows)), self._tables
        usual = len(rows) <= tables.padding_row
        _plan_splits[(triton.cdiv(splits, self._PLAN_BLOCK),)](
            rows,
            len(rows),
            positions,
            decodes,
            shared.plan if shared else None,
            self._scratch[0],
            splits - len(rows),
            tables.logit_rows,
            self._min_splits,
            self._layout.TILE,
            self._layout.WINDOW,
            triton.next_power_of_2(tables.padding_row + 1 if usual else tables.logit_rows),
            self._PLAN_BLOCK,
            num_warps=4 if usual else 8,
        )

    def run(
        self,
        row_count: int,
        queries: torch.Tensor,
        cache: LayerCache,
        sinks: torch.Tensor | None,
        out: torch.Tensor,
        prefill: Callable[[], None] | None = None,
    ) -> None:
        """The planned rows are the first `row_count` of `queries` and `out`.

        `prefill` launches the chunks' attention. Its few long programs start first, so that
        decoding reads its KV while they compute.
        """
        if shared := self._planned_shared:
            shared.run(queries, cache, *self._scratch[1:3])
        if prefill:
            prefill()
        kv = cache.tensor
        _decode_attention[(self._max_splits(row_count) * self._kv_heads,)](
            queries,
            kv[0],
            kv[1],
            cache.scales,
            sinks,
            out,
            self._tables.pages[cache.page_table],
            *self._scratch,
            int(bool(shared or prefill)),
            int(bool(shared and not prefill)),
            self._layout,
            kv.stride(1),
            self._group_block,
            num_warps=self._warps,
            num_stages=self._stages if cache.scales is None else self._fp8_stages,
            **PDL_LAUNCH,
        )

    def _max_splits(self, row_count: int) -> int:
        return row_count + self._min_splits * min(max(-(-row_count // 8), 1 + (row_count > 1)), 8)
