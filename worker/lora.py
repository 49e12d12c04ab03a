"""LoRA on the device: a fixed number of slots, which any mix of rows reads from one graph.

Each linear layer stacks the A matrices of all slots, and likewise the B matrices. One GEMM gives
every token's low-rank values for all slots. Those of other slots are zeroed, and a second GEMM
adds the update to the layer's output. So the cost grows with `--max-loras` times `--max-lora-rank`.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from ..protocol.adapters import WriteAdapter
from ..protocol.steps import NewRequest
from .quantization.formats import StoredMatrix
from .rows import RowTables
from .transfer import to_device


class LoraLinear(NamedTuple):
    """The slots of one `Linear`. Its projections' B matrices lie on a block diagonal."""

    a: torch.Tensor  # [projections, slots, rank, inputs]
    b: torch.Tensor  # [outputs, projections, slots, rank]

    def add_to(self, out: torch.Tensor, x: torch.Tensor, other_slots: torch.Tensor) -> None:
        low_rank = x @ self.a.flatten(0, 2).T
        low_rank.view(len(x), *self.a.shape[:3]).masked_fill_(other_slots[:, None, :, None], 0)
        out.addmm_(low_rank, self.b.flatten(1).T)


class _Place(NamedTuple):
    """Where this rank keeps its part of a module's matrices."""

    a: torch.Tensor  # [slots, rank, this rank's inputs]
    b: torch.Tensor  # [this rank's outputs, slots, rank]
    inputs: slice
    outputs: slice


class LoraSlots:
    def __init__(self, count: int, rank: int, tables: RowTables, dtype: torch.dtype) -> None:
        self.modules: dict[str, tuple[int, int]] = {}  # see `ModelSpec.lora_modules`
        self._shape, self._dtype, self._device = (count, rank), dtype, tables.device
        self._numbers = torch.arange(1, count + 1, dtype=torch.int32, device=tables.device)
        self._row_slots = torch.zeros_like(tables.lengths)
        self._layers: list[LoraLinear] = []
        self._places = defaultdict[str, list[_Place]](list)

    def add_layer(self, matrices: list[StoredMatrix], inputs: slice) -> LoraLinear:
        """A fused module, or one that gives both keys and values, is in `matrices` repeatedly."""
        heights = [each.rows.stop - each.rows.start for each in matrices]
        shape = len(matrices), *self._shape
        a, b = (
            torch.zeros(size, dtype=self._dtype, device=self._device)
            for size in ((*shape, inputs.stop - inputs.start), (sum(heights), *shape))
        )
        for i, (matrix, rows) in enumerate(zip(matrices, b.split(heights), strict=True)):
            module = matrix.name.removesuffix(".weight")
            self.modules[module] = matrix.shape[0], matrix.shape[1]
            self._places[module].append(_Place(a[i], rows[:, i], inputs, matrix.rows))
        self._layers.append(LoraLinear(a, b))
        return self._layers[-1]

    def write(self, message: WriteAdapter) -> None:
        """In the stream's order, so after the steps that have read the slot's last adapter."""
        slot = message.slot - 1
        for layer in self._layers if message.is_first else ():
            layer.a[:, slot] = 0
            layer.b[:, :, slot] = 0
        for each in message.matrices:
            rank = len(each.a)
            for place in self._places[each.module]:
                place.a[slot, :rank] = to_device(each.a[:, place.inputs], self._device)
                place.b[:, slot, :rank] = to_device(each.b[place.outputs], self._device)

    def add_rows(self, new_requests: list[NewRequest]) -> None:
        rows = np.array([request.row for request in new_requests], np.int64)
        slots = np.array([request.adapter_slot for request in new_requests], np.int32)
        self._row_slots.put_(to_device(rows, self._device), to_device(slots, self._device))

    def other_slots(self, rows: torch.Tensor) -> torch.Tensor:
        """bool [tokens, slots]: true for all but the slot of the token's adapter."""
        return self._row_slots[rows, None] != self._numbers
