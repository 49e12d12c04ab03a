"""The memory of the paged KV cache. The scheduler decides what each page holds.

All pages have the same size, so layers of all kinds draw on one pool. A page is a few planes, each
as wide as the widest layer's keys; narrower layers share a plane side by side. Where every layer is
of one kind, a page has a plane for each, and a row has one page table. Otherwise a page is as large
as the kind with the fewest planes needs, and another kind spreads its layers over several pages,
with a page table for each. Recurrent layers' states fill whole pages too.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..protocol.model import CacheSpec, RoutingSpec, StateSpec
from ..protocol.steps import StateChanges
from .rows import RowTables
from .state_cache import StateCache
from .transfer import to_device


class AttentionSpec(NamedTuple):
    """One rank's share of an attention layer. Layers with equal specs share a back end."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens each one sees, itself included
    soft_cap: float | None = None
    has_sinks: bool = False
    shares_kv: bool = False  # it reads an earlier layer's cache, and writes none
    bidirectional: bool = False  # it heeds `Chunk.bidirectional`


@dataclass
class LayerCache:
    spec: AttentionSpec
    backend_index: int  # into `KVCache.specs` and `ForwardBatch.attention`
    owner: "LayerCache | None"  # the layer whose keys and values it reads, if not its own
    page_table: int = 0  # into `RowTables.pages` and `ForwardBatch.slots`
    plane: int = 0
    column: int = 0  # where in its plane it starts
    # In an FP8 cache, keys and values are stored divided by these two. The queries carry the first.
    scales: torch.Tensor | None = None
    # [2, slots, kv_heads, head_dim]: keys and values. Slots are a plane's width apart.
    tensor: torch.Tensor = field(init=False)

    @property
    def width(self) -> int:
        return self.spec.kv_heads * self.spec.head_dim


class KVCache:
    def __init__(self, tables: RowTables, dtype: torch.dtype, states: StateCache) -> None:
        self.states = states
        self._tables, self._dtype, self.is_fp8 = tables, dtype, dtype.itemsize == 1
        self._layers: list[LayerCache] = []
        self.specs: list[AttentionSpec] = []  # the distinct ones
        self.routing: RoutingSpec | None = None
        # With `routing`: [slots, layers, top_k]. It is paged as the KV is, so prefix hits have it.
        self.routed_experts: torch.Tensor | None = None

    def add_layer(self, spec: AttentionSpec, owner: LayerCache | None) -> LayerCache:
        if spec not in self.specs:
            self.specs.append(spec)
        self._layers.append(layer := LayerCache(spec, self.specs.index(spec), owner))
        if self.is_fp8:
            layer.scales = owner.scales if owner else torch.ones(2, device=self._tables.device)
        return layer

    def lay_out(self, frees_windows: bool) -> tuple[CacheSpec, ...]:
        """Place the layers, once all are added. The kind without a window comes first."""
        kinds: dict[int | None, list[LayerCache]] = {}
        for layer in self._layers:
            if layer.owner is None:
                kinds.setdefault(layer.spec.window if frees_windows else None, []).append(layer)
        self._plane_width = max(layer.width for layer in self._layers)
        planes = {window: self._pack(layers) for window, layers in kinds.items()}
        self._planes = min(planes.values())
        specs: list[CacheSpec] = []
        for window in sorted(kinds, key=lambda window: window or 0):
            first_table = sum(spec.page_tables for spec in specs)
            for layer in kinds[window]:
                table, layer.plane = divmod(layer.plane, self._planes)
                layer.page_table = first_table + table
            specs.append(CacheSpec(window, -(-planes[window] // self._planes)))
        for layer in self._layers:
            if owner := layer.owner:
                layer.page_table, layer.plane = owner.page_table, owner.plane
                layer.column = owner.column
        return tuple(specs)

    def lay_out_states(self) -> StateSpec | None:
        """Call it after `lay_out`. It also allocates page 0, which is all that warm-up needs."""
        self.allocate(0)
        return self.states.lay_out() if self.states.layers else None

    def page_tables_of(self, spec: AttentionSpec) -> set[int]:
        return {layer.page_table for layer in self._layers if layer.spec == spec}

    @property
    def flops_per_pair(self) -> int:
        return sum(4 * layer.spec.heads * layer.spec.head_dim for layer in self._layers)

    @property
    def bytes_per_page(self) -> int:
        size, routed = self._tables.page_size, self.routed_experts
        return self._memory[:, :, :size].nbytes + (0 if routed is None else routed[:size].nbytes)

    def by_page(self) -> list[torch.Tensor]:
        """All that pages hold, as uint8 [planes, pages, bytes]."""
        pages = self._memory.shape[2] // self._tables.page_size
        parts = [self._memory.flatten(0, 1)]
        parts += [] if self.routed_experts is None else [self.routed_experts[None]]
        return [part.view(torch.uint8).view(len(part), pages, -1) for part in parts]

    def allocate(self, pages: int) -> None:
        """Make pages 1 to `pages`, and page 0, which takes the writes of padding tokens."""
        device = self._tables.device
        size = (self._planes, 2, (pages + 1) * self._tables.page_size, self._plane_width)
        # A CPU pays only for the pages that it touches, and its attention reads no others.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        self._memory = allocate(size, dtype=self._dtype, device=device)
        self.states.use(self._memory.view(torch.uint8).view(2 * self._planes, pages + 1, -1))
        for layer in self._layers:
            columns = self._memory[layer.plane, :, :, layer.column : layer.column + layer.width]
            layer.tensor = columns.unflatten(2, (layer.spec.kv_heads, -1))
        if routing := self.routing:
            dtype = torch.uint8 if routing.dtype == "uint8" else torch.int16
            shape = size[2], routing.layers, routing.top_k
            self.routed_experts = torch.zeros(shape, dtype=dtype, device=device)

    def store_routed_experts(self, slots: torch.Tensor, by_layer: dict[int, torch.Tensor]) -> None:
        assert self.routed_experts is not None
        dense = torch.zeros_like(next(iter(by_layer.values())))
        ids = [by_layer.get(layer, dense) for layer in range(self.routed_experts.shape[1])]
        self.routed_experts[slots] = torch.stack(ids, 1).to(self.routed_experts.dtype)

    def copy_pages(self, copies: list[tuple[int, int]], states: StateChanges | None = None) -> None:
        """A page that one kind of copy reads may already be the other kind's target."""
        sources, targets = to_device(np.array(copies, np.int64).T, self._tables.device)
        paged = self._memory.view(torch.uint8).unflatten(2, (-1, self._tables.page_size))
        contents = paged[:, :, sources]
        if states:
            self.states.copy(states)
        paged[:, :, targets] = contents
        if self.routed_experts is not None:
            paged = self.routed_experts.unflatten(0, (-1, self._tables.page_size))
            paged[targets] = paged[sources]

    def move(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copy tokens between slots, [page tables, tokens]. All are read before any is written."""
        memory = self._memory.view(torch.int32)
        memory[:, :, targets.flatten()] = memory[:, :, sources.flatten()]
        if self.routed_experts is not None:
            self.routed_experts[targets[0]] = self.routed_experts[sources[0]]

    def _pack(self, layers: list[LayerCache]) -> int:
        """Give the layers of one kind their planes and columns. Returns how many planes."""
        plane = column = 0
        for layer in layers:
            if column + layer.width > self._plane_width:
                plane, column = plane + 1, 0
            layer.plane, layer.column = plane, column
            column += layer.width
        return plane + 1
