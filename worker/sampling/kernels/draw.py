"""From a scanned row to its token. One program a row."""

import triton
import triton.language as tl

from .. import provider
from .gumbel import gumbel_max_among, gumbel_max_in_row, noise_keys
from .rows import CAPACITY, INF, LOGPROBS, NOISE, SAMPLED, open_row, read, weigh
from .scan import all_groups, load_maxima, scanned_mass
from .select import candidates, floor_under, gather, tally, threshold_among, threshold_in_row

_NO_LEGAL_TOKEN = tl.constexpr(provider.NO_LEGAL_TOKEN)
_NOT_FINITE = tl.constexpr(provider.NOT_FINITE)
_FEW = tl.constexpr(128)


@triton.jit
def draw(step):
    row = open_row(step, tl.program_id(0), False)
    maxima = load_maxima(step, row)
    best = tl.max(maxima)
    if (best == INF) | (best == -INF):
        token = tl.where(best == INF, _NOT_FINITE, _NO_LEGAL_TOKEN)
    elif (row.needs & NOISE) == 0:
        first = tl.min(tl.where(maxima == best, all_groups(step), step.GROUPS))
        group = first + tl.arange(0, 1)
        values, ids = read(step, row, group, group >= 0)
        token = tl.min(tl.where(values == best, ids, step.TOKEN_COUNT))
    else:
        token, floor = _sample(step, row, maxima, best)
        tl.store(step.scratch.floor + row.number, floor)
    tl.store(step.token_ids + row.number, token)


@triton.jit
def _sample(step, row, maxima, best):
    """The token and, if the row's logprobs need it, the filters' floor."""
    top_k = tl.load(step.tables.top_k + row.table).to(tl.float32)
    top_p = tl.load(step.tables.top_p + row.table)
    floor = floor_under(best + tl.load(step.tables.min_p_gap + row.table))
    keys = noise_keys(step, row)
    target, count = top_k, CAPACITY + 1  # of the first of top_k and top_p that is on
    if (top_k > 0) | (top_p < 1):
        if top_k == 0:
            if floor == -INF:
                target = top_p * scanned_mass(step, row, best)
            else:
                target = top_p * tally(step, row, maxima, floor, best, row.scale)[0]
        weights = weigh(maxima, floor, best, tl.where(top_k > 0, 0.0, row.scale))
        plenty = tl.where(top_k > 0, tl.maximum(1.125 * top_k, step.TILE), target)
        rough = threshold_among(maxima, weights, best, target, plenty)
        floor = tl.maximum(floor, floor_under(rough))
        count = gather(step, row, maxima, floor)
    if count <= _FEW:
        token, floor = _sample_few(step, row, count, keys, floor, best, top_k, top_p, target)
    elif count <= CAPACITY:
        token, floor = _sample_many(step, row, count, keys, floor, best, top_k, top_p, target)
    else:
        token, floor = _sample_row(step, row, maxima, keys, floor, best, top_k, top_p, target)
    return token, floor


@triton.jit
def _sample_few(step, row, count, keys, floor, best, top_k, top_p, target):
    """Comparing all pairs of candidates is quicker than the rounds of two bisections."""
    slots = tl.arange(0, _FEW)
    values, ids = candidates(step, row, slots, count)
    weights = weigh(values, floor, best, row.scale)
    above = values[:, None] > values[None, :]
    kept = values > floor
    if top_k > 0:
        kept &= tl.sum(above.to(tl.int32), 0) < top_k
        target = top_p * tl.sum(tl.where(kept, weights, 0.0))
    if top_p < 1:
        kept &= tl.sum(tl.where(above, weights[:, None], 0.0), 0) < target
    floor = floor_under(tl.min(tl.where(kept, values, best)))
    return gumbel_max_among(keys, values, ids, floor, best, row.scale), floor


@triton.jit
def _sample_many(step, row, count, keys, floor, best, top_k, top_p, target):
    values, ids = candidates(step, row, tl.arange(0, CAPACITY), count)
    if top_k > 0:
        kth = threshold_among(values, tl.where(values > floor, 1.0, 0.0), best, top_k, top_k)
        floor = tl.maximum(floor, floor_under(kth))
    if top_p < 1:
        weights = weigh(values, floor, best, row.scale)
        if top_k > 0:
            target = top_p * tl.sum(weights)
        floor = tl.maximum(floor, floor_under(threshold_among(values, weights, best, target, 0.0)))
    return gumbel_max_among(keys, values, ids, floor, best, row.scale), floor


@triton.jit
def _sample_row(step, row, maxima, keys, floor, best, top_k, top_p, target):
    """For a row with no candidates, or too many."""
    if top_k > 0:
        kth = threshold_in_row(step, row, maxima, floor, best, 0.0, top_k)
        floor = tl.maximum(floor, floor_under(kth))
        if top_p < 1:
            target = top_p * tally(step, row, maxima, floor, best, row.scale)[0]
    shown = ((row.needs & LOGPROBS) != 0) & (tl.load(step.tables.mode + row.table) == SAMPLED)
    if (top_p < 1) & shown:
        nucleus = threshold_in_row(step, row, maxima, floor, best, row.scale, target)
        floor = tl.maximum(floor, floor_under(nucleus))
    # Otherwise top_p needs no threshold. A winner inside the nucleus is the nucleus's winner,
    # and one outside it rules out all that is no likelier.
    token, outside = -1, True
    while outside:
        token, value = gumbel_max_in_row(step, row, keys, floor, best)
        outside = (top_p < 1) & ~shown & (value < best)
        if outside:
            outside = tally(step, row, maxima, value, best, row.scale)[0] >= target
        floor = tl.where(outside, value, floor)
    return token, floor
