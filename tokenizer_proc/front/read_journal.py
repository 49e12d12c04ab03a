"""Tells a front which bodies its predecessor was reading when it died or hung.

A client's connection ends with its front, but the client may well send the same body again. It is
then read in a helper process, where a crash harms no other request.
"""

import mmap
import os
import zlib
from collections.abc import Callable

from .bodies import Value

_REMEMBERED = 256


class ReadJournal:
    """A mapped file of fingerprints: one for each read in progress, and then the suspects'."""

    def __init__(self, path: str, concurrent_reads: int) -> None:
        size = 8 * (concurrent_reads + _REMEMBERED)
        with open(path, "a+b") as file:
            os.truncate(file.fileno(), size)
            self._slots = memoryview(mmap.mmap(file.fileno(), size)).cast("Q")
        suspects = list(dict.fromkeys(filter(None, self._slots)))[:_REMEMBERED]
        for slot in range(len(self._slots)):
            self._slots[slot] = 0
        for slot, fingerprint in enumerate(suspects, concurrent_reads):
            self._slots[slot] = fingerprint
        self._suspects = frozenset(suspects)
        self._free = list(range(concurrent_reads))

    def suspects(self, data: bytes) -> bool:
        return bool(self._suspects) and _fingerprint(data) in self._suspects

    def record(self, data: bytes, read: Callable[[], Value]) -> Value:
        """Call `read`, from any thread."""
        slot = self._free.pop()
        self._slots[slot] = _fingerprint(data)
        try:
            return read()
        finally:
            self._slots[slot] = 0
            self._free.append(slot)


def _fingerprint(data: bytes) -> int:
    """A collision only costs a read in a helper."""
    return len(data) << 32 | zlib.crc32(data)
