"""Runs the vision tower on a step's new images, and keeps their features on the device."""

import dataclasses
import pkgutil
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace

from ...protocol.model import EncoderCost, ModelSpec
from ...protocol.settings import EngineConfig
from ...protocol.vision import EncoderWork, Pixels, VisionSpec
from ..layers.builder import Builder
from ..transfer import to_device
from .configs import MultimodalConfig
from .layers import VisionTower

_BATCH_PATCHES = 2**15  # smaller images run together, up to so many patches


class ImageEncoder:
    """The scheduler says what the cache holds. This decides only where each token's features lie.

    Every rank has the whole tower and encodes some of the images, since a tower's layers are too
    narrow to pay for an all-reduce each.
    """

    def __init__(
        self, settings: EngineConfig, spec: VisionSpec, config: MultimodalConfig, build: Builder
    ) -> None:
        assert settings.encoder_cache_tokens
        parts = dataclasses.replace(build.parts, layer_weights=0)
        tower_class = pkgutil.resolve_name(f"{__package__}.{config.tower}")
        self.tower: VisionTower = tower_class(config, dataclasses.replace(build, parts=parts))
        self._spec, self._parallel, self._device = spec, build.parallel, build.tables.device
        self._largest = min(spec.max_tokens, settings.max_model_len)
        # cuBLAS rounds by the size of a batch, so `--deterministic` runs each image alone.
        self._batch_patches = 0 if settings.deterministic else _BATCH_PATCHES
        per_token = self.tower.patches_per_token
        self._cost = EncoderCost(
            2 * parts.layer_weights * per_token, 4 * self.tower.attention_width * per_token**2
        )
        self._scale, self._shift = self._normalisation()

        capacity, layers = settings.encoder_cache_tokens, 1 + self.tower.deepstack
        # The last slot stays zero. Text tokens read it.
        self.features = build.empty(capacity + 1, layers, build.hidden.size).zero_()
        self.slots: dict[bytes, np.ndarray] = {}  # by digest: int32, one for each token
        self._is_free = np.ones(capacity, bool)

    def added_to(self, spec: ModelSpec) -> ModelSpec:
        least = self._largest if self._spec.bidirectional else 0
        caches = tuple(replace(cache, least_chunk=least) for cache in spec.caches)
        return replace(spec, caches=caches, encoder_cost=self._cost)

    def run(self, work: EncoderWork) -> None:
        for digest in work.evicted:
            self._is_free[self.slots.pop(digest)] = True
        free = self._is_free.nonzero()[0].astype(np.int32)
        for image in work.images:
            self.slots[image.digest], free = np.split(free, [image.tokens])
            self._is_free[self.slots[image.digest]] = False
        parallel, slots = self._parallel, self._slots_of(work.images)
        if parallel.size > 1:
            self.features.index_fill_(0, slots, 0)
        for batch in self._batches(work.images[parallel.rank :: parallel.size]):
            self.features.flatten(1).index_copy_(0, self._slots_of(batch), self._encode(batch))
        if parallel.size > 1:
            self.features[slots] = parallel.all_reduce(self.features[slots])

    def warm_up(self) -> None:
        """Encode the largest batch, so that its memory is reserved before the KV cache is sized."""
        tower, tile = self.tower, self._spec.tile_tokens or 1
        tokens = max(self._largest // tile, 1) * tile
        patches = np.zeros(
            (tokens * tower.patches_per_token, 3, self._spec.patch_size**2), np.uint8
        )
        count = max(-(-self._batch_patches // len(patches)), 1)
        self._encode([Pixels(b"", tokens, (1, tokens), patches)] * count)

    def _batches(self, images: Sequence[Pixels]) -> Iterator[list[Pixels]]:
        batch: list[Pixels] = []
        for image in images:
            if batch and sum(len(each.patches) for each in [*batch, image]) > self._batch_patches:
                yield batch
                batch = []
            batch.append(image)
        if batch:
            yield batch

    def _encode(self, images: Sequence[Pixels]) -> torch.Tensor:
        patches = torch.cat([to_device(image.patches, self._device) for image in images])
        return self.tower(torch.addcmul(self._shift, patches, self._scale), images)

    def _slots_of(self, images: Sequence[Pixels]) -> torch.Tensor:
        slots = np.concatenate([self.slots[image.digest] for image in images], dtype=np.int64)
        return to_device(slots, self._device)

    def _normalisation(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The image processor's rescaling and normalising, as a factor and a term by channel."""
        processor = self._spec.processor
        mean, std = np.zeros(3), np.ones(3)
        if processor["do_normalize"]:
            mean, std = mean + processor["image_mean"], std * processor["image_std"]
        factor = processor["rescale_factor"] if processor["do_rescale"] else 1
        pair = np.array([factor / std, -mean / std], np.float32)[:, :, None]
        scale, shift = to_device(pair, self._device)
        return scale, shift
