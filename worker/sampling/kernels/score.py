"""Computes each row's logprobs, after the scan. There is one program for each row."""

import triton
import triton.language as tl

from ....protocol.options import MAX_LOGPROB_TOKEN_IDS
from .rows import CAPACITY, GROUP, INF, LOGPROBS, load_row, read
from .scan import load_maxima, scanned_mass
from .select import (
    candidates,
    gather,
    gather_ties,
    mass_and_neighbours,
    next_below,
    threshold_among,
    threshold_in_row,
)

_PICKS = tl.constexpr(MAX_LOGPROB_TOKEN_IDS)
_BLOCK = tl.constexpr(32)


@triton.jit
def score(args, out, MAX_TOP: tl.constexpr):
    row = load_row(args, tl.program_id(0), True)
    token = tl.load(args.token_ids + row.number)
    if ((row.needs & LOGPROBS) == 0) | (token < 0):
        return
    maxima = load_maxima(args, row)
    best = tl.max(maxima)
    log_mass = tl.log(scanned_mass(args, row, best))  # NaN if a prompt's logits are not finite

    value = tl.max(_look_up(args, row, token + tl.arange(0, 1)))
    tl.store(out.chosen + row.number, (value - best) * row.scale - log_mass)
    likelier = 0.0
    if value < best:
        likelier = mass_and_neighbours(args, row, maxima, value, 0.0, 0.0)[0]
    tl.store(out.ranks + row.number, 1 + tl.cast(likelier, tl.int32))

    top = tl.minimum(tl.load(args.tables.top + row.table).to(tl.int32), args.TOKEN_COUNT)
    if top > 0:
        count = _gather_top(args, row, maxima, best, top)
        _store_in_order(args, row, count, top, best, log_mass, out, MAX_TOP)

    picked_ids = args.tables.picked_ids + row.table * _PICKS
    start = 0
    while tl.load(picked_ids + start, start < _PICKS, other=-1) >= 0:
        slots = start + tl.arange(0, _BLOCK)
        picked = _look_up(args, row, tl.load(picked_ids + slots))
        tl.store(out.picked + row.number * _PICKS + slots, (picked - best) * row.scale - log_mass)
        start += _BLOCK


@triton.jit
def _look_up(args, row, wanted):
    values, ids = read(args, row, wanted // GROUP, wanted >= 0)
    return tl.max(tl.where(ids == wanted[:, None], values, -INF), 1)


@triton.jit
def _gather_top(args, row, maxima, best, top):
    """Gather candidates that include the `top` best tokens, with the lowest ids among ties."""
    max_mass = tl.maximum(top + top // 8, _BLOCK)
    threshold = threshold_among(maxima, tl.where(maxima > -INF, 1.0, 0.0), best, top, max_mass)
    floor = next_below(threshold)
    count = gather(args, row, maxima, floor)
    if count > CAPACITY:
        threshold = threshold_in_row(args, row, maxima, floor, best, 0.0, top)
        count = gather(args, row, maxima, threshold)
    if count < top:
        count = gather_ties(args, row, threshold, count, top)
    return count


@triton.jit
def _store_in_order(args, row, count, top, best, log_mass, out, MAX_TOP: tl.constexpr):
    """Store the top logprobs, sorted by counting the candidates that precede each one."""
    start = 0
    while start < count:
        slots = start + tl.arange(0, _BLOCK)
        values, ids = candidates(args, row, slots, count)
        ranks = tl.zeros((_BLOCK,), tl.int32)
        other_start = 0
        while other_start < count:
            other_slots = other_start + tl.arange(0, 2 * _BLOCK)[None, :]
            others, other_ids = candidates(args, row, other_slots, count)
            tied = (others == values[:, None]) & (other_ids < ids[:, None]) & (other_slots < count)
            ranks += tl.sum(((others > values[:, None]) | tied).to(tl.int32), 1)
            other_start += 2 * _BLOCK
        at, reported = row.number * MAX_TOP + ranks, (slots < count) & (ranks < top)
        tl.store(out.top_ids + at, ids, reported)
        tl.store(out.top + at, (values - best) * row.scale - log_mass, reported)
        start += _BLOCK
