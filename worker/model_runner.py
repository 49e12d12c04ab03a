"""Runs the decoder over a step's tokens, and leaves the logits in a fixed buffer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..protocol.model import ModelConfig, ModelInfo
from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk
from .attention.cpu import CpuAttention
from .cuda_graphs import CudaGraphs, Result
from .models.decoder import Decoder, OutputIndices
from .parallel import Parallel
from .rows import RowTables
from .transfer import to_device, upload

# Takes a chunk's row, some of its logits and the tokens that really follow them.
Score = Callable[[int, torch.Tensor, torch.Tensor], None]

_CHUNK_CAPTURE_SIZES = [16, 32, *range(64, 512, 64), *range(512, 2048, 128)]
_CHUNK_CAPTURE_SIZES += [*range(2048, 4096, 512), *range(4096, 8193, 1024)]
# Our own matrix product has a kernel for each range of sizes. These meet them all.
_GEMM_WARM_UP_SIZES = [16, 17, 65, *range(64, 513, 64), 768, 1024, 2048, 4096]
# What a GPU multiplies while the host launches a layer's kernels one by one: tokens times weights.
_MAX_GRAPH_WORK_PER_LAYER = 4 * 10**11


def _chunk_sizes(shape: ModelConfig, settings: EngineConfig) -> list[int]:
    """Of the graphs for steps with chunks. Larger steps hide their launches anyway."""
    products = _MAX_GRAPH_WORK_PER_LAYER * settings.tensor_parallel_size
    worthwhile = max(products // shape.layer_weights, 256)
    sizes = {min(size, settings.max_num_batched_tokens) for size in _CHUNK_CAPTURE_SIZES}
    return sorted(size for size in sizes if size <= worthwhile)


class ModelRunner:
    def __init__(
        self,
        settings: EngineConfig,
        model: ModelInfo,
        parallel: Parallel,
        device: torch.device,
        drafts_for: "ModelRunner | None" = None,
    ) -> None:
        """A draft model's runner shares the tables and the logits of the one that it drafts for."""
        rows, max_len = settings.table_rows, settings.max_model_len
        self._device = device
        self._invariant = settings.deterministic
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        if drafts_for:
            self.tables: RowTables = drafts_for.tables
            self.graphs: CudaGraphs = drafts_for.graphs
            self.logits: torch.Tensor = drafts_for.logits[:, : model.vocab_size]
        else:
            self.tables = RowTables(rows, max_len, settings.block_size, device)
            self.graphs = CudaGraphs(rows, device.type == "cuda" and not settings.enforce_eager)
            self.logits = torch.zeros(rows, model.vocab_size, dtype=self._dtype, device=device)
        self.decoder = Decoder(model, settings, parallel, self.tables)
        self._chunk_sizes = _chunk_sizes(model.shape, settings)
        self._attention: Any = CpuAttention(self.tables)
        if device.type == "cuda":
            from .attention.gpu import GpuAttention

            shard = self.decoder.shard
            sizes = (len(shard.heads), len(shard.kv_heads), model.shape.head_dim)
            self._attention = GpuAttention(
                self.tables,
                *sizes,
                self._dtype,
                self._invariant,
                self.graphs,
                self._chunk_sizes[-1],
            )
        self._decode_inputs = to_device(self._blank_inputs(rows), device)
        self._chunk_inputs = {
            n: to_device(self._blank_inputs(n), device) for n in self._chunk_sizes
        }
        self._decode_inputs_sent = b""
        self._decode_graphs: dict[int, Callable[[], None]] = {}
        self._chunk_graphs: dict[int, Callable[[], torch.Tensor]] = {}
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

    def warm_up(self, tokens: int) -> None:
        """Run the largest step on padding: kernels compile, and its memory stays reserved."""
        row, max_len = self.tables.padding_row, self.tables.tokens.shape[1]
        counts = [tokens + 1]
        if self._invariant or not self.graphs.enabled:  # or else capturing compiles the rest
            counts += [count for count in _GEMM_WARM_UP_SIZES if count <= tokens]
        for count in [*counts, 2, 1]:
            size = count - 1  # beside one row that decodes
            chunks = [
                Chunk(row, 0, min(max_len, size - at), False) for at in range(0, size, max_len)
            ]
            self.run(np.array([row], np.int32), chunks)
            if self._invariant:
                hidden = self.logits.new_zeros(len(self.logits), self.decoder.shape.hidden_size)
                self.decoder.write_logits(hidden[:count], self.logits)

    def capture(self) -> None:
        """The largest first: it sizes the memory that they share."""
        if self.graphs.enabled:
            for size in reversed(self._chunk_sizes):
                self._chunk_graphs[size] = self._capture(self._forward_staged, size)
            for size in reversed(self.graphs.sizes):
                self._decode_graphs[size] = self._capture(self._decode, size)

    def _capture(
        self, forward: Callable[[int, list[torch.Tensor]], Result], size: int
    ) -> Callable[[], Result]:
        """Two layers do as a rehearsal: all but the first have the same kernels."""
        return self.graphs.capture(
            lambda: forward(size, self._kv_cache), lambda: forward(size, self._kv_cache[:2])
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
        decoding = np.empty((4, len(decode_rows)), np.int32)
        decoding[0], decoding[1], decoding[2], decoding[3] = decode_rows, offsets, 1, draft_ids
        if self._decode_graphs and not chunks:
            if (content := decoding.tobytes()) != self._decode_inputs_sent:
                upload(self._decode_inputs, self._inputs(len(self.logits), decoding, ()))
                self._decode_inputs_sent = content
            self._decode_graphs[self.graphs.padded(len(decode_rows))]()
            return

        firsts = np.cumsum([len(decode_rows), *(chunk.count for chunk in chunks)]).tolist()
        lasts = [end - 1 for chunk, end in zip(chunks, firsts[1:], strict=True) if chunk.samples]
        sampled = to_device(np.array([*range(firsts[0]), *lasts], np.int32), self._device)
        hidden = self._replay_chunks(firsts[-1], decoding, chunks)
        if hidden is None and not any(chunk.scored for chunk in chunks):
            wanted = OutputIndices(sampled, self._attention.plan)
            self.decoder.write_logits(
                self._launch(firsts[-1], decoding, chunks, wanted), self.logits
            )
            return
        if hidden is None:
            hidden = self._launch(firsts[-1], decoding, chunks, None)
        for chunk, first in zip(chunks, firsts, strict=False):
            for logits, targets in self._prompt_logits(chunk, hidden[first:]):
                assert score
                score(chunk.row, logits, targets)
        self.decoder.write_logits(hidden.index_select(0, sampled), self.logits)

    def _replay_chunks(
        self, count: int, decoding: np.ndarray, chunks: Sequence[Chunk]
    ) -> torch.Tensor | None:
        """Every token's hidden state, if there is a graph for them."""
        for size in self._chunk_sizes if self._chunk_graphs else ():
            if size >= count and self._attention.stage(size, decoding.shape[1], chunks):
                upload(self._chunk_inputs[size], self._inputs(size, decoding, chunks))
                return self._chunk_graphs[size]()
        return None

    def _launch(
        self,
        count: int,
        decoding: np.ndarray,
        chunks: Sequence[Chunk],
        wanted: OutputIndices | None,
    ) -> torch.Tensor:
        inputs = to_device(self._inputs(count, decoding, chunks), self._device)[:, :count]
        plan = functools.partial(self._attention.plan, chunks=chunks)
        return self.decoder.forward(inputs, self._kv_cache, plan, wanted)

    def _decode(self, size: int, kv_cache: list[torch.Tensor]) -> None:
        inputs = self._decode_inputs[:, :size]
        hidden = self.decoder.forward(inputs, kv_cache, self._attention.plan)
        self.decoder.write_logits(hidden, self.logits)

    def _forward_staged(self, size: int, kv_cache: list[torch.Tensor]) -> torch.Tensor:
        inputs = self._chunk_inputs[size][:, :size]
        return self.decoder.forward(inputs, kv_cache, self._attention.plan_staged)

    def _blank_inputs(self, count: int) -> np.ndarray:
        """Padding, a little longer than asked so that each line starts at an aligned address."""
        padding = np.array([[self.tables.padding_row], [0], [0], [-1]], np.int32)
        return padding.repeat(-(-count // 4) * 4, axis=1)

    def _inputs(self, size: int, decoding: np.ndarray, chunks: Sequence[Chunk]) -> np.ndarray:
        inputs, first = self._blank_inputs(size), decoding.shape[1]
        inputs[:, :first] = decoding
        for chunk in chunks:
            inputs[0, first : first + chunk.count] = chunk.row
            inputs[1, first : first + chunk.count] = np.arange(
                chunk.start, chunk.start + chunk.count
            )
            first += chunk.count
        return inputs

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
