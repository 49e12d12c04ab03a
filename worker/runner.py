"""Runs the decoder over a step's tokens, and leaves the logits in a fixed buffer."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ..protocol.model import ModelInfo
from ..protocol.settings import Settings
from ..protocol.steps import Chunk
from .attention.cpu import CpuAttention
from .graphs import Graphs
from .models.decoder import Attend, Decoder
from .ranks import Ranks
from .rows import RowTables
from .transfer import to_device, upload

# Takes a chunk's row, some of its logits and the tokens that really follow them.
Score = Callable[[int, torch.Tensor, torch.Tensor], None]

# As decoding tokens, a chunk's tokens each read their whole context.
_MOST_PAIRS_IN_A_GRAPH = 1 << 17


def _chunk_inputs(chunk: Chunk) -> np.ndarray:
    inputs = np.array([[chunk.row], [chunk.start], [0], [-1]], np.int32).repeat(chunk.count, axis=1)
    inputs[1] += np.arange(chunk.count, dtype=np.int32)
    return inputs


class Runner:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        ranks: Ranks,
        device: torch.device,
        drafts_for: "Runner | None" = None,
    ) -> None:
        """A draft model's runner shares the tables and the logits of the one that it drafts for."""
        rows, max_len = settings.table_rows, settings.max_model_len
        assert max_len
        self._device = device
        self._invariant = settings.deterministic
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        if drafts_for:
            self.tables: RowTables = drafts_for.tables
            self.graphs: Graphs = drafts_for.graphs
            self.logits: torch.Tensor = drafts_for.logits[:, : model.vocab_size]
        else:
            self.tables = RowTables(rows, max_len, settings.block_size, device)
            self.graphs = Graphs(rows, device.type == "cuda" and not settings.enforce_eager)
            self.logits = torch.zeros(rows, model.vocab_size, dtype=self._dtype, device=device)
        self.decoder = Decoder(model, settings, ranks, self.tables)
        if device.type == "cuda":
            from .attention.gpu import GpuAttention

            shard = self.decoder.shard
            sizes = (len(shard.heads), len(shard.kv_heads), model.shape.head_dim)
            self._plan_attention = GpuAttention(
                self.tables, *sizes, self._dtype, settings.deterministic
            ).plan
        else:
            self._plan_attention = CpuAttention(self.tables).plan
        self._graph_inputs = to_device(self._blank_inputs(rows), device)
        self._decode_graphs: dict[int, Callable[[], None]] = {}
        self.allocate_kv(0)

    @property
    def kv_bytes_per_token(self) -> int:
        return self._kv[:, :, 0].nbytes

    def allocate_kv(self, pages: int) -> None:
        """Beside page 0, which takes the writes of padding."""
        slots = (pages + 1) * self.tables.page_size
        shape, heads = self.decoder.shape, len(self.decoder.shard.kv_heads)
        size = (shape.num_layers, 2, slots, heads, shape.head_dim)
        # A CPU pays only for the pages that it touches, and its attention reads no others.
        allocate = torch.zeros if self._device.type == "cuda" else torch.empty
        self._kv = allocate(size, dtype=self._dtype, device=self._device)
        self._kv_cache = list(self._kv)

    def rehearse(self, tokens: int) -> None:
        """Run the largest step on padding: kernels compile, and its memory stays reserved."""
        row, max_len = self.tables.padding_row, self.tables.tokens.shape[1]
        sizes = [tokens]
        if self._invariant:  # our own matrix product has a kernel for each range of sizes
            sizes += [2**power for power in range(5, tokens.bit_length())]
        for size in [*sizes, 1]:
            chunks = [
                Chunk(row, 0, min(max_len, size - at), False) for at in range(0, size, max_len)
            ]
            self._run_eagerly(np.array([[row], [0], [1], [-1]], np.int32), chunks, None)

    def capture(self) -> None:
        if self.graphs.enabled:
            for size in reversed(self.graphs.sizes):  # the largest sizes the shared memory
                self._decode_graphs[size] = self.graphs.capture(
                    functools.partial(self._decode, size)
                )

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = to_device(np.array(copies, np.int64).T, self._device)
        paged = self._kv.unflatten(2, (-1, self.tables.page_size))
        paged[:, :, targets] = paged[:, :, sources]

    def run(
        self,
        decode_rows: np.ndarray,
        chunks: Sequence[Chunk] = (),
        score: Score | None = None,
        offsets: np.ndarray | int = 0,
        draft_ids: np.ndarray | int = -1,
    ) -> None:
        """Leave in `logits` those of the decoding tokens, then those of the chunks that sample."""
        decoding = np.ones((4, len(decode_rows)), np.int32)
        decoding[0], decoding[1], decoding[3] = decode_rows, offsets, draft_ids
        if not self._fits_a_graph(len(decode_rows), chunks):
            self._run_eagerly(decoding, list(chunks), score)
            return
        # Tokens may come in any order, since all KV is written before any is read.
        parts = [decoding]
        parts += [_chunk_inputs(chunk)[:, -1:] for chunk in chunks if chunk.samples]
        parts += [_chunk_inputs(chunk)[:, : chunk.count - chunk.samples] for chunk in chunks]
        count = sum(part.shape[1] for part in parts)
        inputs = self._blank_inputs(len(self.logits))
        np.concatenate(parts, axis=1, out=inputs[:, :count])
        upload(self._graph_inputs, inputs)
        self._decode_graphs[self.graphs.padded(count)]()

    def _fits_a_graph(self, decoding: int, chunks: Sequence[Chunk]) -> bool:
        """Short chunks run as decoding tokens, which is quicker than launching each kernel."""
        tokens = decoding + sum(chunk.count for chunk in chunks)
        pairs = sum(chunk.count * (chunk.start + chunk.count // 2) for chunk in chunks)
        small = tokens <= len(self.logits) and pairs <= _MOST_PAIRS_IN_A_GRAPH
        return bool(self._decode_graphs) and small and not any(chunk.scored for chunk in chunks)

    def _blank_inputs(self, count: int) -> np.ndarray:
        """Padding, a little longer than asked so that each line starts at an aligned address."""
        padding = np.array([[self.tables.padding_row], [0], [0], [-1]], np.int32)
        return padding.repeat(-(-count // 4) * 4, axis=1)

    def _run_eagerly(self, decoding: np.ndarray, chunks: list[Chunk], score: Score | None) -> None:
        first = decoding.shape[1]
        count = first + sum(chunk.count for chunk in chunks)
        inputs = self._blank_inputs(count)
        np.concatenate([decoding, *map(_chunk_inputs, chunks)], axis=1, out=inputs[:, :count])
        hidden = self._forward(to_device(inputs, self._device)[:, :count], first, chunks)
        sampled = list(range(first))
        for chunk in chunks:
            for logits, targets in self._prompt_logits(chunk, hidden[first : first + chunk.count]):
                assert score
                score(chunk.row, logits, targets)
            first += chunk.count
            if chunk.samples:
                sampled.append(first - 1)
        index = to_device(np.array(sampled, np.int32), self._device)
        self.decoder.write_logits(hidden.index_select(0, index), self.logits)

    def _decode(self, size: int) -> None:
        self.decoder.write_logits(
            self._forward(self._graph_inputs[:, :size], size, []), self.logits
        )

    def _forward(self, inputs: torch.Tensor, decoding: int, chunks: list[Chunk]) -> torch.Tensor:
        def plan(positions: torch.Tensor) -> Attend:
            return self._plan_attention(inputs[0, :decoding], positions[:decoding], chunks)

        return self.decoder.forward(inputs, self._kv_cache, plan)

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
