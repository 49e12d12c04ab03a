"""Writes tensors to safetensors files as their bytes arrive. The library needs whole tensors."""

import contextlib
import json
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch

from ...protocol.transfers import DTYPES, SentTensor

_THREADS = 8  # a thread fills the page cache more slowly than a GPU delivers
_MAX_PENDING_BYTES = 1 << 30


class TensorFiles:
    """Use it in a `with` block, whose exit waits for the writes. It raises no `OSError`."""

    def __init__(self, tensors: list[SentTensor], files: dict[str, tuple[int, int]]) -> None:
        self.problem: str | None = None
        self._places: dict[int, tuple[str, int]] = {}  # by tensor: its file and its offset there
        self._threads = ThreadPoolExecutor(_THREADS)
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._pending_bytes = 0
        for path, (first, end) in files.items():
            # The widest elements go first, so that every tensor is aligned.
            order = sorted(range(first, end), key=lambda i: -DTYPES[tensors[i].dtype][1])
            header, offsets = _header([tensors[i] for i in order])
            self._places |= {i: (path, at) for i, at in zip(order, offsets, strict=True)}
            self._write(path, 0, memoryview(header))

    def write(self, tensor: int, start: int, data: torch.Tensor) -> None:
        """`data` is bytes of that tensor. Those of another receiver's files are skipped."""
        if tensor not in self._places or self.problem:
            return
        while self._pending and self._pending_bytes + len(data) > _MAX_PENDING_BYTES:
            self._wait_for_oldest()
        if data.is_cuda:
            data = torch.empty(len(data), dtype=torch.uint8, pin_memory=True).copy_(data)
        path, offset = self._places[tensor]
        written = self._threads.submit(self._write, path, offset + start, data.numpy().data)
        self._pending.append((written, len(data)))
        self._pending_bytes += len(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._pending:
            self._wait_for_oldest()
        self._threads.shutdown()

    def _wait_for_oldest(self) -> None:
        written, size = self._pending.popleft()
        written.result()
        self._pending_bytes -= size

    def _write(self, path: str, offset: int, data: memoryview) -> None:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, file := os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
                while data:
                    count = os.pwrite(file, data, offset)
                    data, offset = data[count:], offset + count
        except OSError as error:
            self.problem = f"they can't be written to --weight-transfer-dir: {error.strerror}"


def _header(tensors: list[SentTensor]) -> tuple[bytes, list[int]]:
    """Also returns where in the file each tensor starts."""
    entries, starts, end = {}, [], 0
    for tensor in tensors:
        starts.append(end)
        end += tensor.nbytes
        entries[tensor.name] = {
            "dtype": DTYPES[tensor.dtype][0],
            "shape": tensor.shape,
            "data_offsets": [starts[-1], end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [8 + len(text) + at for at in starts]
