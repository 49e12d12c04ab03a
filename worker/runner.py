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
from .models.decoder import Decoder
from .ranks import Ranks
from .rows import RowTables
from .transfer import to_device, upload

# Takes a chunk's row, some of its logits and the tokens that really follow them.
Score = Callable[[int, torch.Tensor, torch.Tensor], None]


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
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self._takes_drafts = bool(settings.proposers)
        if drafts_for:
            self.tables: RowTables = drafts_for.tables
            self.graphs: Graphs = drafts_for.graphs
            self.logits: torch.Tensor = drafts_for.logits[:, : model.vocab_size]
        else:
            self.tables = RowTables(rows, max_len, settings.block_size, device)
            self.graphs = Graphs(rows, device.type == "cuda" and not settings.enforce_eager)
            self.logits = torch.zeros(rows, model.vocab_size, dtype=self._dtype, device=device)
        self.decoder = Decoder(model, ranks, max_len, device, self._dtype)
        if device.type == "cuda":
            from .attention.gpu import GpuAttention

            shard = self.decoder.shard
            sizes = (len(shard.heads), len(shard.kv_heads), model.shape.head_dim)
            self._plan_attention = GpuAttention(self.tables, *sizes, self._dtype).plan
        else:
            self._plan_attention = CpuAttention(self.tables).plan
        # Of the decoding tokens: rows, offsets from each row's last token, and drafts (or -1).
        self._padding = np.tile(
            np.array([[self.tables.padding_row], [0], [-1]], np.int32), -(-rows // 4) * 4
        )
        self._inputs = to_device(self._padding, device)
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
        chunks = [
            Chunk(row, 0, min(max_len, tokens - at), False) for at in range(0, tokens, max_len)
        ]
        self._forward(1, chunks)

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
        inputs, count = self._padding.copy(), len(decode_rows)
        inputs[0, :count], inputs[1, :count], inputs[2, :count] = decode_rows, offsets, draft_ids
        upload(self._inputs, inputs)
        if self._decode_graphs and not chunks:
            self._decode_graphs[self.graphs.padded(count)]()
            return
        hidden = self._forward(count, list(chunks))
        sampled, first = list(range(len(decode_rows))), len(decode_rows)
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
        self.decoder.write_logits(self._forward(size, []), self.logits)

    def _forward(self, decoding: int, chunks: list[Chunk]) -> torch.Tensor:
        tables = self.tables
        rows, offsets, draft_ids = self._inputs[:, :decoding]
        positions = tables.lengths.index_select(0, rows) - 1
        if self._takes_drafts:
            positions += offsets
            known = tables.tokens[rows, positions]
            tables.tokens[rows, positions] = torch.where(draft_ids >= 0, draft_ids, known)
        attend = self._plan_attention(rows, positions, chunks)
        if chunks:
            places = [
                np.repeat([chunk.row for chunk in chunks], [chunk.count for chunk in chunks]),
                np.concatenate([np.arange(c.start, c.start + c.count) for c in chunks]),
            ]
            chunk_rows, chunk_positions = to_device(np.array(places, np.int32), self._device)
            rows, positions = torch.cat([rows, chunk_rows]), torch.cat([positions, chunk_positions])
        token_ids, slots = tables.tokens[rows, positions], tables.slots(rows, positions)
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
