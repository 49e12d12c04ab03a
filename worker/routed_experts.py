"""Reads the experts that tokens were routed to, for the requests that return them.

An output token carries those of the token before it, whose logits it was drawn from. The first also
carries the prompt's. So they are dropped, cut and resumed just as their tokens are.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ..protocol.steps import NewRequest
from .kv_cache import KVCache
from .rows import RowTables
from .transfer import to_device, to_host


@dataclass
class _Wanted:
    prompt: range  # the positions that the next token carries, beyond its own


@dataclass
class PendingRoutedExperts:
    """Valid once the step's event has completed."""

    wanted: list[_Wanted | None]  # by logit row
    ids: torch.Tensor  # on the host: for each of those in turn, [positions, layers, top_k]

    def collect(self, kept: np.ndarray) -> list[bytes | None]:
        """An entry for each logit row that is `kept`."""
        ids, end = self.ids.numpy(), 0
        entries: list[bytes | None] = []
        for wanted, keep in zip(self.wanted, kept.tolist(), strict=True):
            start, end = end, end + (len(wanted.prompt) + 1 if wanted else 0)
            if keep:
                entries.append(ids[start:end].tobytes() if wanted else None)
        for wanted, keep in zip(self.wanted, kept.tolist(), strict=True):
            if wanted and keep:
                wanted.prompt = range(0)
        return entries


class RoutedExpertsReader:
    def __init__(self, tables: RowTables, kv_cache: KVCache) -> None:
        self._tables, self._kv_cache = tables, kv_cache
        self._wanted: dict[int, _Wanted] = {}  # by row

    def add(self, new_requests: list[NewRequest]) -> None:
        for request in new_requests:
            self._wanted.pop(request.row, None)
            if (start := request.sampling.routed_experts_start) is not None:
                has_output = len(request.token_ids) > request.prompt_len
                prompt = range(0) if has_output else range(start, request.prompt_len - 1)
                self._wanted[request.row] = _Wanted(prompt)

    def read(self, rows: np.ndarray, offsets: np.ndarray | None) -> PendingRoutedExperts | None:
        """Call it after the forward pass, and before the sampler lengthens the rows."""
        if not self._wanted:
            return None
        wanted = [self._wanted.get(row) for row in rows.tolist()]
        index = [i for i, each in enumerate(wanted) if each]
        if not index:
            return None
        # Positions are counted from the row's last token, which only the device knows.
        behind = [np.arange(-len(each.prompt), 1) for each in wanted if each]
        owners = np.repeat(index, [len(each) for each in behind])
        relative = np.concatenate(behind) + (0 if offsets is None else offsets[owners])
        tables, stored = self._tables, self._kv_cache.routed_experts
        assert stored is not None
        own_rows, relative = to_device(np.stack([rows[owners], relative]), tables.device)
        positions = (tables.lengths[own_rows] - 1 + relative).clamp_(0, tables.max_len - 1)
        return PendingRoutedExperts(wanted, to_host(stored[tables.slots(own_rows, positions)[0]]))
