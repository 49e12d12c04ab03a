"""Cascade attention: decoding tokens that share a prefix read it once, as one tile of queries.

The results are further splits of those tokens, which the decode kernel merges with their own.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from ..attention.shared_prefixes import MAX_NESTING, SharedRange, find_shared_ranges
from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from ..transfer import upload
from .online_softmax import attend_over, head_dims, init_softmax_state, kv_tile, layout_of
from .pdl import AMPLE_SHARED_MEMORY, PDL_LAUNCH, pdl_launch_dependents, pdl_wait
from .prefill import choose_prefill_tiles

# The plan is int32. It has these lines, with an entry for each token, and then the work items.
SHARED_LENGTH, FIRST_SPLIT, SPLIT_COUNT, _ORDER, _LINES = map(tl.constexpr, range(5))
# Of an item: where in the order its tokens start; how many; a row of theirs; the KV's start and
# end; and which of its tokens' splits it is. The first record holds only the number of items.
_FIELDS = tl.constexpr(6)


@triton.jit
def _shared_attention(
    queries,
    keys,
    values,
    kv_scales,
    pages,
    plan,
    partials,
    log_sums,
    layout,
    SLOT_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
):
    HEADS: tl.constexpr = layout.KV_HEADS * layout.GROUP
    items, member = plan + _LINES * TOKENS, tl.arange(0, ROWS) // layout.GROUP
    pdl_wait()
    pdl_launch_dependents()
    dims, in_head = head_dims(layout)
    for work in range(tl.program_id(0), tl.load(items) * layout.KV_HEADS, tl.num_programs(0)):
        item = work // layout.KV_HEADS
        record, kv_head = items + (1 + item) * _FIELDS, work - item * layout.KV_HEADS
        row_pages = pages + tl.load(record + 2) * layout.MAX_PAGES
        cache = keys + kv_head * layout.DIM, values + kv_head * layout.DIM, row_pages
        start, end = tl.load(record + 3), tl.load(record + 4)
        used = member < tl.load(record + 1)
        token = tl.load(plan + _ORDER * TOKENS + tl.load(record) + member, used, other=0)
        heads = kv_head * layout.GROUP + tl.arange(0, ROWS) % layout.GROUP
        cells = (token * HEADS + heads)[:, None] * layout.DIM + dims
        query = tl.load(queries + cells, used[:, None] & in_head, other=0.0)
        state = init_softmax_state(None, heads, used, layout.DIM_BLOCK, layout)
        m, l_sum, acc = attend_over(state, query, cache, start, end, None, layout, SLOT_STRIDE)
        acc /= l_sum[:, None]
        if kv_scales is not None:
            acc *= tl.load(kv_scales + 1)
        split = tl.load(plan + FIRST_SPLIT * TOKENS + token) + tl.load(record + 5)
        cell = split * HEADS + heads
        tl.store(partials + cell[:, None] * layout.DIM_BLOCK + dims, acc, used[:, None])
        tl.store(log_sums + cell, m + tl.log2(l_sum), used)


class SharedPrefixAttention:
    PROGRAMS = 128  # about one for each multiprocessor: more splits cost more to merge
    MIN_SAVING = 1 << 24  # elements of a layer's KV: reading fewer costs less than another kernel

    def __init__(
        self, tables: RowTables, spec: AttentionSpec, max_tokens: int, first_split: int
    ) -> None:
        """Its splits are numbered from `first_split` on."""
        self._tables, self._spec, self._first_split = tables, spec, first_split
        self._layout = layout_of(tables, spec, False, kv_tile(spec))
        self._tiles = choose_prefill_tiles(spec)
        if AMPLE_SHARED_MEMORY and spec.head_dim <= 128:  # it always runs beside decoding
            self._tiles = self._tiles._replace(stages=5)
        self._tokens_per_item = self._tiles.rows // (spec.heads // spec.kv_heads)
        self._tile = math.lcm(kv_tile(spec), tables.page_size)  # tokens are shared in these units
        self._items_wanted = max(self.PROGRAMS // spec.kv_heads, 1)
        self.max_splits = MAX_NESTING * max_tokens + self._tokens_per_item * self._items_wanted
        self._max_tokens = max_tokens
        size = _LINES.value * max_tokens + (1 + self.max_splits) * _FIELDS.value
        self.plan = tables.lengths.new_zeros(size)
        self._staged_for: tuple[bytes, int] | None = None
        self._saved_tokens = 0

    @staticmethod
    def supports(spec: AttentionSpec) -> bool:
        tiles = choose_prefill_tiles(spec)
        return not spec.window and tiles.parts == 1 and 2 * spec.heads <= tiles.rows * spec.kv_heads

    def stage(self, rows: np.ndarray) -> int:
        """On the host, for the rows of the decoding tokens. Returns the tokens that go unread.

        Only what a row had when it was added can be shared, so the plan holds while the rows do.
        """
        tables, spec = self._tables, self._spec
        if (key := (rows.tobytes(), tables.additions)) == self._staged_for:
            return self._saved_tokens
        self._staged_for, was_used, self._saved_tokens = key, self._saved_tokens, 0
        tiles, step = (tables.added_lengths[rows] - 1) // self._tile, self._tile // tables.page_size
        least = self.MIN_SAVING / (2 * spec.kv_heads * spec.head_dim * self._tile)
        if tiles.sum() > least:
            order, ranges = find_shared_ranges(tables.host_pages[:, step - 1 :: step], rows, tiles)
            if (saving := sum(each.saving for each in ranges)) > least:
                packed = self._pack(rows, order, ranges)
                upload(self.plan[: len(packed)], packed)
                self._saved_tokens = saving * self._tile
        if was_used and not self._saved_tokens:  # other layers' plans may still have it run
            self.plan.zero_()
        return self._saved_tokens

    def run(
        self,
        queries: torch.Tensor,
        cache: LayerCache,
        partials: torch.Tensor,
        log_sums: torch.Tensor,
    ) -> None:
        kv = cache.tensor
        _shared_attention[(self.PROGRAMS,)](
            queries,
            kv[0],
            kv[1],
            cache.scales,
            self._tables.pages[cache.page_table],
            self.plan,
            partials,
            log_sums,
            self._layout,
            kv.stride(1),
            self._max_tokens,
            self._tiles.rows,
            num_warps=self._tiles.warps,
            num_stages=self._tiles.stages,
            **PDL_LAUNCH,
        )

    def _pack(self, rows: np.ndarray, order: np.ndarray, ranges: list[SharedRange]) -> np.ndarray:
        """Ranges are cut into splits of about equal length, as many as keep the GPU busy."""
        height, tile, ordered_rows = self._tokens_per_item, self._tile, rows[order].tolist()
        work = sum(-(-(r.stop - r.first) // height) * (r.end - r.start) for r in ranges)
        longest = max(-(-work // self._items_wanted), 2)
        lengths, counts = np.zeros((2, len(order)), np.int32)
        items = []
        for first, stop, start, end in ranges:
            splits, before = -(-(end - start) // longest), int(counts[first])
            bounds = [(start + (end - start) * i // splits) * tile for i in range(splits + 1)]
            items += [
                (at, min(stop - at, height), ordered_rows[at], *bounds[i : i + 2], before + i)
                for i in range(splits)
                for at in range(first, stop, height)
            ]
            lengths[first:stop], counts[first:stop] = end * tile, before + splits
        items.sort(key=lambda item: item[3] - item[4])  # the longest first
        lines = np.zeros((_LINES.value, self._max_tokens), np.int32)
        lines[SHARED_LENGTH.value, order], lines[SPLIT_COUNT.value, order] = lengths, counts
        lines[FIRST_SPLIT.value, order] = self._first_split + counts.cumsum() - counts
        lines[_ORDER.value, : len(order)] = order
        records = np.array([(len(items),) * _FIELDS.value, *items], np.int32)
        return np.concatenate([lines.ravel(), records.ravel()])
