"""Tells each token of a step where its image features are, and with M-RoPE, its three positions.

Both go through a fixed buffer, so the graphs serve steps with images too.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...protocol.settings import EngineConfig
from ...protocol.steps import Chunk, NewRequest
from ...protocol.vision import VisionSpec
from ..forward_batch import ForwardBatch, ImageFeatures
from ..layers.builder import Builder
from ..transfer import to_device, upload
from .configs import MultimodalConfig
from .encoder import ImageEncoder


class _RowImages:
    def __init__(self, request: NewRequest) -> None:
        self.spans, self.token_ids = request.images, request.token_ids
        # Under M-RoPE, an image takes only as many positions as its longer side has tokens.
        self.shifts = np.cumsum([0, *(max(span.grid) - span.tokens for span in self.spans)])

    def rope_offsets(self, start: int, end: int) -> np.ndarray:
        """[3, tokens]: time, row and column, less the positions that decoding would count."""
        positions = np.arange(start, end)
        passed = np.searchsorted([span.end for span in self.spans], positions, "right")
        offsets = np.tile(self.shifts[passed] - self.shifts[-1], (3, 1))
        for span in self.spans:
            inside = slice(max(span.start - start, 0), max(span.end - start, 0))
            index = positions[inside] - span.start
            offsets[:, inside] += np.stack([0 * index, *divmod(index, span.grid[1])]) - index
        return offsets


class ImageInputs:
    def __init__(
        self, settings: EngineConfig, spec: VisionSpec, config: MultimodalConfig, build: Builder
    ) -> None:
        self.encoder = encoder = ImageEncoder(settings, spec, config, build)
        tables, max_tokens, rope_axes = build.tables, settings.max_num_batched_tokens, None
        self._image_token_id, self._device = spec.image_token_id, tables.device
        if default_section := encoder.tower.mrope_section:
            rope = build.config.rope
            pairs = rope.rotary_dim(build.config.head_size(0)) // 2
            rope_axes = _interleaved_axes(rope.mrope_section or default_section, pairs)
        self._rows: dict[int, _RowImages] = {}
        # For each token: its slot in the encoder cache, and then any `rope_offsets`.
        self._text = np.zeros((max_tokens + 1, 4 if rope_axes else 1), np.int32)
        self._text[:, 0] = self._no_image = len(encoder.features) - 1
        self._staged = to_device(self._text, self._device)
        self._num_staged = 0  # beyond these, all are text
        self._rope_columns = None
        if rope_axes:
            self._rope_columns = to_device(1 + np.array(rope_axes, np.int32), self._device)
            self._shifts = torch.zeros_like(tables.lengths)  # by row, after all its images

    def add(self, new_requests: list[NewRequest]) -> None:
        changed = [each for each in new_requests if each.images or each.row in self._rows]
        for request in changed:
            self._rows.pop(request.row, None)
            if request.images:
                self._rows[request.row] = _RowImages(request)
        if changed and self._rope_columns is not None:
            rows = np.array([request.row for request in changed], np.int64)
            shifts = [self._rows[row].shifts[-1] if row in self._rows else 0 for row in rows]
            on_device = to_device(np.array(shifts, np.int32), self._device)
            self._shifts.put_(to_device(rows, self._device), on_device)

    def stage(self, num_decoding: int, chunks: Sequence[Chunk]) -> None:
        """Before each step that has chunks."""
        found, first = [], num_decoding
        for chunk in chunks:
            images = self._rows.get(chunk.row)
            if images and chunk.start < images.spans[-1].end:
                found.append((chunk, images, first))
            first += chunk.count
        count = max(self._num_staged, first if found else 0)
        self._num_staged = first if found else 0
        if count:
            staged = self._text[:count].copy()
            for chunk, images, first in found:
                self._describe(chunk, images, staged[first : first + chunk.count])
            upload(self._staged[:count], staged)

    def apply(self, batch: ForwardBatch, has_chunks: bool) -> None:
        """On the device, and so in the graphs. A step that only decodes needs no features."""
        staged = self._staged[: len(batch.rows)]
        if has_chunks:
            slots = staged[:, 0]
            features = self.encoder.features.index_select(0, slots)
            batch.images = ImageFeatures(slots != self._no_image, features)
        if self._rope_columns is not None:
            positions = batch.positions + self._shifts.index_select(0, batch.rows)
            if has_chunks:
                positions = positions[:, None] + staged.index_select(1, self._rope_columns)
                positions.clamp_(min=0)  # a graph may be captured over padding, with old offsets
            batch.rope_positions = positions

    def _describe(self, chunk: Chunk, images: _RowImages, staged: np.ndarray) -> None:
        start, end = chunk.start, chunk.start + chunk.count
        for span in images.spans:
            if start < span.end and span.start < end:
                is_image = images.token_ids[span.start : span.end] == self._image_token_id
                places = is_image.nonzero()[0] + span.start - start
                inside = (places >= 0) & (places < chunk.count)
                staged[places[inside], 0] = self.encoder.slots[span.digest][inside]
        if self._rope_columns is not None:
            staged[:, 1:] = images.rope_offsets(start, end).T


def _interleaved_axes(sections: Sequence[int], pairs: int) -> list[int]:
    """Pairs take turns at time, row and column. Time has those beyond the others' shares."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
