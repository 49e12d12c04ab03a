"""The memory of the recurrent states. The scheduler decides which pages each state has.

A token can't be taken back out of a recurrent matrix. So the matrices lag: they stand at the start
of the tile that holds the row's last token, and the inputs from there on are kept in a ring, by
position. Like KV, those can be written twice, or overwritten. Late masks and rejected drafts then
need no rollback, and the matrices are written only once a tile.

A state's bytes run through its pages' fragments, the parts of a page that are contiguous. They are
the matrices' position, and then each layer's matrices and ring. A copy of the pages is thus whole.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..protocol.model import StateSpec
from ..protocol.steps import CHECKPOINTS_PER_CHUNK, StateChanges
from .rows import RowTables
from .transfer import to_device

TILE = 16  # tokens
ALIGNMENT = 512  # bytes, of a state's parts


class DeltaSpec(NamedTuple):
    """One rank's share of a gated delta layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_size(self) -> int:
        return 2 * self.key_size + self.value_size


class EntryParts(NamedTuple):
    """Where the parts of a ring's entry start, in bytes. The convolution's inputs come first."""

    convolved: int  # keys and values; a CPU computes them again instead
    gates: int  # the inputs of the write gates, and then of the decay gates
    updates: int = 0  # only with `keeps_updates`, like the next
    sums: int = 0  # float32: log decays, summed from the tile's start


class StateCache:
    def __init__(
        self, tables: RowTables, dtype: torch.dtype, max_draft_tokens: int, keeps_updates: bool
    ) -> None:
        """`keeps_updates` allows the kernels for steps in which each row has one token."""
        assert not (keeps_updates and max_draft_tokens)
        self.tables, self.dtype, self.max_draft_tokens = tables, dtype, max_draft_tokens
        self.keeps_updates, self.layers = keeps_updates, 0

    def add_layer(self, spec: DeltaSpec) -> int:
        """Returns where in a state the layer's matrices start. Its ring follows them."""
        assert not self.layers or spec == self.spec
        self.spec: DeltaSpec = spec
        # float32 [value heads, value_dim, key_dim]
        self.matrix_bytes = _aligned(4 * spec.value_size * spec.key_dim)
        self.ring_length = spec.conv_width - 1 + TILE + self.max_draft_tokens
        sizes = [spec.conv_size, spec.key_size + spec.value_size, 2 * spec.value_heads]
        sizes = [size * self.dtype.itemsize for size in sizes]
        if self.keeps_updates:
            sizes += [spec.value_size * self.dtype.itemsize, 4 * spec.value_heads]
        *starts, self.entry_bytes = itertools.accumulate(map(_aligned, sizes))
        self.entry_parts = EntryParts(*starts)
        self.layers += 1
        return self._layer_start(self.layers - 1)

    def lay_out(self) -> StateSpec:
        """Call it once all layers are added, and after a first `use`, with any number of pages."""
        pages = -(-self._layer_start(self.layers) // self.memory[:, 0].numel())
        rows, checkpoints = self.tables.lengths, CHECKPOINTS_PER_CHUNK
        # [1 + checkpoints, rows, pages]: each row's state, and where its chunk's checkpoints go.
        self.pages = rows.new_zeros(1 + checkpoints, len(rows), pages)
        # The position of each of those checkpoints, or -1. The chunk that takes one resets it.
        self.checkpoint_positions = rows.new_full(self.pages.shape[:2], -1)
        return StateSpec(pages, TILE)

    def use(self, memory: torch.Tensor) -> None:
        """`memory` is uint8 [fragments of a page, pages, bytes of a fragment]."""
        self.memory = memory
        self.line_bytes = math.gcd(memory.shape[2], ALIGNMENT)  # a line lies in one fragment

    def assign(self, changes: StateChanges) -> None:
        if len(changes.assigned):
            assigned = to_device(changes.assigned, self.tables.device)
            rows, numbers, positions = assigned[:, :3].T
            self.pages[numbers, rows] = assigned[:, 3:]
            self.checkpoint_positions[numbers, rows] = positions

    def copy(self, changes: StateChanges) -> None:
        for batch in _independent(changes.copies):
            sources, targets = to_device(batch.transpose(1, 0, 2), self.tables.device).flatten(1)
            if self.memory.is_cuda:
                from .kernels.state_pages import copy_pages  # a CPU may have no Triton

                copy_pages(self.memory, sources, targets)
            else:
                self.memory[:, targets] = self.memory[:, sources]

    def _layer_start(self, layer: int) -> int:
        return ALIGNMENT + layer * (self.matrix_bytes + self.ring_length * self.entry_bytes)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _independent(copies: np.ndarray) -> Iterator[np.ndarray]:
    """All copies at once; or one by one, if one writes a page that another reads or writes."""
    if len(copies):
        overlap = np.bincount(copies.ravel())[copies[:, 1]].max() > 1
        yield from copies[:, None] if overlap else [copies]
