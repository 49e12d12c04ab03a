"""The KV cache's pages in host memory, and the copies to and from it, on streams of their own.

A page is scattered over the planes of the device's cache, and contiguous on the host. So pages pass
through a small buffer on the device, and cross the bus by DMA, which takes no multiprocessor.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch

from ..protocol.errors import StartError
from ..protocol.steps import TransfersDone
from .transfer import Event, to_device

_BUFFER_BYTES = 64 << 20
_COPY_BYTES = 16 << 20  # at once, since a step's own small copies may queue behind one


class _Lane:
    """The copies of one direction, in order."""

    def __init__(self, device: torch.device) -> None:
        self.pending, self.completed = deque[Event](), 0
        self._device = device
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Its copies follow all that the steps have launched so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
            self.pending.append(Event(self._device))

    def poll(self) -> int:
        while self.pending and self.pending[0].query():
            self.pending.popleft()
            self.completed += 1
        return self.completed


class HostPages:
    def __init__(self, paged: list[torch.Tensor], count: int, rank: int) -> None:
        """`paged`: all that a page holds, as uint8 [planes, pages, bytes]."""
        wide = (each if each.shape[2] % 8 else each.view(torch.int64) for each in paged)
        self._paged = [each.transpose(0, 1) for each in wide]
        self._device, page_bytes = paged[0].device, sum(each[0].nbytes for each in self._paged)
        if count * page_bytes > (available := psutil.virtual_memory().available):
            raise StartError(
                f"--kv-offloading-size needs {count * page_bytes / 2**30:.1f} GiB for this rank, "
                f"and the host has {available / 2**30:.1f} free"
            )
        self._host = [torch.empty(count, *each.shape[1:], dtype=each.dtype) for each in self._paged]
        for host in self._host if self._device.type == "cuda" else ():
            # Not `pin_memory`, which rounds the size up to a power of two.
            if error := int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)):
                raise StartError(f"--kv-offloading-size: CUDA can't pin the memory (error {error})")
        self._buffer_pages = max(_BUFFER_BYTES // page_bytes, 1)
        self._copy_pages = max(_COPY_BYTES // page_bytes, 1)
        self._loads, self._stores = _Lane(self._device), _Lane(self._device)
        self._reported = TransfersDone(rank, 0, 0)

    @property
    def is_busy(self) -> bool:
        return bool(self._loads.pending or self._stores.pending)

    def load(self, pairs: np.ndarray) -> None:
        with self._loads.batch():
            for paged, pages, runs in self._pieces(pairs):
                buffer = paged.new_empty(len(pages), *paged.shape[1:])
                for part, host in runs:
                    buffer[part].copy_(host, non_blocking=True)
                paged.index_copy_(0, pages, buffer)

    def store(self, pairs: np.ndarray) -> None:
        with self._stores.batch():
            for paged, pages, runs in self._pieces(pairs):
                buffer = paged.index_select(0, pages)
                for part, host in runs:
                    host.copy_(buffer[part], non_blocking=True)

    def report(self, send: Callable[[TransfersDone], None]) -> None:
        """Tell the scheduler, if more copies are complete."""
        done = TransfersDone(self._reported.rank, self._loads.poll(), self._stores.poll())
        if done != self._reported:
            self._reported = done
            send(done)

    def _pieces(
        self, pairs: np.ndarray
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[tuple[slice, torch.Tensor]]]]:
        """For each buffer's worth: the device's pages, and their runs of adjacent host pages."""
        pages, host_pages = pairs[pairs[:, 1].argsort()].astype(np.int64).T
        pages_on_device = to_device(pages, self._device)
        for first in range(0, len(pairs), self._buffer_pages):
            piece = slice(first, first + self._buffer_pages)
            places = host_pages[piece]
            is_start = (np.diff(places, prepend=-2) != 1) | (places % self._copy_pages == 0)
            starts = is_start.nonzero()[0].tolist()
            bounds = [*zip(starts, [*starts[1:], len(places)], strict=True)]
            for paged, host in zip(self._paged, self._host, strict=True):
                runs = [(slice(a, b), host[places[a] : places[a] + b - a]) for a, b in bounds]
                yield paged, pages_on_device[piece], runs
