"""LoRA on the device: a fixed number of slots, which any mix of rows reads from one graph.

Each linear layer stacks the A matrices of all slots, and likewise the B matrices. Slots count from
1, and a token of slot 0 has no adapter.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from ..protocol.adapters import WriteAdapter
from ..protocol.settings import EngineConfig
from ..protocol.steps import NewRequest
from .quantization.formats import StoredMatrix
from .rows import RowTables
from .transfer import to_device

_RANK_UNIT = 16  # the depth of a tensor core's product


class LoraLinear(NamedTuple):
    """The slots of one `Linear`, whose outputs are those of its projections, side by side."""

    a: torch.Tensor  # [projections, slots, rank, inputs]
    b: torch.Tensor  # [outputs, slots, rank]
    heights: tuple[int, ...]  # each projection's outputs
    arrivals: torch.Tensor  # int32 zeros, which the kernel counts in

    def add_to(self, out: torch.Tensor, x: torch.Tensor, slots: torch.Tensor) -> None:
        """In plain torch."""
        for slot in set(slots.tolist()) - {0}:
            (tokens,) = (slots == slot).nonzero(as_tuple=True)
            pairs = zip(self.a[:, slot - 1], self.b[:, slot - 1].split(self.heights), strict=True)
            out[tokens] += torch.cat([x[tokens] @ a.T @ b.T for a, b in pairs], 1)


class _Place(NamedTuple):
    """Where this rank keeps its part of a module's matrices."""

    a: torch.Tensor  # [slots, rank, this rank's inputs]
    b: torch.Tensor  # [this rank's outputs, slots, rank]
    inputs: slice
    outputs: slice


class LoraSlots:
    def __init__(self, config: EngineConfig, tables: RowTables, dtype: torch.dtype) -> None:
        assert config.max_loras and config.max_lora_rank
        self.modules: dict[str, tuple[int, int]] = {}  # see `ModelSpec.lora_modules`
        self._shape = config.max_loras, -(-config.max_lora_rank // _RANK_UNIT) * _RANK_UNIT
        self._dtype, self._device = dtype, tables.device
        self._arrivals = tables.lengths.new_zeros(config.max_num_batched_tokens + config.table_rows)
        self._row_slots = torch.zeros_like(tables.lengths)
        self._layers: list[LoraLinear] = []
        self._places = defaultdict[str, list[_Place]](list)

    def add_layer(self, matrices: list[StoredMatrix], inputs: slice) -> LoraLinear:
        """A fused module, or one that gives both keys and values, is in `matrices` repeatedly."""
        heights = tuple(each.rows.stop - each.rows.start for each in matrices)
        shape, depth = self._shape, inputs.stop - inputs.start
        a, b = (
            torch.zeros(size, dtype=self._dtype, device=self._device)
            for size in ((len(matrices), *shape, depth), (sum(heights), *shape))
        )
        for i, (matrix, rows) in enumerate(zip(matrices, b.split(heights), strict=True)):
            module = matrix.name.removesuffix(".weight")
            self.modules[module] = matrix.shape[0], matrix.shape[1]
            self._places[module].append(_Place(a[i], rows, inputs, matrix.rows))
        self._layers.append(LoraLinear(a, b, heights, self._arrivals))
        return self._layers[-1]

    def write(self, message: WriteAdapter) -> None:
        """In the stream's order, so after the steps that have read the slot's last adapter."""
        slot = message.slot - 1
        for layer in self._layers if message.is_first else ():
            layer.a[:, slot] = 0
            layer.b[:, slot] = 0
        for each in message.matrices:
            rank = len(each.a)
            for place in self._places[each.module]:
                place.a[slot, :rank] = to_device(each.a[:, place.inputs], self._device)
                place.b[:, slot, :rank] = to_device(each.b[place.outputs], self._device)

    def add_rows(self, new_requests: list[NewRequest]) -> None:
        rows = np.array([request.row for request in new_requests], np.int64)
        slots = np.array([request.adapter_slot for request in new_requests], np.int32)
        self._row_slots.put_(to_device(rows, self._device), to_device(slots, self._device))

    def slots_of(self, rows: torch.Tensor) -> torch.Tensor:
        return self._row_slots.index_select(0, rows)
