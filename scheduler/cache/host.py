"""The prefix cache's second tier, in the workers' host memory.

A block is stored as soon as it is cached, so evicting it never waits for a copy. It isn't held
meanwhile: if it is evicted before the workers report the copy, that copy is forgotten.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ...protocol.metrics import Meter
from ...protocol.steps import PageTransfers, TransfersDone
from .pool import Block, PagePool

_MAX_STORING = 2048  # pages on their way to the host; beyond it, blocks wait their turn


class HostBlock(Block):
    """A cached block, whose `pages` are the host's. It is held while it is being loaded."""

    __slots__ = ()


@dataclass
class _Copy:
    key: bytes
    block: Block
    host: HostBlock


class HostCache:
    def __init__(self, size: int, pool: PagePool, ranks: int, meter: Meter) -> None:
        self.size, self._pool, self._meter = size, pool, meter
        self._free = list(range(size - 1, -1, -1))
        self._cached = OrderedDict[bytes, HostBlock]()  # the least recently used first
        self._offered = OrderedDict[Block, None]()
        self._storing: dict[bytes, _Copy] = {}
        self._stores = deque[list[_Copy]]()  # in flight, by step
        self._stored_steps = self._storing_pages = 0
        self._loads: list[_Copy] = []  # for one request at a time
        self._kept: list[Block] = []  # the rest of that request's hit, which is held until then
        self._loads_are_sent, self._loaded_steps = False, 0
        self._done = [TransfersDone(rank, 0, 0) for rank in range(ranks)]

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / self.size

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def lookup(self, key: bytes) -> Block | None:
        return self._cached.get(key)

    def offer(self, block: Block) -> None:
        """A hit on this cached block is likely: store it, or count its copy as just used."""
        if block.key and block.key in self._cached:
            self._cached.move_to_end(block.key)
        else:
            self._offered[block] = None

    def load(self, hit: list[Block]) -> None:
        """Bring a hit's host blocks back. The pool must have room for all of it."""
        self._kept = [block for block in hit if not isinstance(block, HostBlock)]
        self._pool.hold(self._kept)
        for host in hit:
            if isinstance(host, HostBlock):
                assert host.key
                host.holders = 1
                self._cached.move_to_end(host.key)
                self._loads.append(
                    _Copy(host.key, self._pool.allocate(len(host.pages), False), host)
                )

    def take_transfers(self) -> PageTransfers | None:
        """Call it once the step is scheduled, so that nothing more is evicted before it runs."""
        loads = [] if self._loads_are_sent else self._loads
        self._loads_are_sent, stores = bool(self._loads), []
        while self._offered and self._storing_pages < _MAX_STORING:
            block, _ = self._offered.popitem(last=False)
            key, size = block.key, len(block.pages)
            if key and key not in self._cached and key not in self._storing and self._evict(size):
                host = HostBlock([self._free.pop() for _ in range(size)], False)
                host.key, host.holders = key, 0
                stores.append(self._storing.setdefault(key, _Copy(key, block, host)))
                self._storing_pages += size
        if stores:
            self._stores.append(stores)
        return PageTransfers(_page_pairs(loads), _page_pairs(stores)) if loads or stores else None

    def update(self, done: TransfersDone) -> None:
        """A copy is complete once every rank has made it."""
        self._done[done.rank] = done
        while self._stored_steps < min(each.stores for each in self._done):
            self._stored_steps += 1
            for copy in self._stores.popleft():
                self._finish_store(copy)
        if self._loaded_steps < min(each.loads for each in self._done):
            self._loaded_steps += 1
            self._finish_loads()

    def flush(self) -> None:
        """Copies in flight are forgotten too, when they are reported."""
        for host in self._cached.values():
            host.key = None
            if not host.holders:
                self._free += host.pages
        self._cached.clear()

    def _finish_store(self, copy: _Copy) -> None:
        del self._storing[copy.key]
        self._storing_pages -= len(copy.host.pages)
        if copy.block.key == copy.key:
            self._cached[copy.key] = copy.host
            self._meter.add("host_cache_stored_pages_total", len(copy.host.pages))
        else:
            self._free += copy.host.pages

    def _finish_loads(self) -> None:
        for copy in self._loads:
            copy.host.holders = 0
            if copy.host.key:
                self._pool.publish(copy.block, copy.key)
                self._meter.add("host_cache_loaded_pages_total", len(copy.host.pages))
            else:
                self._free += copy.host.pages
        self._pool.release(self._kept + [copy.block for copy in self._loads])
        self._loads, self._kept, self._loads_are_sent = [], [], False

    def _evict(self, pages: int) -> bool:
        """Make so many pages free, if it can."""
        while len(self._free) < pages:
            host = next((each for each in self._cached.values() if not each.holders), None)
            if host is None:
                return False
            assert host.key
            del self._cached[host.key]
            self._free += host.pages
        return True


def _page_pairs(copies: list[_Copy]) -> np.ndarray:
    pairs = (zip(copy.block.pages, copy.host.pages, strict=True) for copy in copies)
    return np.array([*chain(*pairs)], np.int32).reshape(-1, 2)
