"""Attention for chunks of prompts. It reads its plan on the device, so a graph can replay it.

Each program takes a piece of a chunk: adjacent tokens, with all the heads that share a KV head.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ...protocol.steps import Chunk
from ..rows import RowTables
from .online_softmax import attend_over, init_softmax_state, layout_of
from .pdl import HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait

FIELDS = tl.constexpr(4)  # of a piece: its first token, its row, its context's end, its tokens


@triton.jit
def _prefill_attention(queries, keys, values, out, pages, query_tiles, layout, ROWS: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    record = query_tiles + tl.program_id(0) // layout.KV_HEADS * FIELDS
    first, row = tl.load(record), tl.load(record + 1)
    end, tokens = tl.load(record + 2), tl.load(record + 3)
    if tokens == 0:
        return

    kv_head = tl.program_id(0) % layout.KV_HEADS
    later, member = tl.arange(0, ROWS) // layout.GROUP, tl.arange(0, ROWS) % layout.GROUP
    head = ((first + later).to(tl.int64) * layout.KV_HEADS + kv_head) * layout.GROUP + member
    cells, used = head[:, None] * layout.DIM + tl.arange(0, layout.DIM), (later < tokens)[:, None]
    query = tl.load(queries + cells, used, other=0.0)
    keys, values = keys + kv_head * layout.DIM, values + kv_head * layout.DIM
    pages += row * layout.MAX_PAGES

    shared = (end - tokens + 1) // layout.TILE * layout.TILE  # what even the first token sees whole
    ends = end - tl.maximum(tokens - 1 - later, 0)
    state = init_softmax_state(ROWS, layout.DIM)
    state = attend_over(state, query, keys, values, pages, 0, shared, None, layout)
    _, l_sum, acc = attend_over(state, query, keys, values, pages, shared, end, ends, layout)
    tl.store(out + cells, acc / l_sum[:, None], used)


class ChunkAttention:
    ROWS, WARPS, STAGES = (64, 4, 3) if HOPPER else (64, 4, 2)

    def __init__(
        self, tables: RowTables, heads: int, kv_heads: int, head_dim: int, invariant: bool
    ) -> None:
        self._tables = tables
        self._kv_heads = kv_heads
        self._layout = layout_of(tables, heads, kv_heads, head_dim, invariant)
        rows = self.ROWS if head_dim <= 128 or invariant else 32  # to fit 100 KB of shared memory
        self._rows = max(rows, triton.next_power_of_2(heads // kv_heads))
        self.tokens_per_tile = self._rows // (heads // kv_heads)

    def plan_query_tiles(self, first_token: int, chunks: Sequence[Chunk]) -> np.ndarray:
        """The pieces of chunks whose tokens follow one another, the longest first."""
        size, query_tiles = self.tokens_per_tile, []
        for chunk in chunks:
            for offset in range(0, chunk.count, size):
                tokens = min(chunk.count - offset, size)
                end = chunk.start + offset + tokens
                query_tiles.append((first_token + offset, chunk.row, end, tokens))
            first_token += chunk.count
        return np.array(sorted(query_tiles, key=lambda query_tile: -query_tile[2]), np.int32)

    def run(
        self, query_tiles: torch.Tensor, queries: torch.Tensor, kv: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Pieces of all zeros are skipped."""
        _prefill_attention[(len(query_tiles) * self._kv_heads,)](
            queries,
            kv[0],
            kv[1],
            out,
            self._tables.pages,
            query_tiles,
            self._layout,
            self._rows,
            num_warps=self.WARPS,
            num_stages=self.STAGES if queries.shape[2] <= 128 else 2,
            **PDL_LAUNCH,
        )
