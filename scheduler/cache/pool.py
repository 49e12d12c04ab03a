"""KV pages, and the prefix cache that lives in the unheld ones.

The device runs steps in order. So a page can be given out again, or be offered to other
sequences, as soon as the last step that writes it has been planned.
"""

import hashlib
from collections import OrderedDict

import numpy as np


def extend_page_hashes(
    page_hashes: list[bytes], token_ids: np.ndarray, page_size: int, salt: str
) -> None:
    """Give every full page of `token_ids` a name that depends on all the tokens up to its end."""
    digest = page_hashes[-1] if page_hashes else hashlib.sha256(salt.encode()).digest()
    data = token_ids[len(page_hashes) * page_size :].tobytes()
    width = page_size * token_ids.itemsize
    for end in range(width, len(data) + 1, width):
        digest = hashlib.sha256(digest + data[end - width : end]).digest()
        page_hashes.append(digest)


class PagePool:
    """Pages 1 to `size`. Each is free, held by sequences, or idle: unheld but still cached."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, 0, -1))
        self._holders = [0] * (size + 1)
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def available_beside(self, cached: list[int]) -> int:
        """What would be available once `cached` were held."""
        return self.available - sum(page in self._idle for page in cached)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix outlives its continuations
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def lookup(self, page_hashes: list[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in page_hashes:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def publish(self, pages: list[int], page_hashes: list[bytes]) -> None:
        for page, digest in zip(pages, page_hashes, strict=True):
            if digest not in self._page_of:
                self._page_of[digest] = page
                self._digest_of[page] = digest

    def flush(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()
