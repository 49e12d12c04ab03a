"""Attention on a CPU: gather each row's KV from its pages, then call torch's own kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...protocol.steps import Chunk
from ..forward_batch import QKV
from ..kv_cache import AttentionSpec
from ..rows import RowTables
from .backend import AttentionBackend, AttentionPlan


class TorchBackend(AttentionBackend):
    def __init__(self, spec: AttentionSpec, tables: RowTables) -> None:
        self._spec, self._tables = spec, tables

    def plan(
        self, rows: torch.Tensor, positions: torch.Tensor, chunks: Sequence[Chunk] = ()
    ) -> AttentionPlan:
        first = len(positions) - sum(chunk.count for chunk in chunks)
        # Decoding rows of about the same length are batched, so padding at most doubles the work.
        classes = (positions[:first] + 1).clamp(min=128).log2().ceil()
        groups = [(classes == size).nonzero() for size in set(classes.tolist())]
        for chunk in chunks:
            groups.append(torch.arange(first, first := first + chunk.count)[None])
        return _TorchPlan(
            [_RowGroup(self._spec, self._tables, each, rows, positions) for each in groups]
        )


class _RowGroup:
    """Rows with equally many query tokens. `tokens` is [rows, queries]: indices into the batch."""

    def __init__(
        self,
        spec: AttentionSpec,
        tables: RowTables,
        tokens: torch.Tensor,
        rows: torch.Tensor,
        positions: torch.Tensor,
    ) -> None:
        self.tokens, self._spec = tokens.flatten(), spec
        rows, positions = rows[tokens[:, :1]], positions[tokens]
        context = torch.arange(int(positions.max()) + 1)
        self._visible = (context <= positions[:, :, None])[:, None]  # [rows, 1, queries, context]
        # Padding repeats the row's last token: an unwritten slot may hold NaN, which no mask hides.
        self._slots = tables.slots(rows, torch.minimum(context, positions[:, -1:])).flatten()

    def attend(self, queries: torch.Tensor, kv_cache: torch.Tensor) -> torch.Tensor:
        keys, values = (half.index_select(0, self._slots) for half in kv_cache)
        rows = len(self._visible)
        q, k, v = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (queries, keys, values))
        out = scaled_dot_product_attention(
            q, k, v, self._visible, scale=self._spec.scale, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(0, 1)


@dataclass
class _TorchPlan(AttentionPlan):
    groups: list[_RowGroup]

    def run(self, qkv: QKV, kv_cache: torch.Tensor) -> torch.Tensor:
        out = qkv.queries.new_empty(qkv.queries.shape)
        for group in self.groups:
            out[group.tokens] = group.attend(qkv.queries[group.tokens], kv_cache)
        return out
