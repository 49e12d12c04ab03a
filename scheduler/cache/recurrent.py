"""The states of recurrent layers, and their checkpoints in the prefix cache.

A state is a block of the KV cache's pool. Unlike KV, it is no use for a shorter prefix, so a hit
needs a checkpoint: a copy of the state at a place where another request is likely to start.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from ...protocol.model import StateSpec
from ...protocol.settings import EngineConfig
from ..request import Request
from ..request_table import RequestTable
from ..step_builder import StepBuilder
from .hashes import PageHashes
from .pool import Block, PagePool

# In tokens. With pages of 16, these keep a hit within 64 tokens of where two requests part.
# A checkpoint lies this far before a prompt's end, since a chat template often rewrites that end.
END_MARGIN = 24
MIN_GAIN = 32  # over the checkpoint before it
DECODING_INTERVAL = 48
_NEVER = np.iinfo(np.int32).max


@dataclass
class _RowState:
    block: Block
    hashes: PageHashes
    wanted: list[int]  # the positions at which its prefill takes checkpoints
    taken: list[int] = field(default_factory=list)  # of the last two that it took while decoding


class RecurrentStates:
    def __init__(
        self, config: EngineConfig, spec: StateSpec, pool: PagePool, changes: StepBuilder
    ) -> None:
        self.pages = spec.pages
        self.num_checkpoints = 0  # that the step being scheduled takes
        self._pool, self._changes, self._tile = pool, changes, spec.tile
        self._block_size, self._caches_prefixes = config.block_size, config.enable_prefix_caching
        self._alignment = math.lcm(spec.tile, config.block_size)  # of checkpoints
        self._rows: dict[int, _RowState] = {}
        self._unwritten: list[Block] = []  # those of them that its forward pass writes
        self._due = np.full(config.max_num_seqs, _NEVER, np.int32)  # by row: its next checkpoint

    def start_step(self) -> None:
        self._pool.release(self._unwritten)
        self._unwritten, self.num_checkpoints = [], 0

    def longest_hit(self, hashes: PageHashes, most: int) -> tuple[int, Block | None]:
        """The last checkpoint up to the position `most`, and its position."""
        for position in range(self._aligned(most), 0, -self._alignment):
            if block := self._pool.lookup_in_any_tier(self._key(hashes, position)):
                return position, block
        return 0, None

    def is_unwritten(self, checkpoint: Block | None) -> bool:
        return checkpoint in self._unwritten

    def block_of(self, row: int) -> Block:
        return self._rows[row].block

    def add(self, row: int, hashes: PageHashes, source: Block | None) -> None:
        """Give the row a copy of `source`, which the caller holds; this releases it."""
        pool = self._pool
        if source and pool.available < self.pages:  # so the checkpoint itself must do
            pool.withdraw(block := source)
        else:
            block = pool.allocate(self.pages, evict_first=False)
            if source:
                self._changes.copy_state(source.pages, block.pages)
                pool.release([source])
        self._changes.set_state(row, block.pages)
        self._rows[row] = _RowState(block, hashes, [])

    def plan_checkpoints(self, row: int, request: Request, start: int, shared_length: int) -> None:
        """For a prefill from `start`, whose KV another request had up to `shared_length`."""
        if not self._caches_prefixes:
            return
        last, likely_hits = start, (shared_length, request.prompt_len - END_MARGIN)
        for position in sorted(map(self._aligned, likely_hits)):
            if position >= last + MIN_GAIN:
                self._rows[row].wanted.append(last := position)
        if not request.search:  # a beam leaves its row after each token
            self._due[row] = last + DECODING_INTERVAL

    def checkpoint_chunk(self, row: int, start: int, end: int) -> None:
        """The chunk's forward pass writes the checkpoints that lie in it."""
        state = self._rows[row]
        for number, position in enumerate(state.wanted, 1):
            if start <= position < end and (block := self._new_checkpoint(state, position)):
                self._changes.set_state(row, block.pages, number, position)
                self._unwritten.append(block)

    def checkpoint_decoding(self, table: RequestTable) -> None:
        """Copy the states of the decoding rows that are due, before this step runs.

        At most one step may be in flight. That one starts at a row's last committed token, so the
        state then serves every position from the start of that token's tile.
        """
        for row in (table.decoding & (table.length > self._due)).nonzero()[0].tolist():
            state, last = self._rows[row], int(table.length[row]) - 1
            position = self._aligned(last)
            if last >= position + self._tile:
                self._due[row] = position + self._alignment
                continue
            self._due[row] = position + DECODING_INTERVAL
            state.hashes.extend(table.tokens[row, :position], self._block_size)
            if len(state.taken) == 2:
                self._drop(state, state.taken.pop(0))
            if block := self._new_checkpoint(state, position):
                self._changes.copy_state(state.block.pages, block.pages)
                self._pool.release([block], offload=False)  # a later one is likely to replace it
                state.taken.append(position)

    def remove(self, row: int, length: int) -> None:
        """Call it after releasing the row's KV, so that its checkpoints are evicted no sooner."""
        state = self._rows.pop(row)
        self._due[row] = _NEVER
        self._pool.release([state.block])
        if len(state.taken) == 2 and state.taken[1] <= length - END_MARGIN:
            self._drop(state, state.taken.pop(0))
        for position in reversed(state.wanted + state.taken):
            if block := self._pool.lookup(self._key(state.hashes, position)):
                self._pool.protect([block])

    def _new_checkpoint(self, state: _RowState, position: int) -> Block | None:
        """A held block. None if there is one already, or no room: nothing is preempted for it."""
        key = self._key(state.hashes, position)
        if self._pool.lookup(key) or self._pool.available < self.pages:
            return None
        self._pool.publish(block := self._pool.allocate(self.pages, evict_first=False), key)
        self.num_checkpoints += 1
        return block

    def _drop(self, state: _RowState, position: int) -> None:
        if (block := self._pool.lookup(self._key(state.hashes, position))) and not block.holders:
            self._pool.hold([block])
            self._pool.withdraw(block)
            self._pool.release([block])

    def _key(self, hashes: PageHashes, position: int) -> bytes:
        return hashes.hashes[position // self._block_size - 1] + b"state"

    def _aligned(self, position: int) -> int:
        return position // self._alignment * self._alignment
