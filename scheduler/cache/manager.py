"""Which pages each row holds, and which of them the prefix cache offers to others."""

from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...protocol.model import ModelSpec
from ...protocol.settings import EngineConfig
from ..request import Request
from ..step_builder import StepBuilder
from .hashes import PageHashes
from .pool import PagePool


class Prefix(NamedTuple):
    """KV that exists already, which a request starts from: a cache hit, or a parent beam's."""

    length: int  # in tokens. If it ends inside a page, that page is copied
    pages: list[int]


@dataclass
class _RowPages:
    pages: list[int]
    hashes: PageHashes
    num_computed: int  # tokens whose KV was found, or has been scheduled as prefill


class CacheManager:
    """The only owner of pages and hashes. It tells the workers of each change to a page table."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, changes: StepBuilder) -> None:
        self._page_size = config.block_size
        self._caches_prefixes = config.enable_prefix_caching
        self._rope_switch_length = spec.rope_switch_length or config.max_model_len
        self._changes = changes
        self._rows: dict[int, _RowPages] = {}
        self._hashes = WeakKeyDictionary[Request, PageHashes]()  # kept while a request waits
        self.pool = PagePool(config.kv_cache_tokens // self._page_size)
        self.capacity = np.zeros(config.max_num_seqs, np.int32)  # by row: tokens its pages hold

    def num_computed(self, row: int) -> int:
        return self._rows[row].num_computed

    def find_prefix(self, request: Request) -> Prefix | None:
        """The request's longest cache hit, or None if there are too few pages for the rest."""
        size, hashes = self._page_size, self._hashes_of(request)
        if self._caches_prefixes:
            hashes.extend(request.token_ids, size)
        cached = self.pool.lookup(hashes.hashes[: request.reusable_tokens // size])
        needed = -(-len(request.token_ids) // size) - len(cached)
        # One spare page for each running row, or the request would be preempted at once.
        fits = needed + len(self._rows) <= self.pool.available_beside(cached)
        return Prefix(len(cached) * size, cached) if fits else None

    def add(self, row: int, request: Request, prefix: Prefix) -> None:
        """Give the row the prefix's pages, and new ones for the rest of its known tokens."""
        shared = prefix.pages[: prefix.length // self._page_size]
        self.pool.hold(shared)
        state = self._rows[row] = _RowPages(shared, self._hashes_of(request), prefix.length)
        self._changes.add_pages(row, 0, shared)
        self.capacity[row] = (count := len(shared)) * self._page_size
        allocated = self.extend(row, len(request.token_ids))
        assert allocated
        if prefix.length % self._page_size:
            self._changes.copy_page(row, prefix.pages[count], state.pages[count])

    def extend(self, row: int, length: int) -> bool:
        """Make the row's pages hold `length` tokens. False, with no change, if too few are free."""
        pages = self._rows[row].pages
        count = -(-length // self._page_size) - len(pages)
        if count > self.pool.available:
            return False
        new = [self.pool.allocate() for _ in range(count)]
        self._changes.add_pages(row, len(pages), new)
        pages += new
        self.capacity[row] = len(pages) * self._page_size
        return True

    def has_room_for(self, extra_tokens: np.ndarray) -> bool:
        """Whether rows could surely grow by these counts, beyond the token that they decode."""
        return bool((extra_tokens // self._page_size + 2).sum() <= self.pool.available)

    def mark_computed(self, row: int, length: int) -> None:
        """The KV of the row's first `length` tokens is scheduled, so others may now share it."""
        state = self._rows[row]
        full = slice(state.num_computed // self._page_size, length // self._page_size)
        state.num_computed = length
        if self._caches_prefixes:
            self.pool.publish(state.pages[full], state.hashes.hashes[full])

    def remove(self, row: int, decoded: np.ndarray | None) -> None:
        """Release the row's pages. `decoded`: all its committed tokens, if its prefill is over."""
        state = self._rows[row]
        if self._caches_prefixes and decoded is not None and len(decoded) - 1 > state.num_computed:
            state.hashes.extend(decoded, self._page_size)
            self.mark_computed(row, len(decoded) - 1)  # the last token has no KV yet
        self.pool.release(self._rows.pop(row).pages)

    def pin(self, row: int, length: int) -> Prefix:
        """Keep the row's first `length` tokens for its forks, even once it is removed."""
        prefix = Prefix(length, list(self._rows[row].pages))
        self.pool.hold(prefix.pages)
        return prefix

    def unpin(self, prefix: Prefix) -> None:
        self.pool.release(prefix.pages)

    def can_fork(self, prefix: Prefix) -> bool:
        return self.pool.available > 0 and prefix.length != self._rope_switch_length

    def inherit_hashes(self, child: Request, parent: Request) -> None:
        """For a request that continues another, so that it need not hash their shared pages."""
        hashes = self._hashes[parent]
        self._hashes[child] = replace(hashes, hashes=list(hashes.hashes))

    def _hashes_of(self, request: Request) -> PageHashes:
        long_rope = len(request.token_ids) > self._rope_switch_length
        hashes = self._hashes.get(request)
        if hashes is None or hashes.long_rope != long_rope:
            hashes = self._hashes[request] = PageHashes(request.sequence.cache_salt, long_rope)
        return hashes
