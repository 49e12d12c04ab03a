"""Attention by our two Triton kernels: split-KV for decoding, and query tiles for prefill.

Both read their plans on the device, so a CUDA graph can replay any step.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...protocol.steps import Chunk
from ..forward_batch import QKV
from ..kernels.decode import DecodeAttention
from ..kernels.pdl import AMPLE_SHARED_MEMORY
from ..kernels.prefill import TILE_FIELDS, PrefillAttention
from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from ..transfer import to_device, upload
from .backend import AttentionBackend, AttentionPlan

_SPARE_QUERY_TILES = 32  # in a graph, for chunks that end in the middle of one


class TritonBackend(AttentionBackend):
    def __init__(
        self, spec: AttentionSpec, tables: RowTables, invariant: bool, max_graph_size: int
    ) -> None:
        self._tables = tables
        self._decode = DecodeAttention(tables, spec, invariant)
        self.can_share_prefixes = self._decode.can_share_prefixes
        self._prefill = PrefillAttention(tables, spec, invariant)
        self._staged_tiles = to_device(self._empty_query_tiles(max_graph_size), tables.device)
        # Decoding overlaps best with about one of the prefill kernel's programs on each
        # multiprocessor. Wider heads leave it no registers there.
        if AMPLE_SHARED_MEMORY and spec.head_dim == 128 and not spec.window:
            self.piggyback_step_tokens = 512 if spec.heads <= 16 else 320

    def plan(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        chunks: Sequence[Chunk] = (),
        shared: bool = False,
    ) -> AttentionPlan:
        num_decoding = self._plan_decoding(rows, positions, chunks, shared)
        tiles = None
        if chunks:
            tiles = self._prefill.plan_query_tiles(num_decoding, chunks)
        on_device = None if tiles is None else to_device(tiles, self._tables.device)
        return TritonPlan(self._decode, num_decoding, self._prefill, on_device)

    def stage_shared_prefixes(self, decode_rows: np.ndarray) -> int:
        return self._decode.stage_shared_prefixes(decode_rows)

    def stage(self, graph_size: int, num_decoding: int, chunks: Sequence[Chunk]) -> bool:
        tiles = self._prefill.plan_query_tiles(num_decoding, chunks)
        padded = self._empty_query_tiles(graph_size)
        if len(tiles) > len(padded):
            return False
        padded[: len(tiles)] = tiles
        upload(self._staged_tiles[: len(padded)], padded)
        return True

    def plan_staged(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor, shared: bool
    ) -> AttentionPlan:
        """The output of padding tokens is left unwritten."""
        max_decoding = self._plan_staged_decoding(rows, positions, decodes, shared)
        tiles = self._staged_tiles[: len(self._empty_query_tiles(len(rows)))]
        return TritonPlan(self._decode, max_decoding, self._prefill, tiles)

    def _plan_decoding(
        self, rows: torch.Tensor, positions: torch.Tensor, chunks: Sequence[Chunk], shared: bool
    ) -> int:
        if count := len(rows) - sum(chunk.count for chunk in chunks):
            self._decode.plan(rows[:count], positions[:count], None, shared)
        return count

    def _plan_staged_decoding(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor, shared: bool
    ) -> int:
        count = min(len(rows), self._tables.padding_row)
        self._decode.plan(rows[:count], positions[:count], decodes[:count], shared)
        return count

    def _empty_query_tiles(self, tokens: int) -> np.ndarray:
        count = tokens // self._prefill.tokens_per_tile + min(tokens, _SPARE_QUERY_TILES)
        return np.zeros((count, TILE_FIELDS.value), np.int32)


@dataclass
class TritonPlan(AttentionPlan):
    decode: DecodeAttention
    num_decoding: int
    prefill: PrefillAttention
    query_tiles: torch.Tensor | None

    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        out, prefill = torch.empty_like(qkv.queries), None
        operands = qkv.queries, cache, sinks, out
        if self.query_tiles is not None:
            prefill = functools.partial(self.prefill.run, self.query_tiles, *operands)
        if self.num_decoding:
            self.decode.run(self.num_decoding, *operands, prefill)
        elif prefill:
            prefill()
        return out
