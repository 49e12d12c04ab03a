"""The pool of KV pages. The prefix cache lives in those that no request holds.

The device runs steps in order. So a page may be given out again, or be shared with another
request, as soon as the last step that writes it has been scheduled.
"""

from collections import OrderedDict


class PagePool:
    """Pages 1 to `size`. Each is free, held by requests, or idle: cached, and evictable."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, 0, -1))
        self._holders = [0] * (size + 1)
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def available_beside(self, cached: list[int]) -> int:
        """How many pages would be available if `cached` were held too."""
        return self.available - sum(page in self._idle for page in cached)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted after what continues it
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def lookup(self, page_hashes: list[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for page_hash in page_hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def publish(self, pages: list[int], page_hashes: list[bytes]) -> None:
        for page, page_hash in zip(pages, page_hashes, strict=True):
            if page_hash not in self._page_of:
                self._page_of[page_hash] = page
                self._hash_of[page] = page_hash

    def flush(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._hash_of.clear()
