"""How each kind of layer uses the pool: which blocks it needs, finds, and can let go."""

from dataclasses import dataclass, field

from ...protocol.model import WINDOW_MARGIN, CacheSpec
from .pool import Block, PagePool


@dataclass
class BlockRun:
    """Adjacent blocks of a sequence. Those before `first` were behind its window."""

    first: int = 0
    blocks: list[Block] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def between(self, start: int, stop: int) -> list[Block]:
        return self.blocks[max(start - self.first, 0) : max(stop - self.first, 0)]


class FullAttentionCache:
    """Layers that keep every token. Positions and lengths here are counted in blocks."""

    def __init__(self, spec: CacheSpec, first_table: int, pool: PagePool, block_size: int) -> None:
        self.spec, self.first_table = spec, first_table
        self._pool, self._block_size = pool, block_size
        self._key_suffix = b"%d" % first_table if first_table else b""

    def longest_hit(self, hashes: list[bytes], most: int) -> BlockRun:
        """The blocks with which a request could start from the longest prefix of at most `most`."""
        blocks = []
        for page_hash in hashes[:most]:
            if (block := self._lookup(page_hash)) is None:
                break
            blocks.append(block)
        return BlockRun(0, blocks)

    def allocate(self, count: int) -> list[Block]:
        evict_first = self.spec.window is not None
        return [self._pool.allocate(self.spec.page_tables, evict_first) for _ in range(count)]

    def publish(self, run: BlockRun, hashes: list[bytes], start: int, stop: int) -> None:
        for index, block in enumerate(run.between(start, stop), max(start, run.first)):
            self._pool.publish(block, hashes[index] + self._key_suffix)
            if self._pool.host and not block.evict_first:
                self._pool.host.offer(block)

    def release_behind(self, run: BlockRun, position: int) -> None:
        """Release the blocks that no token from `position` on can see."""

    def keep_for_hits(self, hashes: list[bytes], length: int) -> None:
        """Another request is likely to start with these `length` tokens."""

    def _lookup(self, page_hash: bytes) -> Block | None:
        return self._pool.lookup_in_any_tier(page_hash + self._key_suffix)


class SlidingWindowCache(FullAttentionCache):
    """Layers that see only a window, so a hit needs just the blocks of the window where it ends.

    A long prompt passes through far more window blocks than it ever holds. Under plain LRU they
    would flush the cache, so they are evicted first, except for the windows that `keep_for_hits`
    names.
    """

    def longest_hit(self, hashes: list[bytes], most: int) -> BlockRun:
        found: list[Block] = []  # from `end` backwards
        end = index = min(most, len(hashes))
        while index > self._first_visible(end * self._block_size):
            index -= 1
            if block := self._lookup(hashes[index]):
                found.append(block)
            else:
                found, end = [], index
        return BlockRun(index, found[::-1])

    def release_behind(self, run: BlockRun, position: int) -> None:
        if (first := self._first_visible(position - WINDOW_MARGIN)) > run.first:
            self._pool.release(run.between(0, first))
            run.first, run.blocks = first, run.between(first, run.end)

    def keep_for_hits(self, hashes: list[bytes], length: int) -> None:
        window = hashes[self._first_visible(length - WINDOW_MARGIN) : length // self._block_size]
        found = (self._pool.lookup(page_hash + self._key_suffix) for page_hash in window)
        self._pool.protect([*filter(None, found)])

    def _first_visible(self, position: int) -> int:
        """The first block that the token at `position` attends to."""
        assert self.spec.window
        return max(position + 1 - self.spec.window, 0) // self._block_size
