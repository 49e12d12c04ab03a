"""Exact top-k and top-p without a sort, reading only the groups whose maximum is high enough.

Both are one problem, where a token's *mass* is 1 for top-k and its probability for top-p. The
*threshold* is the lowest value that has less than `target` mass strictly above it, or -inf if the
total mass is too small. Ties with it are kept. A *floor* is an exclusive bound: only values above
it are kept.

The threshold among the groups' maxima is a lower bound on the row's threshold, and in a typical row
only a few tokens lie above it. They are gathered as *candidates*, and filtered in registers.
"""

import triton
import triton.language as tl

from .rows import CAPACITY, GROUP, INF, mass_above, read
from .scan import all_groups

_TIE_TILE = tl.constexpr(16)


@triton.jit
def next_below(threshold):
    """The next lower float32, which turns a threshold into a floor."""
    bits = threshold.to(tl.int32, bitcast=True)
    bits = tl.where(threshold > 0, bits - 1, (bits | -0x80000000) + 1)
    return tl.where(threshold > -INF, bits.to(tl.float32, bitcast=True), -INF)


@triton.jit
def threshold_among(values, weights, best, target, max_mass):
    """Find a threshold by bisection over values in registers.

    It stops early at any cutoff that keeps a mass from `target` to `max_mass`.
    """
    low, high = tl.full((), -INF, tl.float32), best
    while low < high:
        pivot = _between(low, high)
        mass = tl.sum(tl.where(values > pivot, weights, 0.0))
        # Each bound moves to a value that occurs, so few distinct values need few iterations.
        if mass < target:
            high = tl.max(tl.where(values > pivot, -INF, values))
        else:
            low = tl.min(tl.where(values > pivot, values, INF))
            high = tl.where(mass <= max_mass, low, high)
    return low


@triton.jit
def threshold_in_row(args, row, maxima, floor, best, scale, target):
    """Find a threshold, no lower than `floor`, when there are too many candidates for registers.

    Each iteration of the bisection reads the row again.
    """
    low, high = floor, best
    while low < high:
        mass, above, below = mass_and_neighbours(
            args, row, maxima, _between(low, high), best, scale
        )
        low = tl.where(mass < target, low, above)
        high = tl.where(mass < target, below, high)
    return low


@triton.jit
def _between(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def mass_and_neighbours(args, row, maxima, pivot, best, scale):
    """The mass above `pivot`, the lowest value above it, and the highest value not above it."""
    mass = tl.zeros((args.TILE,), tl.float32)
    above = tl.full((args.TILE,), INF, tl.float32)
    below = tl.zeros((args.TILE,), tl.float32) + tl.max(tl.where(maxima > pivot, -INF, maxima))
    listed = _list_groups(args, row, maxima > pivot)
    start = 0
    while start < listed:
        values, _ = _read_listed(args, row, start, listed)
        mass += tl.sum(mass_above(values, pivot, best, scale), 1)
        above = tl.minimum(above, tl.min(tl.where(values > pivot, values, INF), 1))
        below = tl.maximum(below, tl.max(tl.where(values > pivot, -INF, values), 1))
        start += args.TILE
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def gather(args, row, maxima, floor):
    """Store the tokens above `floor` as candidates. A count above CAPACITY means overflow."""
    listed = _list_groups(args, row, maxima > floor)
    start, count = 0, tl.where(listed > CAPACITY, listed, 0)
    while (start < listed) & (count <= CAPACITY):
        values, ids = _read_listed(args, row, start, listed)
        count = _append(args, row, count, values, ids, values > floor)
        start += args.TILE
    tl.debug_barrier()
    return count


@triton.jit
def gather_ties(args, row, value, count, wanted):
    """Add the lowest ids that have `value` to the `count` candidates, until there are `wanted`."""
    start = 0
    while (start * GROUP < args.TOKEN_COUNT) & (count < wanted):
        groups = start + tl.arange(0, _TIE_TILE)
        values, ids = read(args, row, groups, groups >= 0)
        count = _append(args, row, count, values, ids, (values == value) & (ids < args.TOKEN_COUNT))
        start += _TIE_TILE
    tl.debug_barrier()
    return tl.minimum(count, wanted)


@triton.jit
def candidates(args, row, slots, count):
    at = row.number * CAPACITY + slots
    values = tl.load(args.scratch.candidates + at, slots < count, other=-INF)
    return values, tl.load(args.scratch.candidate_ids + at, slots < count, other=0)


@triton.jit
def _append(args, row, count, values, ids, found):
    ones = found.to(tl.int32)
    in_group = tl.sum(ones, 1)
    slots = count + (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(ones, 1) - ones
    found &= slots < CAPACITY
    tl.store(args.scratch.candidates + row.number * CAPACITY + slots, values, found)
    tl.store(args.scratch.candidate_ids + row.number * CAPACITY + slots, ids, found)
    return count + tl.sum(in_group)


@triton.jit
def _list_groups(args, row, wanted):
    ones = wanted.to(tl.int32)
    in_thread = tl.sum(ones, 0)
    slots = (tl.cumsum(in_thread, 0) - in_thread)[None, :] + tl.cumsum(ones, 0) - ones
    tl.debug_barrier()  # all threads have read the previous list
    tl.store(args.scratch.listed + row.number * args.GROUPS + slots, all_groups(args), wanted)
    tl.debug_barrier()
    return tl.sum(in_thread)


@triton.jit
def _read_listed(args, row, start, listed):
    slots = start + tl.arange(0, args.TILE)
    live = slots < listed
    groups = tl.load(args.scratch.listed + row.number * args.GROUPS + slots, live, other=0)
    return read(args, row, groups, live)
