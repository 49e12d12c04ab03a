"""Prefill attention over the paged cache. It reads its plan on the device, so graphs can replay it.

Each program takes one query tile: adjacent tokens of a chunk, with all heads of one KV head.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ...protocol.steps import Chunk
from ..kv_cache import AttentionSpec
from ..rows import RowTables
from .online_softmax import attend_over, head_dims, init_softmax_state, layout_of
from .pdl import HOPPER, PDL_LAUNCH, pdl_launch_dependents, pdl_wait

# Of a query tile's record: its first token in the batch, its row, its last position + 1, its size.
TILE_FIELDS = tl.constexpr(4)


@triton.jit
def _prefill_attention(queries, keys, values, out, pages, query_tiles, layout, ROWS: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    record = query_tiles + tl.program_id(0) // layout.KV_HEADS * TILE_FIELDS
    first, row = tl.load(record), tl.load(record + 1)
    end, tokens = tl.load(record + 2), tl.load(record + 3)
    if tokens == 0:
        return

    kv_head = tl.program_id(0) % layout.KV_HEADS
    token, member = tl.arange(0, ROWS) // layout.GROUP, tl.arange(0, ROWS) % layout.GROUP
    head = ((first + token).to(tl.int64) * layout.KV_HEADS + kv_head) * layout.GROUP + member
    dims, in_head = head_dims(layout)
    cells, used = head[:, None] * layout.DIM + dims, (token < tokens)[:, None] & in_head
    query = tl.load(queries + cells, used, other=0.0)
    keys, values = keys + kv_head * layout.DIM, values + kv_head * layout.DIM
    pages += row * layout.MAX_PAGES

    unmasked = (end - tokens + 1) // layout.TILE * layout.TILE  # even the first token sees these
    ends = end - tl.maximum(tokens - 1 - token, 0)
    state = init_softmax_state(ROWS, layout)
    state = attend_over(state, query, keys, values, pages, 0, unmasked, None, layout)
    _, l_sum, acc = attend_over(state, query, keys, values, pages, unmasked, end, ends, layout)
    tl.store(out + cells, acc / l_sum[:, None], used)


class PrefillAttention:
    ROWS, WARPS, STAGES = (64, 4, 3) if HOPPER else (64, 4, 2)

    def __init__(self, tables: RowTables, spec: AttentionSpec, invariant: bool) -> None:
        self._tables, self._spec = tables, spec
        self._layout = layout_of(tables, spec, invariant)
        # With larger heads, fewer rows fit the 100 KB of shared memory that some GPUs have.
        rows = self.ROWS if spec.head_dim <= 128 or invariant else 32
        group = spec.heads // spec.kv_heads
        self._rows = max(rows, triton.next_power_of_2(group))
        self.tokens_per_tile = self._rows // group

    def plan_query_tiles(self, first_token: int, chunks: Sequence[Chunk]) -> np.ndarray:
        """For chunks whose tokens follow one another. The tiles with the most KV come first."""
        size, tiles = self.tokens_per_tile, []
        for chunk in chunks:
            for offset in range(0, chunk.count, size):
                tokens = min(chunk.count - offset, size)
                end = chunk.start + offset + tokens
                tiles.append((first_token + offset, chunk.row, end, tokens))
            first_token += chunk.count
        return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32)

    def run(
        self, query_tiles: torch.Tensor, queries: torch.Tensor, kv: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Records of all zeros are skipped."""
        _prefill_attention[(len(query_tiles) * self._spec.kv_heads,)](
            queries,
            kv[0],
            kv[1],
            out,
            self._tables.pages,
            query_tiles,
            self._layout,
            self._rows,
            num_warps=self.WARPS,
            num_stages=self.STAGES if self._spec.head_dim <= 128 else 2,
            **PDL_LAUNCH,
        )
