"""Exact thresholds without a sort, reading only the groups whose maximum is high enough.

Top-k and top-p are one question, with mass as a count or as a probability: the *threshold* is the
lowest value that has less than `target` mass strictly above it, or -inf if all the mass is too
little. Ties with it are kept. A *floor* is exclusive: what is above it is kept.

The threshold among the groups' maxima is no higher than the row's, and in a typical row only a
few tokens lie above it. They are gathered as candidates, and the rest happens in registers.
"""

import triton
import triton.language as tl

from .rows import CAPACITY, GROUP, INF, read, weigh
from .scan import all_groups

_TIE_TILE = tl.constexpr(16)


@triton.jit
def floor_under(threshold):
    """The next float32 down."""
    bits = threshold.to(tl.int32, bitcast=True)
    bits = tl.where(threshold > 0, bits - 1, (bits | -0x80000000) + 1)
    return tl.where(threshold > -INF, bits.to(tl.float32, bitcast=True), -INF)


@triton.jit
def threshold_among(values, weights, best, target, plenty):
    """Bisect over values in registers. Any cut that keeps from `target` to `plenty` will do."""
    low, high = tl.full((), -INF, tl.float32), best
    while low < high:
        pivot = _between(low, high)
        mass = tl.sum(tl.where(values > pivot, weights, 0.0))
        # Each bound moves on to a value that occurs, so few distinct values take few rounds.
        if mass < target:
            high = tl.max(tl.where(values > pivot, -INF, values))
        else:
            low = tl.min(tl.where(values > pivot, values, INF))
            high = tl.where(mass <= plenty, low, high)
    return low


@triton.jit
def threshold_in_row(step, row, maxima, floor, best, scale, target):
    """The same with a pass a round, for too many candidates. It is no lower than `floor`."""
    low, high = floor, best
    while low < high:
        mass, above, below = tally(step, row, maxima, _between(low, high), best, scale)
        low = tl.where(mass < target, low, above)
        high = tl.where(mass < target, below, high)
    return low


@triton.jit
def _between(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def tally(step, row, maxima, pivot, best, scale):
    """The mass above `pivot`, the lowest value above it, and the highest that is not."""
    mass = tl.zeros((step.TILE,), tl.float32)
    above = tl.full((step.TILE,), INF, tl.float32)
    below = tl.zeros((step.TILE,), tl.float32) + tl.max(tl.where(maxima > pivot, -INF, maxima))
    listed = _list_groups(step, row, maxima > pivot)
    start = 0
    while start < listed:
        values, _ = _read_listed(step, row, start, listed)
        mass += tl.sum(weigh(values, pivot, best, scale), 1)
        above = tl.minimum(above, tl.min(tl.where(values > pivot, values, INF), 1))
        below = tl.maximum(below, tl.max(tl.where(values > pivot, -INF, values), 1))
        start += step.TILE
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def gather(step, row, maxima, floor):
    """Make candidates of the tokens above `floor`. Gives their count, or one over CAPACITY."""
    listed = _list_groups(step, row, maxima > floor)
    start, count = 0, tl.where(listed > CAPACITY, listed, 0)
    while (start < listed) & (count <= CAPACITY):
        values, ids = _read_listed(step, row, start, listed)
        count = _append(step, row, count, values, ids, values > floor)
        start += step.TILE
    tl.debug_barrier()
    return count


@triton.jit
def gather_ties(step, row, value, count, wanted):
    """Bring `count` candidates up to `wanted` with the lowest ids that have `value`."""
    start = 0
    while (start * GROUP < step.TOKEN_COUNT) & (count < wanted):
        groups = start + tl.arange(0, _TIE_TILE)
        values, ids = read(step, row, groups, groups >= 0)
        count = _append(step, row, count, values, ids, (values == value) & (ids < step.TOKEN_COUNT))
        start += _TIE_TILE
    tl.debug_barrier()
    return tl.minimum(count, wanted)


@triton.jit
def candidates(step, row, slots, count):
    at = row.number * CAPACITY + slots
    values = tl.load(step.scratch.candidates + at, slots < count, other=-INF)
    return values, tl.load(step.scratch.candidate_ids + at, slots < count, other=0)


@triton.jit
def _append(step, row, count, values, ids, found):
    ones = found.to(tl.int32)
    in_group = tl.sum(ones, 1)
    slots = count + (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(ones, 1) - ones
    found &= slots < CAPACITY
    tl.store(step.scratch.candidates + row.number * CAPACITY + slots, values, found)
    tl.store(step.scratch.candidate_ids + row.number * CAPACITY + slots, ids, found)
    return count + tl.sum(in_group)


@triton.jit
def _list_groups(step, row, wanted):
    ones = wanted.to(tl.int32)
    in_thread = tl.sum(ones, 0)
    slots = (tl.cumsum(in_thread, 0) - in_thread)[None, :] + tl.cumsum(ones, 0) - ones
    tl.debug_barrier()  # the last list has been read
    tl.store(step.scratch.listed + row.number * step.GROUPS + slots, all_groups(step), wanted)
    tl.debug_barrier()
    return tl.sum(in_thread)


@triton.jit
def _read_listed(step, row, start, listed):
    slots = start + tl.arange(0, step.TILE)
    live = slots < listed
    groups = tl.load(step.scratch.listed + row.number * step.GROUPS + slots, live, other=0)
    return read(step, row, groups, live)
