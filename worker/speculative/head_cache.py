"""A draft head's KV, on the target's first page table, and the features that later steps need.

A token's KV needs the features of the position before it, which an earlier step may have computed.
So each row has a ring with those of its last few positions: which of them the row goes on from
depends on the sampler. And each page has those of its last token, so that a request can start
right after a prefix hit.
"""

import numpy as np
import torch

from ...protocol.steps import NewRequest
from ..forward_batch import ForwardBatch
from ..kv_cache import KVCache
from ..rows import RowTables
from ..state_cache import StateCache
from ..transfer import to_device


class HeadCache(KVCache):
    def __init__(
        self, tables: RowTables, dtype: torch.dtype, size: int, max_draft: int, scratch_slots: int
    ) -> None:
        super().__init__(tables, dtype, StateCache(tables, dtype, 0, False))
        self.feature_size, self.uses_kernels = size, tables.device.type == "cuda"
        # A step writes a last token and its drafts, and if it is late reads the one before again.
        self._rings = tables.tokens.new_zeros(len(tables.lengths), max_draft + 2, size, dtype=dtype)
        # Slots beyond the pages, for the KV of tokens that are being drafted.
        self.scratch_slots = tables.tokens.new_zeros(scratch_slots)

    @property
    def bytes_per_page(self) -> int:
        return super().bytes_per_page + self._page_ends[0].nbytes

    def by_page(self) -> list[torch.Tensor]:
        return [*super().by_page(), self._page_ends.view(torch.uint8)[None]]

    def allocate(self, pages: int) -> None:
        size, scratch = self._tables.page_size, len(self.scratch_slots)
        super().allocate(pages + -(-scratch // size))
        self.scratch_slots.copy_(torch.arange(scratch) + (pages + 1) * size)
        self._page_ends = self._rings.new_zeros(pages + 1, self._rings.shape[2])

    def add(self, new_requests: list[NewRequest]) -> None:
        """A beam goes on from its parent's features."""
        if forks := [(r.parent_row, r.row) for r in new_requests if r.parent_row is not None]:
            parents, children = to_device(np.array(forks, np.int64).T, self._tables.device)
            self._rings[children] = self._rings[parents]

    def shift(self, features: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Store the tokens' features, and return those of the position before each.

        Page ends come first, since a request may hit a page that this very step fills.
        """
        self._store(features, batch, at_page_ends=True)
        previous = self.previous(batch, features)
        self._store(features, batch, at_page_ends=False)
        return previous

    def previous(self, batch: ForwardBatch, features: torch.Tensor | None = None) -> torch.Tensor:
        """Without `features`, each token must be its row's only one."""
        tables, rows, (_, ring, width) = self._tables, batch.rows, self._rings.shape
        if self.uses_kernels:
            from ..kernels import draft_features, pdl  # a CPU may have no Triton

            out = self._rings.new_empty(len(rows), width)
            stores = tables.pages, self._page_ends, self._rings
            sizes = tables.max_pages, tables.page_size, ring, width, 1 << (width - 1).bit_length()
            draft_features.previous_features[(len(rows),)](
                features, rows, batch.positions, *stores, out, *sizes, **pdl.PDL_LAUNCH
            )
            return out
        before = (batch.positions - 1).clamp(min=0)
        ends_page = (before + 1) % tables.page_size == 0
        page_ends = self._page_ends[tables.pages[0, rows, before // tables.page_size]]
        out = torch.where(ends_page[:, None], page_ends, self._rings[rows, before % ring])
        if features is not None:
            out[1:] = torch.where((rows[1:] == rows[:-1])[:, None], features[:-1], out[1:])
        return out

    def _store(self, features: torch.Tensor, batch: ForwardBatch, at_page_ends: bool) -> None:
        rows, positions, (count, width) = batch.rows, batch.positions, features.shape
        slots, store, period = None, self._rings, self._rings.shape[1]
        if at_page_ends:
            slots, store, period = batch.slots[0], self._page_ends, self._tables.page_size
        if self.uses_kernels:
            from ..kernels import draft_features, pdl

            sizes = period, width, 1 << (width - 1).bit_length()
            draft_features.store_features[(count,)](
                features, rows, positions, slots, store, count, *sizes, **pdl.PDL_LAUNCH
            )
        elif slots is not None:
            kept = positions % period == period - 1
            store[slots[kept] // period] = features[kept]
        else:
            kept = torch.ones(count, dtype=torch.bool)
            kept[:-period] = rows[period:] != rows[:-period]
            store[rows[kept], positions[kept] % period] = features[kept]
