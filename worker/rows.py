"""The device's tables of every running sequence: its tokens, length and pages."""

import numpy as np
import torch

from ..protocol.steps import NewRequest
from .transfer import to_device


class RowTables:
    """One row a sequence, plus `padding_row`, which fills batches up to a graph's size.

    The padding row always has length 1 and uses page 0, which no sequence is given.
    """

    def __init__(
        self, max_rows: int, max_len: int, page_size: int, device: torch.device, logit_rows: int = 0
    ) -> None:
        self.device = device
        self.logit_rows = max(max_rows, logit_rows)  # the most tokens that decode, with the drafts
        self.padding_row = max_rows
        self.page_size = page_size
        self.max_len = max_len
        self.max_pages = -(-max_len // (4 * page_size)) * 4  # so that each page table is aligned
        self.tokens = torch.zeros(max_rows + 1, max_len, dtype=torch.int32, device=device)
        # Known tokens. The sampler appends, so the host's count may be a step behind.
        self.lengths = torch.ones(max_rows + 1, dtype=torch.int32, device=device)
        # For plans that the host makes: each row's length when it was added, and page table 0.
        self.added_lengths, self.additions = np.ones(max_rows + 1, np.int32), 0
        self.host_pages = np.zeros((max_rows + 1, self.max_pages), np.int32)
        self.make_page_tables(1)

    def make_page_tables(self, count: int) -> None:
        """`pages` is int32 [page tables, rows, pages]. `kv_cache` says why there can be several."""
        self.pages = self.tokens.new_zeros(count, *self.host_pages.shape)

    def add(self, new_requests: list[NewRequest]) -> None:
        rows = np.array([request.row for request in new_requests], np.int64)
        lengths = np.array([len(request.token_ids) for request in new_requests], np.int32)
        self.added_lengths[rows] = lengths
        self.additions += 1
        width = self.tokens.shape[1]
        cells = np.concatenate(
            [r * width + np.arange(n) for r, n in zip(rows, lengths, strict=True)]
        )
        token_ids = np.concatenate([request.token_ids for request in new_requests])
        self.tokens.put_(to_device(cells, self.device), to_device(token_ids, self.device))
        self.lengths.put_(to_device(rows, self.device), to_device(lengths, self.device))

    def add_pages(self, new_pages: np.ndarray) -> None:
        tables, rows, indices, pages = new_pages
        first = slice(None) if len(self.pages) == 1 else tables == 0
        self.host_pages[rows[first], indices[first]] = pages[first]
        cells = (tables.astype(np.int64) * len(self.host_pages) + rows) * self.max_pages + indices
        self.pages.put_(to_device(cells, self.device), to_device(pages, self.device))

    def slots(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The KV cache slots of these tokens, by each page table."""
        pages = self.pages[:, rows, positions // self.page_size]
        return torch.add(positions % self.page_size, pages, alpha=self.page_size)
