"""The memory of the paged KV cache. The scheduler decides what each page holds."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from .rows import RowTables
from .transfer import to_device


class AttentionSpec(NamedTuple):
    """One rank's share of an attention layer. Layers with equal specs share a back end."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float


@dataclass
class LayerCache:
    spec: AttentionSpec
    backend_index: int  # into `KVCache.specs` and `ForwardBatch.attention`
    tensor: torch.Tensor = field(init=False)  # [2, slots, kv_heads, head_dim]: keys, values


class KVCache:
    def __init__(self, tables: RowTables, dtype: torch.dtype) -> None:
        self._tables, self._dtype = tables, dtype
        self._layers: list[LayerCache] = []
        self.specs: list[AttentionSpec] = []  # the distinct ones

    def add_layer(self, spec: AttentionSpec) -> LayerCache:
        if spec not in self.specs:
            self.specs.append(spec)
        self._layers.append(LayerCache(spec, self.specs.index(spec)))
        return self._layers[-1]

    @property
    def flops_per_pair(self) -> int:
        return sum(4 * layer.spec.heads * layer.spec.head_dim for layer in self._layers)

    @property
    def bytes_per_token(self) -> int:
        return self._memory[:, :, 0].nbytes

    def allocate(self, pages: int) -> None:
        """Make pages 1 to `pages`, and page 0, which takes the writes of padding tokens."""
        (spec,), device = self.specs, self._tables.device
        slots = (pages + 1) * self._tables.page_size
        size = (len(self._layers), 2, slots, spec.kv_heads, spec.head_dim)
        # A CPU pays only for the pages that it touches, and its attention reads no others.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        self._memory = allocate(size, dtype=self._dtype, device=device)
        for layer, tensor in zip(self._layers, self._memory, strict=True):
            layer.tensor = tensor

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = to_device(np.array(copies, np.int64).T, self._tables.device)
        paged = self._memory.unflatten(2, (-1, self._tables.page_size))
        paged[:, :, targets] = paged[:, :, sources]
