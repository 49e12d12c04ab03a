"""Samples each row's token, after the scan. There is one program for each row."""

import triton
import triton.language as tl

from .. import provider
from .gumbel import gumbel_max_among, gumbel_max_in_row, noise_keys
from .rows import CAPACITY, INF, LOGPROBS, NOISE, SAMPLED, load_row, mass_above, read
from .scan import all_groups, load_maxima, scanned_mass
from .select import (
    candidates,
    gather,
    mass_and_neighbours,
    next_below,
    threshold_among,
    threshold_in_row,
)

_NO_LEGAL_TOKEN = tl.constexpr(provider.NO_LEGAL_TOKEN)
_NOT_FINITE = tl.constexpr(provider.NOT_FINITE)
_FEW_CANDIDATES = tl.constexpr(128)


@triton.jit
def draw(args):
    row = load_row(args, tl.program_id(0), False)
    maxima = load_maxima(args, row)
    best = tl.max(maxima)
    if (best == INF) | (best == -INF):
        token = tl.where(best == INF, _NOT_FINITE, _NO_LEGAL_TOKEN)
    elif (row.needs & NOISE) == 0:
        first = tl.min(tl.where(maxima == best, all_groups(args), args.GROUPS))
        group = first + tl.arange(0, 1)
        values, ids = read(args, row, group, group >= 0)
        token = tl.min(tl.where(values == best, ids, args.TOKEN_COUNT))
    else:
        token, floor = _sample(args, row, maxima, best)
        tl.store(args.scratch.floor + row.number, floor)
    tl.store(args.token_ids + row.number, token)


@triton.jit
def _sample(args, row, maxima, best):
    """Returns the token, and the filters' floor, which is exact if the row's logprobs need it."""
    top_k = tl.load(args.tables.top_k + row.table).to(tl.float32)
    top_p = tl.load(args.tables.top_p + row.table)
    floor = next_below(best + tl.load(args.tables.min_p_gap + row.table))
    keys = noise_keys(args, row)
    # `target` is the mass for top_k if that is on, and else for top_p.
    target, count = top_k, CAPACITY + 1
    if (top_k > 0) | (top_p < 1):
        if top_k == 0:
            if floor == -INF:
                target = top_p * scanned_mass(args, row, best)
            else:
                target = top_p * mass_and_neighbours(args, row, maxima, floor, best, row.scale)[0]
        weights = mass_above(maxima, floor, best, tl.where(top_k > 0, 0.0, row.scale))
        max_mass = tl.where(top_k > 0, tl.maximum(1.125 * top_k, args.TILE), target)
        lower_bound = threshold_among(maxima, weights, best, target, max_mass)
        floor = tl.maximum(floor, next_below(lower_bound))
        count = gather(args, row, maxima, floor)
    if count <= _FEW_CANDIDATES:
        token, floor = _sample_few(args, row, count, keys, floor, best, top_k, top_p, target)
    elif count <= CAPACITY:
        token, floor = _sample_many(args, row, count, keys, floor, best, top_k, top_p, target)
    else:
        token, floor = _sample_row(args, row, maxima, keys, floor, best, top_k, top_p, target)
    return token, floor


@triton.jit
def _sample_few(args, row, count, keys, floor, best, top_k, top_p, target):
    """With few candidates, comparing all pairs is faster than two bisections."""
    slots = tl.arange(0, _FEW_CANDIDATES)
    values, ids = candidates(args, row, slots, count)
    weights = mass_above(values, floor, best, row.scale)
    above = values[:, None] > values[None, :]
    kept = values > floor
    if top_k > 0:
        kept &= tl.sum(above.to(tl.int32), 0) < top_k
        target = top_p * tl.sum(tl.where(kept, weights, 0.0))
    if top_p < 1:
        kept &= tl.sum(tl.where(above, weights[:, None], 0.0), 0) < target
    floor = next_below(tl.min(tl.where(kept, values, best)))
    return gumbel_max_among(keys, values, ids, floor, best, row.scale), floor


@triton.jit
def _sample_many(args, row, count, keys, floor, best, top_k, top_p, target):
    values, ids = candidates(args, row, tl.arange(0, CAPACITY), count)
    if top_k > 0:
        kth = threshold_among(values, tl.where(values > floor, 1.0, 0.0), best, top_k, top_k)
        floor = tl.maximum(floor, next_below(kth))
    if top_p < 1:
        weights = mass_above(values, floor, best, row.scale)
        if top_k > 0:
            target = top_p * tl.sum(weights)
        floor = tl.maximum(floor, next_below(threshold_among(values, weights, best, target, 0.0)))
    return gumbel_max_among(keys, values, ids, floor, best, row.scale), floor


@triton.jit
def _sample_row(args, row, maxima, keys, floor, best, top_k, top_p, target):
    """Sample from the whole row, when it has neither top_k nor top_p, or too many candidates."""
    if top_k > 0:
        kth = threshold_in_row(args, row, maxima, floor, best, 0.0, top_k)
        floor = tl.maximum(floor, next_below(kth))
        if top_p < 1:
            target = top_p * mass_and_neighbours(args, row, maxima, floor, best, row.scale)[0]
    reported = ((row.needs & LOGPROBS) != 0) & (tl.load(args.tables.mode + row.table) == SAMPLED)
    if (top_p < 1) & reported:
        nucleus = threshold_in_row(args, row, maxima, floor, best, row.scale, target)
        floor = tl.maximum(floor, next_below(nucleus))
    # Otherwise top_p uses rejection sampling, and needs no threshold. A token inside the nucleus is
    # the one that Gumbel-max over the nucleus gives. A token outside it rules out every token that
    # is no more likely.
    token, outside = -1, True
    while outside:
        token, value = gumbel_max_in_row(args, row, keys, floor, best)
        outside = (top_p < 1) & ~reported & (value < best)
        if outside:
            outside = mass_and_neighbours(args, row, maxima, value, best, row.scale)[0] >= target
        floor = tl.where(outside, value, floor)
    return token, floor
