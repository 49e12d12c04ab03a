"""Gumbel-max with the noise of `sampling.noise`, skipping the groups that can't win."""

import triton
import triton.language as tl

from .. import noise
from .rows import GROUP, INF, read, weigh

_GOLDEN = tl.constexpr(noise.GOLDEN % 2**64)
_MIX_1 = tl.constexpr(noise.MIX_1 % 2**64)
_MIX_2 = tl.constexpr(noise.MIX_2 % 2**64)
_GROUP_NOISE = tl.constexpr(noise.GROUP_NOISE)
_TOKEN_NOISE = tl.constexpr(noise.TOKEN_NOISE)
_PURPOSES = tl.constexpr(noise.PURPOSES)
_UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)
_UNIFORM_STEP = tl.constexpr(2.0**-noise.UNIFORM_BITS)
_STRIPS = tl.constexpr(32)


@triton.jit
def noise_keys(step, row):
    """The keys of this position's group times and token times."""
    stream = (row.length + row.offset).to(tl.int64) * _PURPOSES
    key = _random_words(tl.load(step.tables.seed + row.table).to(tl.uint64), tl.zeros_like(stream))
    return _random_words(key, stream + _GROUP_NOISE), _random_words(key, stream + _TOKEN_NOISE)


@triton.jit
def gumbel_max_among(keys, values, ids, floor, best, scale):
    """The winner among candidates in registers."""
    scores = _scores(keys, values, ids // GROUP, ids, floor, best, scale)
    return tl.max(tl.where(scores == tl.max(scores), ids, -1))


@triton.jit
def gumbel_max_in_row(step, row, keys, floor, best):
    """The winner above `floor`, and its value.

    Groups are dealt out to strips. Each round reads the most promising group of every strip,
    until no unread group could beat the leader even with its best logit and its lowest time.
    """
    strips = tl.arange(0, _STRIPS)
    turns = tl.arange(0, step.GROUPS // _STRIPS)[None, :]
    groups = turns * _STRIPS + strips[:, None]
    maxima = tl.load(step.scratch.maxima + row.number * step.GROUPS + groups)
    least = exponential(_random_words(keys[0], groups)) * (1 / GROUP)
    bounds = weigh(maxima, floor, best, row.scale) / least
    lead, token, value = 0.0, -1, best
    bound = tl.max(bounds, 1)
    while tl.max(bound) > lead:
        turn = tl.max(tl.where(bounds == bound[:, None], turns, 0), 1)
        chosen = turn * _STRIPS + strips
        values, ids = read(step, row, chosen, bound > lead)
        scores = _scores(keys, values, chosen[:, None], ids, floor, best, row.scale)
        score = tl.max(tl.max(scores, 1))
        if score > lead:
            lead = score
            token = tl.max(tl.max(tl.where(scores == score, ids, -1), 1))
            value = tl.max(tl.max(tl.where(ids == token, values, -INF), 1))
        bounds = tl.where(turns == turn[:, None], 0.0, bounds)
        bound = tl.max(bounds, 1)
    return token, value


@triton.jit
def _scores(keys, values, groups, ids, floor, best, scale):
    """Mass over time: the exponential of logit plus Gumbel noise, which saves a logarithm."""
    heads = _random_words(keys[0], groups)
    first = (heads % GROUP).to(tl.int32) == ids % GROUP
    extra = tl.where(first, 0.0, exponential(_random_words(keys[1], ids)))
    exp_noise = exponential(heads) * (1 / GROUP) + extra
    return weigh(values, floor, best, scale) / exp_noise


@triton.jit
def _random_words(key, counters):
    words = key + (counters + 1).to(tl.uint64) * _GOLDEN
    words = (words ^ (words >> 30)) * _MIX_1
    words = (words ^ (words >> 27)) * _MIX_2
    return words ^ (words >> 31)


@triton.jit
def exponential(words):
    high = (words >> (64 - _UNIFORM_BITS)).to(tl.int32)
    return -tl.log((high.to(tl.float32) + 0.5) * _UNIFORM_STEP)
