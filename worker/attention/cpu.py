"""Attention on a CPU: gather each row's KV, then torch's own kernel."""

from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...protocol.steps import Chunk
from ..models.decoder import Attend
from ..rows import RowTables


class CpuAttention:
    def __init__(self, tables: RowTables) -> None:
        self._tables = tables

    def plan(
        self, inputs: torch.Tensor, positions: torch.Tensor, chunks: Sequence[Chunk] = ()
    ) -> Attend:
        """The step's tokens are one for each decoding row, then the chunks'."""
        first = len(positions) - sum(chunk.count for chunk in chunks)
        runs = self._decode_runs(inputs[0, :first], positions[:first])
        for chunk in chunks:
            tokens = torch.arange(first, first + chunk.count)
            runs.append(
                _RowGroup(self._tables, tokens, inputs[0, tokens[:1]], positions[None, tokens])
            )
            first += chunk.count

        def attend(queries: torch.Tensor, kv: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            out = torch.empty(queries.shape, dtype=queries.dtype)
            for run in runs:
                out[run.tokens] = run.attend(queries[run.tokens], kv)
            return out

        return attend

    def _decode_runs(self, rows: torch.Tensor, positions: torch.Tensor) -> list["_RowGroup"]:
        """Rows of about the same length are batched, so that padding at most doubles the work."""
        lengths = positions + 1
        classes = lengths.clamp(min=128).log2().ceil()
        groups = [(classes == size).nonzero()[:, 0] for size in set(classes.tolist())]
        return [
            _RowGroup(self._tables, group, rows[group], lengths[group, None] - 1)
            for group in groups
        ]


class _RowGroup:
    """Some rows, each with the same number of query tokens."""

    def __init__(
        self, tables: RowTables, tokens: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor
    ) -> None:
        self.tokens = tokens
        context = torch.arange(int(positions.max()) + 1)
        self._visible = (context <= positions[:, :, None])[:, None]  # [rows, 1, queries, context]
        # Padding repeats the row's last token: an unwritten slot may hold NaN, which no mask hides.
        self._slots = tables.slots(
            rows[:, None], torch.minimum(context, positions[:, -1:])
        ).flatten()

    def attend(self, queries: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        rows = len(self._visible)
        batched = (
            x.unflatten(0, (rows, -1)).transpose(1, 2)
            for x in (
                queries,
                kv[0].index_select(0, self._slots),
                kv[1].index_select(0, self._slots),
            )
        )
        q, k, v = batched
        out = scaled_dot_product_attention(q, k, v, self._visible, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)
