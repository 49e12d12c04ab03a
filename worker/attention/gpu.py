"""GPU attention: which kernel takes which of a step's tokens."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ...protocol.errors import StartError
from ...protocol.steps import Chunk
from ..cuda_graphs import CudaGraphs
from ..kernels.decode import DecodeAttention
from ..kernels.prefill import FIELDS, ChunkAttention
from ..models.decoder import Attend
from ..rows import RowTables
from ..transfer import to_device, upload
from .prefill import Prefill, PrefillAttention

_HEAD_DIMS = (64, 128, 256)
_SPARE_QUERY_TILES = 32  # of a graph, for chunks that don't fill their last
# Beyond these, FlashInfer's speed is worth its launches, which no graph can hold.
_MOST_OWN_TOKENS = 2048
_MOST_OWN_PAIRS = 1 << 22  # of a token and one that it attends to


class GpuAttention:
    def __init__(
        self,
        tables: RowTables,
        heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        invariant: bool,
        graphs: CudaGraphs,
        graph_tokens: int,
    ) -> None:
        if head_dim not in _HEAD_DIMS:
            raise StartError(
                f"heads of size {head_dim} are not supported on a GPU; {_HEAD_DIMS} are"
            )
        self._tables = tables
        self._graphs = graphs
        self._decode = DecodeAttention(tables, heads, kv_heads, head_dim, invariant)
        self._chunked = ChunkAttention(tables, heads, kv_heads, head_dim, invariant)
        self._invariant = invariant
        self._staged = to_device(self._empty_query_tiles(graph_tokens), tables.device)
        self._staged_prefills: list[Prefill] = []
        if not invariant:
            self._prefill = PrefillAttention(tables, heads, kv_heads, head_dim, dtype)

    def plan(
        self, inputs: torch.Tensor, positions: torch.Tensor, chunks: Sequence[Chunk] = ()
    ) -> Attend:
        """The step's tokens are one for each decoding row, then the chunks'."""
        decoding = len(positions) - sum(chunk.count for chunk in chunks)
        if decoding:
            self._decode.plan(inputs[0, :decoding], positions[:decoding])
        query_tiles, prefills = None, []
        if chunks and self._invariant:
            query_tiles = to_device(
                self._chunked.plan_query_tiles(decoding, chunks), self._tables.device
            )
        elif chunks:
            prefills = self._prefill.plan(decoding, chunks)
        return functools.partial(self._attend, decoding, query_tiles, prefills)

    def plan_staged(self, inputs: torch.Tensor, positions: torch.Tensor) -> Attend:
        """For a graph, whose chunks are those last staged. Its padding attends to nothing."""
        most = min(len(positions), self._tables.padding_row)
        self._decode.plan(inputs[0, :most], positions[:most], decodes=inputs[2, :most])
        if self._leaves_graph(len(positions)):
            outside = functools.partial(self._graphs.graph_break, self._run_staged_prefills)
            return functools.partial(self._attend, most, None, [outside])
        query_tiles = self._staged[: len(self._empty_query_tiles(len(positions)))]
        return functools.partial(self._attend, most, query_tiles, [])

    def stage(self, size: int, decoding: int, chunks: Sequence[Chunk]) -> bool:
        """Make them the chunks of the graph of `size` tokens, unless they don't suit it."""
        if self._leaves_graph(size):
            self._staged_prefills = self._prefill.plan(decoding, chunks)
            return True
        pairs = sum(chunk.count * (chunk.start + chunk.count // 2) for chunk in chunks)
        if pairs > _MOST_OWN_PAIRS and not self._invariant:
            return False
        query_tiles, padded = (
            self._chunked.plan_query_tiles(decoding, chunks),
            self._empty_query_tiles(size),
        )
        if len(query_tiles) > len(padded):
            return False
        padded[: len(query_tiles)] = query_tiles
        upload(self._staged[: len(padded)], padded)
        return True

    def _leaves_graph(self, size: int) -> bool:
        return size > _MOST_OWN_TOKENS and not self._invariant

    def _run_staged_prefills(self, *tensors: torch.Tensor) -> None:
        for prefill in self._staged_prefills:
            prefill(*tensors)

    def _empty_query_tiles(self, tokens: int) -> np.ndarray:
        count = tokens // self._chunked.tokens_per_tile + min(tokens, _SPARE_QUERY_TILES)
        return np.zeros((count, FIELDS.value), np.int32)

    def _attend(
        self,
        decoding: int,
        query_tiles: torch.Tensor | None,
        prefills: list[Prefill],
        queries: torch.Tensor,
        kv: torch.Tensor,
        qkv: torch.Tensor,
    ) -> torch.Tensor:
        out = torch.empty_like(queries)
        if decoding:
            self._decode.run(decoding, queries, kv, out)
        if query_tiles is not None:
            self._chunked.run(query_tiles, queries, kv, out)
        for prefill in prefills:
            prefill(queries, kv, qkv, out)
        return out
