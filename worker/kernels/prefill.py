"""Prefill attention over the paged cache. It reads its plan on the device, so graphs can replay it.

Each program takes one query tile: adjacent tokens of a chunk, with all heads of one KV head.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...protocol.steps import Chunk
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
from .pdl import AMPLE_SHARED_MEMORY, PDL_LAUNCH, pdl_launch_dependents, pdl_wait

# Of a query tile's record: its first token in the batch, its row, its last position + 1, its size.
TILE_FIELDS = tl.constexpr(4)
# A tile within an image adds to its size this many times 1 + the image's tokens after it.
_SIZE_LIMIT = tl.constexpr(4096)


@triton.jit
def _prefill_attention(
    queries,
    keys,
    values,
    kv_scales,
    sinks,
    out,
    pages,
    query_tiles,
    layout,
    SLOT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,  # programs that share a tile, each with a part of the values' dimensions
    BIDIRECTIONAL: tl.constexpr,
):
    pdl_wait()
    pdl_launch_dependents()
    program, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    record = query_tiles + program // layout.KV_HEADS * TILE_FIELDS
    first, row = tl.load(record), tl.load(record + 1)
    end, tokens = tl.load(record + 2), tl.load(record + 3)
    if tokens == 0:
        return
    horizon, stop = None, end
    if BIDIRECTIONAL:
        ahead, tokens = tokens // _SIZE_LIMIT, tokens % _SIZE_LIMIT
        horizon = tl.where(ahead > 0, end + ahead - 1, 0)
        stop = tl.maximum(end, horizon)

    kv_head = program % layout.KV_HEADS
    token, member = tl.arange(0, ROWS) // layout.GROUP, tl.arange(0, ROWS) % layout.GROUP
    head = ((first + token).to(tl.int64) * layout.KV_HEADS + kv_head) * layout.GROUP + member
    dims, in_head = head_dims(layout)
    cells, used = head[:, None] * layout.DIM + dims, (token < tokens)[:, None] & in_head
    query = tl.load(queries + cells, used, other=0.0)
    WIDTH: tl.constexpr = layout.DIM_BLOCK // PARTS
    keys, values = keys + kv_head * layout.DIM, values + kv_head * layout.DIM + part * WIDTH
    cache = keys, values, pages + row * layout.MAX_PAGES

    ends = end - tl.maximum(tokens - 1 - token, 0)
    state = init_softmax_state(sinks, kv_head * layout.GROUP + member, token >= 0, WIDTH, layout)
    if layout.WINDOW:
        start = tl.maximum(end - tokens + 1 - layout.WINDOW, 0)
    else:  # up to here, even the first token sees whole tiles, so they need no mask
        start = (end - tokens + 1) // layout.TILE * layout.TILE
        state = attend_over(state, query, cache, 0, start, None, layout, SLOT_STRIDE)
    _, l_sum, acc = attend_over(
        state, query, cache, start, stop, ends, layout, SLOT_STRIDE, horizon
    )
    if PARTS > 1:
        cells = head[:, None] * layout.DIM + part * WIDTH + tl.arange(0, WIDTH)
        used = (token < tokens)[:, None]
    acc /= l_sum[:, None]
    if kv_scales is not None:
        acc *= tl.load(kv_scales + 1)
    tl.store(out + cells, acc, used)


class PrefillTiles(NamedTuple):
    rows: int  # queries: tokens times the heads of one KV head
    warps: int
    stages: int
    parts: int = 1


def choose_prefill_tiles(spec: AttentionSpec) -> PrefillTiles:
    dim = dim_block(spec)
    if not AMPLE_SHARED_MEMORY:  # to fit the 100 KB of shared memory that some GPUs have
        return PrefillTiles(64 if dim <= 128 else 32, 4, 2 if dim <= 256 else 1)
    if dim <= 128:  # beside decoding, loads take longer, and five stages keep two tiles under way
        return PrefillTiles(64, 4, 5 if dim == 128 else 3)
    if dim == 256:
        return PrefillTiles(128, 8, 3)
    # A warp group's registers hold the outputs of 64 queries for at most 256 dimensions.
    return PrefillTiles(128, 8, 2, parts=2) if spec.head_dim == dim else PrefillTiles(64, 8, 2)


class PrefillAttention:
    def __init__(self, tables: RowTables, spec: AttentionSpec, invariant: bool) -> None:
        self._tables, self._spec = tables, spec
        self._layout = layout_of(tables, spec, invariant, kv_tile(spec))
        self._tiles, group = choose_prefill_tiles(spec), spec.heads // spec.kv_heads
        self._rows = max(self._tiles.rows, triton.next_power_of_2(group))
        self.tokens_per_tile = self._rows // group

    def plan_query_tiles(self, first_token: int, chunks: Sequence[Chunk]) -> np.ndarray:
        """For chunks whose tokens follow one another. The tiles with the most KV come first."""
        size, tiles = self.tokens_per_tile, []
        for chunk in chunks:
            images = chunk.bidirectional if self._spec.bidirectional else ()
            edges = [chunk.start, *itertools.chain(*images), chunk.start + chunk.count]
            for run, (first, stop) in enumerate(itertools.pairwise(edges)):  # odd runs are images
                for start in range(first, stop, size):
                    end = min(start + size, stop)
                    tokens = end - start + run % 2 * (1 + stop - end) * _SIZE_LIMIT.value
                    tiles.append((first_token + start - chunk.start, chunk.row, end, tokens))
            first_token += chunk.count
        return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32)

    def run(
        self,
        query_tiles: torch.Tensor,
        queries: torch.Tensor,
        cache: LayerCache,
        sinks: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """Records of all zeros are skipped."""
        kv, tiles = cache.tensor, self._tiles
        _prefill_attention[(len(query_tiles) * self._spec.kv_heads * tiles.parts,)](
            queries,
            kv[0],
            kv[1],
            cache.scales,
            sinks,
            out,
            self._tables.pages[cache.page_table],
            query_tiles,
            self._layout,
            kv.stride(1),
            self._rows,
            tiles.parts,
            self._spec.bidirectional,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **PDL_LAUNCH,
        )
