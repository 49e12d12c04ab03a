"""Addresses in a recurrent state, whose bytes run through pages. See `state_cache.py`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .. import state_cache
from ..state_cache import StateCache

TILE = tl.constexpr(state_cache.TILE)


class DeltaLayout(NamedTuple):
    """The `constexpr` sizes of a gated delta layer, and of the states. Offsets are in bytes."""

    KEY_HEADS: Any
    VALUE_HEADS: Any
    KEY_DIM: Any
    VALUE_DIM: Any
    CONV_WIDTH: Any
    GROUP: Any
    KEY_SIZE: Any
    CONV_SIZE: Any
    FRAGMENTS: Any
    FRAGMENT_BYTES: Any
    TABLES: Any  # this and the next two are the shape of `StateCache.pages`
    ROWS: Any
    PAGES: Any
    MATRIX_BYTES: Any
    RING_LENGTH: Any
    ENTRY_BYTES: Any
    CONVOLVED_AT: Any
    GATES_AT: Any
    UPDATES_AT: Any
    SUMS_AT: Any

    @classmethod
    def of(cls, states: StateCache) -> "DeltaLayout":
        spec = states.spec
        layer = *spec, spec.group, spec.key_size, spec.conv_size
        ring = states.ring_length, states.entry_bytes, *states.entry_parts
        sizes = *layer, *states.memory.shape[::2], *states.pages.shape, states.matrix_bytes, *ring
        return cls(*map(tl.constexpr, sizes))


@triton.jit
def state_pointers(states, table, row, offsets, mask, DTYPE: tl.constexpr, layout):
    """Point at these byte `offsets`, multiples of 16, in the row's state or in a checkpoint.

    `states` are the memory, its count of pages, and `StateCache.pages`.
    """
    memory, page_count, pages = states
    offsets = offsets.to(tl.uint32)  # which is cheaper to divide
    fragment = offsets // layout.FRAGMENT_BYTES
    entry = (table * layout.ROWS + row) * layout.PAGES + (fragment // layout.FRAGMENTS).to(tl.int32)
    place = (fragment % layout.FRAGMENTS * page_count + tl.load(pages + entry, mask, 0)).to(
        tl.int64
    )
    sixteens = place * (layout.FRAGMENT_BYTES // 16) + offsets % layout.FRAGMENT_BYTES // 16
    return memory.to(tl.pointer_type(DTYPE)) + sixteens * (128 // DTYPE.primitive_bitwidth)


@triton.jit
def entry_offsets(state_start, positions, layout):
    """Where the ring has these positions' entries."""
    places = (positions.to(tl.uint32) % layout.RING_LENGTH).to(tl.int32)
    return state_start + layout.MATRIX_BYTES + places * layout.ENTRY_BYTES


@triton.jit
def vector_pointers(
    states, table, row, offsets, channel, mask, DIM: tl.constexpr, DTYPE: tl.constexpr, layout
):
    """[positions, DIM]: one head's vectors, which start `channel` elements after `offsets`."""
    offsets += channel * (DTYPE.primitive_bitwidth // 8)
    starts = state_pointers(states, table, row, offsets, mask, DTYPE, layout)
    return starts[:, None] + tl.arange(0, DIM)[None, :]


@triton.jit
def gate_pointers(states, row, entries, index, mask, DTYPE: tl.constexpr, layout):
    """An entry has each value head's write gate, and then each one's decay gate."""
    AT_ONCE: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    offsets = entries + layout.GATES_AT + index // AT_ONCE * 16
    return state_pointers(states, 0, row, offsets, mask, DTYPE, layout) + index % AT_ONCE


@triton.jit
def sum_pointers(states, row, entries, head, mask, layout):
    """The head's log decays, summed from the start of each entry's tile."""
    offsets = entries + layout.SUMS_AT + head // 4 * 16
    return state_pointers(states, 0, row, offsets, mask, tl.float32, layout) + head % 4


@triton.jit(do_not_specialize=["page_count"], do_not_specialize_on_alignment=["targets"])
def _copy_pages(memory, sources, targets, page_count, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each fragment of each page."""
    first = tl.program_id(1).to(tl.int64) * page_count
    source = memory + (first + tl.load(sources + tl.program_id(0))) * WORDS
    target = memory + (first + tl.load(targets + tl.program_id(0))) * WORDS
    for start in range(0, WORDS, BLOCK):
        words = start + tl.arange(0, BLOCK)
        tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)


def copy_pages(memory: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> None:
    """Unlike indexing, it needs no temporary, which for many states would be gigabytes."""
    words = memory.view(torch.int32)
    fragments, page_count, size = words.shape
    block = min(triton.next_power_of_2(size), 4096)
    _copy_pages[(len(sources), fragments)](words, sources, targets, page_count, size, block)
