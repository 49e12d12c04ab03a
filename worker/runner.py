"""Runs the decoder over a step's tokens, and leaves the logits in a fixed buffer."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ..protocol.model import ModelInfo
from ..protocol.settings import Settings
from ..protocol.steps import Chunk
from .attention.cpu import CpuAttention
from .graphs import Graphs
from .models.decoder import Decoder
from .ranks import Ranks
from .rows import RowTables
from .transfer import to_device, upload

# Takes a chunk's row, some of its logits and the tokens that really follow them.
Score = Callable[[int, torch.Tensor, torch.Tensor], None]


class Runner:
    def __init__(
        self, settings: Settings, model: ModelInfo, ranks: Ranks, device: torch.device
    ) -> None:
        max_rows, max_len = settings.max_num_seqs, settings.max_model_len
        assert max_rows and max_len
        self._device = device
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self.tables = RowTables(max_rows, max_len, settings.block_size, device)
        self.graphs = Graphs(max_rows, device.type == "cuda" and not settings.enforce_eager)
        self.logits = torch.zeros(max_rows, model.vocab_size, dtype=self._dtype, device=device)
        self.decoder = Decoder(model, ranks, max_len, device, self._dtype)
        if device.type == "cuda":
            from .attention.gpu import GpuAttention

            shard = self.decoder.shard
            sizes = (len(shard.heads), len(shard.kv_heads), model.shape.head_dim)
            self._plan_attention = GpuAttention(self.tables, *sizes, self._dtype).plan
        else:
            self._plan_attention = CpuAttention(self.tables).plan
        self._graph_rows = torch.full_like(self.tables.lengths, self.tables.padding_row)
        self._decode_graphs: dict[int, Callable[[], None]] = {}
        self.allocate_kv(0)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(kv[:, 0].nbytes for kv in self._kv_cache)

    def allocate_kv(self, pages: int) -> None:
        """Beside page 0, which takes the writes of padding."""
        slots = (pages + 1) * self.tables.page_size
        size = (2, slots, len(self.decoder.shard.kv_heads), self.decoder.shape.head_dim)
        # A CPU pays only for the pages that it touches, and its attention reads no others.
        allocate = torch.zeros if self._device.type == "cuda" else torch.empty
        self._kv_cache = [
            allocate(size, dtype=self._dtype, device=self._device)
            for _ in self.decoder.weights.layers
        ]

    def rehearse(self, tokens: int) -> None:
        """Run the largest step on padding: kernels compile, and its memory stays reserved."""
        row, max_len = self.tables.padding_row, self.tables.tokens.shape[1]
        chunks = [
            Chunk(row, 0, min(max_len, tokens - at), False) for at in range(0, tokens, max_len)
        ]
        self._forward(self._graph_rows[:1], chunks)

    def capture(self) -> None:
        if self.graphs.enabled:
            for size in reversed(self.graphs.sizes):  # the largest sizes the shared memory
                self._decode_graphs[size] = self.graphs.capture(
                    functools.partial(self._decode, size)
                )

    def run(self, decode_rows: np.ndarray, chunks: list[Chunk], score: Score) -> None:
        """Leave in `logits` those of the decoding rows, then those of the chunks that sample."""
        if self._decode_graphs and not chunks:
            size = self.graphs.padded(len(decode_rows))
            padded = np.full(size, self.tables.padding_row, np.int32)
            padded[: len(decode_rows)] = decode_rows
            upload(self._graph_rows[:size], padded)
            self._decode_graphs[size]()
            return
        hidden = self._forward(to_device(decode_rows, self._device), chunks)
        sampled, first = list(range(len(decode_rows))), len(decode_rows)
        for chunk in chunks:
            for logits, targets in self._prompt_logits(chunk, hidden[first : first + chunk.count]):
                score(chunk.row, logits, targets)
            first += chunk.count
            if chunk.samples:
                sampled.append(first - 1)
        index = to_device(np.array(sampled, np.int32), self._device)
        self.decoder.write_logits(hidden.index_select(0, index), self.logits)

    def _decode(self, size: int) -> None:
        self.decoder.write_logits(self._forward(self._graph_rows[:size], []), self.logits)

    def _forward(self, decode_rows: torch.Tensor, chunks: list[Chunk]) -> torch.Tensor:
        tables = self.tables
        rows, positions = decode_rows, tables.lengths.index_select(0, decode_rows) - 1
        if chunks:
            places = [
                np.repeat([chunk.row for chunk in chunks], [chunk.count for chunk in chunks]),
                np.concatenate([np.arange(c.start, c.start + c.count) for c in chunks]),
            ]
            chunk_rows, chunk_positions = to_device(np.array(places, np.int32), self._device)
            rows, positions = torch.cat([rows, chunk_rows]), torch.cat([positions, chunk_positions])
        token_ids, slots = tables.tokens[rows, positions], tables.slots(rows, positions)
        attend = self._plan_attention(decode_rows, chunks)
        return self.decoder.forward(token_ids, positions, slots, self._kv_cache, attend)

    def _prompt_logits(
        self, chunk: Chunk, hidden: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A buffer's worth at a time: a long prompt's logits would take gigabytes."""
        first, stop = chunk.scored or (0, 0)
        for start in range(first, stop, len(self.logits)):
            end = min(start + len(self.logits), stop)
            before = hidden[start - 1 - chunk.start : end - 1 - chunk.start]
            targets = self.tables.tokens[chunk.row, start:end]
            yield self.decoder.write_logits(before, self.logits), targets
