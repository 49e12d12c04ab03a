"""This worker's place in its tensor-parallel group, and the collectives among the ranks."""

from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from ..protocol.collectives import join_gloo, join_nccl
from ..protocol.control import Assignment


class Ranks:
    """All ranks must make the same calls in the same order. With "auto", there is only one."""

    def __init__(self, assignment: Assignment, backend: str) -> None:
        self.rank, self.size = 0, 1
        self.connected = backend != "auto"
        if self.connected:
            self.rank, self.size = assignment.rank, assignment.settings.tensor_parallel_size
            self._host: Any = join_gloo(assignment, "ranks", self.rank, self.size)
            self._device: Any = self._host
        if backend == "nccl":
            self._device = join_nccl(assignment, self.rank, self.size)

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """In place. Every rank gets the same bits."""
        if self.connected:
            self._device.allreduce([part]).wait()
        return part

    def concatenate(self, columns: torch.Tensor) -> torch.Tensor:
        """Every rank's equally many columns, side by side."""
        parts = columns.new_empty(self.size, *columns.shape)
        self._device.allgather([list(parts)], [columns]).wait()
        return parts.transpose(0, 1).flatten(1)

    def share_flags(self, flags: np.ndarray) -> None:
        """In place: a flag that any rank has set is set on all."""
        if self.connected:
            self._host.allreduce(torch.from_numpy(flags.view(np.uint8)), ReduceOp.MAX).wait()

    def follow_first(self, values: np.ndarray) -> None:
        """In place: every rank gets rank 0's."""
        if self.connected:
            self._host.broadcast(torch.from_numpy(values), 0).wait()

    def least(self, value: int) -> int:
        values = torch.tensor([value])
        if self.connected:
            self._host.allreduce(values, ReduceOp.MIN).wait()
        return int(values)
