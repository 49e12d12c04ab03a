"""Gives the GPU's memory away and takes it back at the same addresses, so that graphs stay valid.

What is allocated inside `kv_cache` is dropped, and comes back as zeros. All else has the tag
"weights", and is kept on the host meanwhile. So a new buffer needs no code to survive a sleep.
"""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ..protocol.control import MemoryTag
from .memory_saver import PRELOADED

_SAVER_TAGS: dict[MemoryTag, str] = {"weights": "default", "kv_cache": "kv_cache"}
# torch puts small tensors in shared segments up to this size. They may be tables, and are kept.
_SHARED_SEGMENT_BYTES = 20 << 20
_GIB = 1 << 30


class DeviceMemory:
    """On a CPU, or without sleep mode, it only keeps track of the tags."""

    def __init__(self) -> None:
        self.released: set[MemoryTag] = set()
        self._saver: Any = None
        self._kv_segments: list[torch.Tensor] = []
        self._kv_copies: dict[int, torch.Tensor] = {}  # of the shared segments, by index
        if PRELOADED in os.environ.get("LD_PRELOAD", "") and torch.cuda.is_available():
            from torch_memory_saver import torch_memory_saver

            self._saver = torch_memory_saver
            self._saver.retain_cpu_backup = True  # unpinning it would take most of a wake's time
            # The compilers that we start must not load it.
            others = [each for each in os.environ["LD_PRELOAD"].split(":") if PRELOADED not in each]
            os.environ["LD_PRELOAD"] = ":".join(others)

    @property
    def can_release(self) -> bool:
        return self._saver is not None

    @contextlib.contextmanager
    def kv_cache(self) -> Iterator[None]:
        if self._saver is None:
            yield
            return
        before = _segments()
        with self._saver.region(_SAVER_TAGS["kv_cache"]):
            yield
        self._kv_segments += [_bytes_at(*segment) for segment in _segments() - before]

    def size(self, tag: MemoryTag) -> int:
        if self._saver is None:
            return 0
        kv_bytes = sum(map(len, self._kv_segments))
        return kv_bytes if tag == "kv_cache" else torch.cuda.memory_reserved() - kv_bytes

    def set_released(self, tags: tuple[MemoryTag, ...]) -> str | None:
        """Returns why nothing was changed, if the GPU has no room for what must come back."""
        wanted = _SAVER_TAGS.keys() & tags
        if self._saver:
            # The library would end the process instead.
            needed, free = sum(map(self.size, self.released - wanted)), torch.cuda.mem_get_info()[0]
            if needed > free:
                return f"it needs {needed / _GIB:.1f} GiB of a GPU that has {free / _GIB:.1f} free"
            torch.cuda.synchronize()
            if "weights" in wanted - self.released:
                torch.cuda.empty_cache()
            for tag in wanted - self.released:
                self._release(tag)
            for tag in self.released - wanted:
                self._restore(tag)
            torch.cuda.synchronize()
        self.released = wanted
        return None

    def _release(self, tag: MemoryTag) -> None:
        if tag == "kv_cache":
            segments = enumerate(self._kv_segments)
            self._kv_copies = {i: s.cpu() for i, s in segments if len(s) <= _SHARED_SEGMENT_BYTES}
        self._saver.pause(_SAVER_TAGS[tag])

    def _restore(self, tag: MemoryTag) -> None:
        self._saver.resume(_SAVER_TAGS[tag])
        if tag == "kv_cache":
            for index, segment in enumerate(self._kv_segments):
                if index in self._kv_copies:
                    segment.copy_(self._kv_copies.pop(index))
                else:
                    segment.zero_()  # attention reads past a row's end, and must find no NaN


def _segments() -> set[tuple[int, int]]:
    return {(each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot()}


def _bytes_at(address: int, size: int) -> torch.Tensor:
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
