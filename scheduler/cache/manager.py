"""Which pages each row holds, and which of them the prefix cache offers to others."""

from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...protocol.metrics import Meter
from ...protocol.model import ModelSpec
from ...protocol.settings import EngineConfig
from ..request import Request
from ..step_builder import StepBuilder
from .hashes import PageHashes
from .host import HostBlock, HostCache
from .kinds import BlockRun, FullAttentionCache, SlidingWindowCache
from .pool import Block, PagePool
from .recurrent import RecurrentStates


class Prefix(NamedTuple):
    """KV that exists already, which a request starts from: a cache hit, or a parent beam's."""

    length: int  # in tokens. If it ends inside a block, that block is copied
    runs: list[BlockRun]  # by kind of layer
    shared_length: int = 0  # how far the full layers' hit went; further, if a window was missing
    state: Block | None = None  # the recurrent layers' state at `length`
    is_pending: bool = False  # the step being scheduled writes that state, so only the next has it
    must_load: bool = False  # some of it is in host memory, so the request can't start yet

    @property
    def blocks(self) -> list[Block]:
        return [block for run in self.runs for block in run.blocks] + [*filter(None, [self.state])]


@dataclass
class _RowCache:
    runs: list[BlockRun]
    hashes: PageHashes
    num_computed: int  # tokens whose KV was found, or has been scheduled as prefill
    # Lengths at which other requests are likely to part from this one: where it parted from an
    # earlier one, and the end of its prompt.
    likely_hits: list[int]


class CacheManager:
    """The only owner of pages and hashes. It tells the workers of each change to a page table."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, changes: StepBuilder, meter: Meter
    ) -> None:
        self._block_size = size = config.block_size
        self._caches_prefixes = config.enable_prefix_caching
        self._max_chunk = config.max_num_batched_tokens
        self._rope_switch_length = spec.rope_switch_length or config.max_model_len
        self._changes = changes
        self._page_tables = spec.page_tables
        self.pool = PagePool(config.kv_cache_tokens // size * spec.page_tables)
        self.host = None
        if spec.host_pages:
            ranks = config.tensor_parallel_size
            self.host = self.pool.host = HostCache(spec.host_pages, self.pool, ranks, meter)
        self._kinds: list[FullAttentionCache] = []
        for cache in spec.caches:
            kind = SlidingWindowCache if cache.window else FullAttentionCache
            first_table = sum(each.spec.page_tables for each in self._kinds)
            self._kinds.append(kind(cache, first_table, self.pool, size))
        self.states = (
            RecurrentStates(config, spec.state, self.pool, changes) if spec.state else None
        )
        self._state_pages = spec.state.pages if spec.state else 0
        self._rows: dict[int, _RowCache] = {}
        self._just_prefilled: dict[int, int] = {}  # by row: the last position of its last chunk
        self._hashes = WeakKeyDictionary[Request, PageHashes]()  # kept while a request waits
        self._epoch = 0  # part of every hash
        self.capacity = np.zeros(config.max_num_seqs, np.int32)  # by row: tokens its pages reach

    def num_computed(self, row: int) -> int:
        return self._rows[row].num_computed

    def forget_prefixes(self) -> None:
        """For new weights. Rows that go on with their old KV publish it under keys of the past."""
        self.pool.flush()
        self._epoch += 1
        self._hashes.clear()

    def start_step(self) -> None:
        """Release what the last step's chunks left behind their windows.

        Any sooner, and another chunk of that same step could have overwritten it.
        """
        while self._just_prefilled:
            self._release_behind(*self._just_prefilled.popitem())
        if self.states:
            self.states.start_step()

    def find_prefix(self, request: Request) -> Prefix | None:
        """The request's longest cache hit, or None if there are too few pages for the rest."""
        if self.host and self.host.is_loading:  # how much room there is shows only afterwards
            return Prefix(0, [], must_load=True)
        size, length, hashes = self._block_size, len(request.token_ids), self._hashes_of(request)
        if self._caches_prefixes:
            hashes.extend(request.token_ids, size)
        runs, hit = [], request.reusable_tokens // size
        for kind in self._kinds:  # each can only shorten it, and full layers take any prefix
            runs.append(kind.longest_hit(hashes.hashes, hit))
            hit = runs[-1].end
        shared_length, checkpoint = runs[0].end * size, None
        if self.states:
            position, checkpoint = self.states.longest_hit(hashes, hit * size)
            hit = position // size
        runs = [BlockRun(run.first, run.between(0, hit)) for run in runs]

        # One spare block for each running row, or the request would be preempted at once.
        needed = len(self._rows) * self._page_tables + self._state_pages
        for kind, run in zip(self._kinds, runs, strict=True):
            # Window layers get pages chunk by chunk. Alone, a request makes do with small chunks.
            chunk = self._max_chunk // size if self._rows else 0
            blocks = min(
                kind.spec.most_blocks(length, size) + chunk, -(-length // size) - run.first
            )
            needed += kind.spec.page_tables * (blocks - sum(b.holders > 0 for b in run.blocks))
        is_pending = bool(self.states and self.states.is_unwritten(checkpoint))
        prefix = Prefix(hit * size, runs, shared_length, checkpoint, is_pending)
        if needed > self.pool.available:
            return None
        must_load = bool(self.host) and any(isinstance(each, HostBlock) for each in prefix.blocks)
        return prefix._replace(must_load=True) if must_load else prefix

    def load(self, prefix: Prefix) -> None:
        """Start to bring it back from host memory, unless another is on its way."""
        assert self.host
        if not self.host.is_loading:
            self.host.load(prefix.blocks)

    def add(self, row: int, request: Request, prefix: Prefix) -> None:
        """Give the row the prefix's blocks; and in full layers, new ones for its other tokens."""
        length, (shared, partial) = len(request.token_ids), divmod(prefix.length, self._block_size)
        runs = [BlockRun(run.first, run.between(0, shared)) for run in prefix.runs]
        likely_hits = [prefix.length, prefix.shared_length, request.prompt_len]
        self._rows[row] = _RowCache(runs, self._hashes_of(request), prefix.length, likely_hits)
        for kind, run in zip(self._kinds, runs, strict=True):
            self.pool.hold(run.blocks)
            self._announce(row, kind, run.first, run.blocks)
        if prefix.state:
            self.pool.hold([prefix.state])
        for kind, run, source in zip(self._kinds, runs, prefix.runs, strict=True):
            self._grow(row, kind, run, prefix.length if kind.spec.window else length)
            if partial:
                (old,), (new,) = source.between(shared, shared + 1), run.between(shared, shared + 1)
                for pages in zip(old.pages, new.pages, strict=True):
                    self._changes.copy_page(row, *pages)
        if self.states:
            self.states.add(row, self._rows[row].hashes, prefix.state)
            self.states.plan_checkpoints(row, request, prefix.length, prefix.shared_length)
        self.capacity[row] = min(run.end for run in runs) * self._block_size

    def extend(self, row: int, position: int, length: int) -> bool:
        """Give the row pages up to `length`, to run from `position`. False if too few are free."""
        self._release_behind(row, position)
        runs, blocks = self._rows[row].runs, -(-length // self._block_size)
        if self._pages_to_reach(runs, blocks) > self.pool.available:
            return False
        for kind, run in zip(self._kinds, runs, strict=True):
            self._grow(row, kind, run, length)
        self.capacity[row] = min(run.end for run in runs) * self._block_size
        return True

    def extend_for_chunk(self, row: int, end: int) -> int:
        """Give the row pages for a chunk up to `end`, or as far as they last. Returns how far."""
        if end > self.capacity[row]:
            state, size = self._rows[row], self._block_size
            per_block = sum(kind.spec.page_tables for kind in self._kinds if kind.spec.window)
            end = min(end, int(self.capacity[row]) + self.pool.available // per_block * size)
            self.extend(row, state.num_computed, end)
        return end

    def has_room_for(self, extra_tokens: np.ndarray) -> bool:
        """Whether rows could surely grow by these counts, beyond the token that they decode."""
        blocks = (extra_tokens // self._block_size + 2).sum()
        return bool(blocks * self._page_tables <= self.pool.available)

    def mark_computed(self, row: int, length: int) -> None:
        """The KV of the row's first `length` tokens is scheduled, so others may now share it."""
        state, size = self._rows[row], self._block_size
        start, state.num_computed = state.num_computed, length
        self._just_prefilled[row] = length - 1  # after a late mask, that token runs again
        if self._caches_prefixes:
            for kind, run in zip(self._kinds, state.runs, strict=True):
                kind.publish(run, state.hashes.hashes, start // size, length // size)
                for likely in state.likely_hits:
                    if start <= likely:
                        kind.keep_for_hits(state.hashes.hashes, likely)

    def remove(self, row: int, decoded: np.ndarray | None) -> None:
        """Release the row's pages. `decoded`: all its committed tokens, if its prefill is over."""
        state = self._rows[row]
        if self._caches_prefixes and decoded is not None and len(decoded) - 1 > state.num_computed:
            state.hashes.extend(decoded, self._block_size)
            self.mark_computed(row, len(decoded) - 1)  # the last token has no KV yet
        del self._rows[row]
        self._just_prefilled.pop(row, None)
        for run in state.runs:
            self.pool.release(run.blocks)
        # Last, so that a window stays cached for as long as the full layers' blocks before it.
        for kind in self._kinds:
            for length in sorted({state.num_computed, *state.likely_hits}, reverse=True):
                kind.keep_for_hits(state.hashes.hashes, length)
        if self.states:
            self.states.remove(row, state.num_computed)

    def pin(self, row: int, length: int) -> Prefix:
        """Keep the row's first `length` tokens for its forks, even once it is removed."""
        runs = [BlockRun(run.first, list(run.blocks)) for run in self._rows[row].runs]
        for run in runs:
            self.pool.hold(run.blocks)
        if state := self.states.block_of(row) if self.states else None:
            self.pool.hold([state])
        return Prefix(length, runs, state=state)

    def unpin(self, prefix: Prefix) -> None:
        for run in prefix.runs:
            self.pool.release(run.blocks)
        if prefix.state:
            self.pool.release([prefix.state])

    def can_fork(self, prefix: Prefix) -> bool:
        fits = self.pool.available >= self._page_tables + self._state_pages
        return fits and prefix.length != self._rope_switch_length

    def inherit_hashes(self, child: Request, parent: Request) -> None:
        """For a request that continues another, so that it need not hash their shared pages."""
        hashes = self._hashes_of(parent)
        self._hashes[child] = replace(hashes, hashes=list(hashes.hashes))

    def _release_behind(self, row: int, position: int) -> None:
        for kind, run in zip(self._kinds, self._rows[row].runs, strict=True):
            kind.release_behind(run, position)

    def _pages_to_reach(self, runs: list[BlockRun], blocks: int) -> int:
        pairs = zip(self._kinds, runs, strict=True)
        return sum(kind.spec.page_tables * max(blocks - run.end, 0) for kind, run in pairs)

    def _grow(self, row: int, kind: FullAttentionCache, run: BlockRun, length: int) -> None:
        if new := kind.allocate(-(-length // self._block_size) - run.end):
            self._announce(row, kind, run.end, new)
            run.blocks += new

    def _announce(
        self, row: int, kind: FullAttentionCache, first: int, blocks: list[Block]
    ) -> None:
        for table in range(kind.spec.page_tables):
            pages = [block.pages[table] for block in blocks]
            self._changes.add_pages(row, kind.first_table + table, first, pages)

    def _hashes_of(self, request: Request) -> PageHashes:
        long_rope = len(request.token_ids) > self._rope_switch_length
        hashes = self._hashes.get(request)
        if hashes is None or hashes.long_rope != long_rope:
            sequence = request.sequence
            hashes = PageHashes(
                f"{self._epoch}/{sequence.cache_salt}",
                sequence.adapter_serial,
                long_rope,
                sequence.images,
            )
            self._hashes[request] = hashes
        return hashes
