"""This worker's place in its tensor-parallel group, and the collectives among the ranks."""

from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from ..protocol.collectives import join_gloo, join_nccl
from ..protocol.control import ProcessConfig


class Parallel:
    """All ranks must make the same calls in the same order. The backend "auto" means one rank."""

    def __init__(self, process_config: ProcessConfig, backend: str) -> None:
        self.rank, self.size = 0, 1
        self.connected = backend != "auto"
        if self.connected:
            self.rank, self.size = process_config.rank, process_config.settings.tensor_parallel_size
            self._host: Any = join_gloo(process_config, "ranks", self.rank, self.size)
            self._device: Any = self._host
        if backend == "nccl":
            self._device = join_nccl(process_config, self.rank, self.size)

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        """In place. Every rank gets the same bits."""
        if self.connected:
            self._device.allreduce([part]).wait()
        return part

    def all_gather(self, columns: torch.Tensor) -> torch.Tensor:
        """The ranks' columns side by side. Each must give equally many."""
        parts = columns.new_empty(self.size, *columns.shape)
        self._device.allgather([list(parts)], [columns]).wait()
        return parts.transpose(0, 1).flatten(1)

    def all_reduce_any(self, flags: np.ndarray) -> None:
        """In place: a flag that any rank has set is set on all."""
        if self.connected:
            self._host.allreduce(torch.from_numpy(flags.view(np.uint8)), ReduceOp.MAX).wait()

    def broadcast(self, values: np.ndarray) -> None:
        """In place: every rank gets the values of rank 0."""
        if self.connected:
            self._host.broadcast(torch.from_numpy(values), 0).wait()

    def all_reduce_min(self, value: int) -> int:
        values = torch.tensor([value])
        if self.connected:
            self._host.allreduce(values, ReduceOp.MIN).wait()
        return int(values)
