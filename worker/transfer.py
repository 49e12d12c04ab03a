"""Copies between host and device that never wait for the device."""

import numpy as np
import torch

# CUDA copies up to this much pageable memory without waiting, which is quicker than pinning it.
_INLINE_BYTES = 64 << 10


def pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    # torch keeps a pinned block from reuse until the copies out of it are done.
    dtype = getattr(torch, array.dtype.name)
    host = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    host.numpy()[...] = array
    return host


def _source(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return pinned(array, device) if array.nbytes > _INLINE_BYTES else torch.from_numpy(array.copy())


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return _source(array, device).to(device, non_blocking=True)


def upload(target: torch.Tensor, array: np.ndarray) -> None:
    """Overwrite `target`, whose address a graph may have captured."""
    target.copy_(_source(array, target.device), non_blocking=True)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, valid once an `Event` made after this call has completed."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)


class Event:
    """A CUDA event, recorded now. On a CPU it is complete at once."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.Event(device) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def query(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
