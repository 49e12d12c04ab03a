"""From a scanned row to its logprobs. One program a row."""

import triton
import triton.language as tl

from ....protocol.options import MAX_LOGPROB_TOKEN_IDS
from .rows import CAPACITY, GROUP, INF, LOGPROBS, open_row, read
from .scan import load_maxima, scanned_mass
from .select import (
    candidates,
    floor_under,
    gather,
    gather_ties,
    tally,
    threshold_among,
    threshold_in_row,
)

_PICKS = tl.constexpr(MAX_LOGPROB_TOKEN_IDS)
_BLOCK = tl.constexpr(32)


@triton.jit
def score(step, out, MAX_TOP: tl.constexpr):
    row = open_row(step, tl.program_id(0), True)
    token = tl.load(step.token_ids + row.number)
    if ((row.needs & LOGPROBS) == 0) | (token < 0):
        return
    maxima = load_maxima(step, row)
    best = tl.max(maxima)
    log_mass = tl.log(scanned_mass(step, row, best))  # NaN in a broken prompt, as its logprobs are

    value = tl.max(_look_up(step, row, token + tl.arange(0, 1)))
    tl.store(out.chosen + row.number, (value - best) * row.scale - log_mass)
    likelier = 0.0
    if value < best:
        likelier = tally(step, row, maxima, value, 0.0, 0.0)[0]
    tl.store(out.ranks + row.number, 1 + tl.cast(likelier, tl.int32))

    top = tl.minimum(tl.load(step.tables.top + row.table).to(tl.int32), step.TOKEN_COUNT)
    if top > 0:
        count = _gather_top(step, row, maxima, best, top)
        _store_in_order(step, row, count, top, best, log_mass, out, MAX_TOP)

    picked_ids = step.tables.picked_ids + row.table * _PICKS
    start = 0
    while tl.load(picked_ids + start, start < _PICKS, other=-1) >= 0:
        slots = start + tl.arange(0, _BLOCK)
        picked = _look_up(step, row, tl.load(picked_ids + slots))
        tl.store(out.picked + row.number * _PICKS + slots, (picked - best) * row.scale - log_mass)
        start += _BLOCK


@triton.jit
def _look_up(step, row, wanted):
    values, ids = read(step, row, wanted // GROUP, wanted >= 0)
    return tl.max(tl.where(ids == wanted[:, None], values, -INF), 1)


@triton.jit
def _gather_top(step, row, maxima, best, top):
    """Make candidates that include the `top` best tokens, the lowest ids among ties."""
    plenty = tl.maximum(top + top // 8, _BLOCK)
    threshold = threshold_among(maxima, tl.where(maxima > -INF, 1.0, 0.0), best, top, plenty)
    floor = floor_under(threshold)
    count = gather(step, row, maxima, floor)
    if count > CAPACITY:
        threshold = threshold_in_row(step, row, maxima, floor, best, 0.0, top)
        count = gather(step, row, maxima, threshold)
    if count < top:
        count = gather_ties(step, row, threshold, count, top)
    return count


@triton.jit
def _store_in_order(step, row, count, top, best, log_mass, out, MAX_TOP: tl.constexpr):
    """A candidate's place is the number of candidates that come before it."""
    start = 0
    while start < count:
        slots = start + tl.arange(0, _BLOCK)
        values, ids = candidates(step, row, slots, count)
        places = tl.zeros((_BLOCK,), tl.int32)
        rival_start = 0
        while rival_start < count:
            rival_slots = rival_start + tl.arange(0, 2 * _BLOCK)[None, :]
            rivals, rival_ids = candidates(step, row, rival_slots, count)
            tied = (rivals == values[:, None]) & (rival_ids < ids[:, None]) & (rival_slots < count)
            places += tl.sum(((rivals > values[:, None]) | tied).to(tl.int32), 1)
            rival_start += 2 * _BLOCK
        at, shown = row.number * MAX_TOP + places, (slots < count) & (places < top)
        tl.store(out.top_ids + at, ids, shown)
        tl.store(out.top + at, (values - best) * row.scale - log_mass, shown)
        start += _BLOCK
