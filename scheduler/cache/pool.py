"""The pool of KV pages. The prefix cache lives in those that no request holds.

The device runs steps in order. So a page may be given out again, or be shared with another
request, as soon as the last step that writes it has been scheduled.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .host import HostCache


class Block:
    """The pages that hold `block_size` tokens for one kind of layer: one for each page table."""

    __slots__ = ("evict_first", "holders", "key", "pages")

    def __init__(self, pages: list[int], evict_first: bool) -> None:
        self.pages = pages
        self.holders = 1
        self.key: bytes | None = None  # in the prefix cache
        self.evict_first = evict_first  # a hit on it is unlikely


class PagePool:
    """Pages 1 to `size`. Each is free, or in a block. An idle block is cached, and evictable."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.flushes = 0  # so far
        self._free = list(range(size, 0, -1))
        self._cached: dict[bytes, Block] = {}
        # By `evict_first`, each with the least recently used first.
        self._idle = OrderedDict[Block, None](), OrderedDict[Block, None]()
        self._idle_pages = 0
        self.host: HostCache | None = None

    @property
    def available(self) -> int:
        return len(self._free) + self._idle_pages

    def allocate(self, pages: int, evict_first: bool) -> Block:
        free = self._free
        while len(free) < pages:
            self._evict(next(iter(self._idle[True] or self._idle[False])))
        block = Block(free[-pages:], evict_first)
        del free[-pages:]
        return block

    def hold(self, blocks: list[Block]) -> None:
        for block in blocks:
            if not block.holders:
                del self._idle[block.evict_first][block]
                self._idle_pages -= len(block.pages)
            block.holders += 1

    def release(self, blocks: list[Block], offload: bool = True) -> None:
        host = self.host if offload else None
        for block in reversed(blocks):  # so that a prefix is evicted after what continues it
            block.holders -= 1
            if block.holders:
                continue
            if block.key is None:
                self._free += block.pages
            else:
                self._idle[block.evict_first][block] = None
                self._idle_pages += len(block.pages)
                if host and not block.evict_first:
                    host.offer(block)

    def protect(self, blocks: list[Block]) -> None:
        """A hit on these is likely: they count as just used, and no longer go first."""
        self.hold(blocks)
        for block in blocks:
            block.evict_first = False
            if self.host:
                self.host.offer(block)
        self.release(blocks)

    def lookup(self, key: bytes) -> Block | None:
        return self._cached.get(key)

    def lookup_in_any_tier(self, key: bytes) -> Block | None:
        return self._cached.get(key) or (self.host.lookup(key) if self.host else None)

    def publish(self, block: Block, key: bytes) -> None:
        """Offer a held block as a hit. It replaces an idle one with the same tokens."""
        if (older := self._cached.get(key)) and not older.holders:
            block.evict_first &= older.evict_first
            self._evict(older)
        if self._cached.setdefault(key, block) is block:
            block.key = key

    def withdraw(self, block: Block) -> None:
        """Take a held block out of the prefix cache."""
        assert block.key is not None
        del self._cached[block.key]
        block.key = None

    def flush(self) -> None:
        self.flushes += 1
        for block in [*self._idle[False], *self._idle[True]]:
            self._evict(block)
        for block in self._cached.values():
            block.key = None
        self._cached.clear()
        if self.host:
            self.host.flush()

    def _evict(self, block: Block) -> None:
        assert block.key is not None
        del self._idle[block.evict_first][block], self._cached[block.key]
        block.key = None
        self._idle_pages -= len(block.pages)
        self._free += block.pages
