"""Attention on a GPU: FlashInfer for chunks of prompts, our own kernel for decoding rows."""

import itertools
from typing import Any

import numpy as np
import torch

from ...protocol.errors import StartError
from ...protocol.steps import Chunk
from ..models.decoder import Attend
from ..rows import RowTables
from ..transfer import pinned, to_device
from .kernels.decode import DecodeAttention

_HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20


class GpuAttention:
    def __init__(
        self,
        tables: RowTables,
        heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        invariant: bool,
    ) -> None:
        if head_dim not in _HEAD_DIMS:
            raise StartError(
                f"heads of size {head_dim} are not supported on a GPU; {_HEAD_DIMS} are"
            )
        try:
            import flashinfer
        except ImportError as error:
            raise StartError(
                f"a GPU needs FlashInfer ({error}): install the `cuda` extra, or pass --device cpu"
            ) from None
        self._tables = tables
        self._sizes = (heads, kv_heads, head_dim, tables.page_size)
        self._dtype = dtype
        self._decode = DecodeAttention(tables, heads, kv_heads, head_dim, invariant)
        self._invariant = invariant
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=tables.device)
        # Planning overwrites a pinned buffer that the step before may not have uploaded yet.
        self._prefills = itertools.cycle(
            [flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD") for _ in range(2)]
        )

    def plan(
        self, decode_rows: torch.Tensor, decode_positions: torch.Tensor, chunks: list[Chunk]
    ) -> Attend:
        """The step's tokens are one for each decoding row, then the chunks'."""
        decoding = len(decode_rows)
        if decoding:
            self._decode.plan(decode_rows, decode_positions)
        pieces = self._decode.plan_chunks(decoding, chunks) if chunks and self._invariant else None
        prefill = self._plan_prefill(chunks) if chunks and not self._invariant else None

        def attend(queries: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(queries)
            if decoding:
                self._decode.run(decoding, queries, kv, out)
            if pieces is not None:
                self._decode.run_pieces(pieces, queries, kv, out)
            if prefill:
                paged = kv.unflatten(1, (-1, self._tables.page_size))
                prefill.run(queries[decoding:], (paged[0], paged[1]), out=out[decoding:])
            return out

        return attend

    def _plan_prefill(self, chunks: list[Chunk]) -> Any:
        tables = self._tables
        counts = np.array([0] + [chunk.count for chunk in chunks], np.int32)
        lengths = np.array([chunk.start + chunk.count for chunk in chunks], np.int32)
        page_counts = -(-lengths // tables.page_size)
        pages = [tables.host_pages[c.row, :n] for c, n in zip(chunks, page_counts, strict=True)]
        prefill = next(self._prefills)
        prefill.plan(
            pinned(counts.cumsum(dtype=np.int32), tables.device),
            pinned(np.r_[0, page_counts].cumsum(dtype=np.int32), tables.device),
            to_device(np.concatenate(pages), tables.device),
            pinned((lengths - 1) % tables.page_size + 1, tables.device),
            *self._sizes,
            causal=True,
            q_data_type=self._dtype,
            seq_lens=pinned(lengths, tables.device),
            max_token_per_sequence=int(counts.max()),
        )
        return prefill
