"""One step's grammar masks, on the host and on the device."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

_FEW_MASKS = 16  # up to this many, the copy takes less time than switching streams


@dataclass(frozen=True)
class Masks:
    # int32 [masks, ceil(vocab_size / 32)] on the host, in pinned memory if there is a GPU. A set
    # bit allows its token. There are at most `max_num_seqs` masks, and they must not be overwritten
    # until the sample has been collected.
    bits: torch.Tensor
    index: np.ndarray  # int32 [rows]: the row of `bits`, which rows may share, or -1 for none
    late: np.ndarray  # bool [rows]: the mask isn't ready, so the row gets no token in this step


class DeviceMasks:
    """Masks are megabytes a step, so they are copied on a side stream, during the forward pass."""

    def __init__(self, bits: torch.Tensor) -> None:
        self.bits = bits
        self._target = functools.cache(lambda count, words: bits[:count, :words])
        self._stream = torch.Stream(bits.device) if bits.is_cuda else None
        self._arrived = torch.Event(bits.device) if bits.is_cuda else None

    def send(self, bits: torch.Tensor, count: int) -> None:
        """Overwrite the first `count` masks. The sample that last read them has been collected."""
        source, target = bits[:count], self._target(count, bits.shape[1])
        if self._stream is None or self._arrived is None or count <= _FEW_MASKS:
            target.copy_(source, non_blocking=True)
            return
        with self._stream:
            target.copy_(source, non_blocking=True)
        self._arrived.record(self._stream)
        self._arrived.wait(torch.accelerator.current_stream())
