"""Gumbel-max with the exponential noise of `sampling.noise`, skipping groups that can't win."""

import triton
import triton.language as tl

from .. import noise
from .rows import GROUP, INF, mass_above, read

_GOLDEN = tl.constexpr(noise.GOLDEN % 2**64)
_MIX_1 = tl.constexpr(noise.MIX_1 % 2**64)
_MIX_2 = tl.constexpr(noise.MIX_2 % 2**64)
_GROUP_NOISE = tl.constexpr(noise.GROUP_NOISE)
_TOKEN_NOISE = tl.constexpr(noise.TOKEN_NOISE)
_STREAMS_PER_POSITION = tl.constexpr(noise.STREAMS_PER_POSITION)
_UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)
_UNIFORM_STEP = tl.constexpr(2.0**-noise.UNIFORM_BITS)
_STRIPS = tl.constexpr(32)


@triton.jit
def noise_keys(args, row):
    """The keys of this position's two random streams: the groups' noise, and the tokens'."""
    stream = (row.length + row.offset).to(tl.int64) * _STREAMS_PER_POSITION
    key = _random_words(tl.load(args.tables.seed + row.table).to(tl.uint64), tl.zeros_like(stream))
    return _random_words(key, stream + _GROUP_NOISE), _random_words(key, stream + _TOKEN_NOISE)


@triton.jit
def gumbel_max_among(keys, values, ids, floor, best, scale):
    """Sample from the candidates above `floor`, which are in registers."""
    scores = _scores(keys, values, ids // GROUP, ids, floor, best, scale)
    return tl.max(tl.where(scores == tl.max(scores), ids, -1))


@triton.jit
def gumbel_max_in_row(args, row, keys, floor, best):
    """Sample from the row's tokens above `floor`. Returns the token and its value.

    This is branch and bound. A group's score is bounded by its maximum logit and its minimum noise.
    The groups are interleaved over strips, and each iteration reads the group with the highest
    bound in every strip, until no unread group's bound is above the best score.
    """
    strips = tl.arange(0, _STRIPS)
    turns = tl.arange(0, args.GROUPS // _STRIPS)[None, :]
    groups = turns * _STRIPS + strips[:, None]
    maxima = tl.load(args.scratch.maxima + row.number * args.GROUPS + groups)
    least = exponential(_random_words(keys[0], groups)) * (1 / GROUP)
    bounds = mass_above(maxima, floor, best, row.scale) / least
    best_score, token, value = 0.0, -1, best
    bound = tl.max(bounds, 1)
    while tl.max(bound) > best_score:
        turn = tl.max(tl.where(bounds == bound[:, None], turns, 0), 1)
        chosen = turn * _STRIPS + strips
        values, ids = read(args, row, chosen, bound > best_score)
        scores = _scores(keys, values, chosen[:, None], ids, floor, best, row.scale)
        score = tl.max(tl.max(scores, 1))
        if score > best_score:
            best_score = score
            token = tl.max(tl.max(tl.where(scores == score, ids, -1), 1))
            value = tl.max(tl.max(tl.where(ids == token, values, -INF), 1))
        bounds = tl.where(turns == turn[:, None], 0.0, bounds)
        bound = tl.max(bounds, 1)
    return token, value


@triton.jit
def _scores(keys, values, groups, ids, floor, best, scale):
    """Probability divided by exponential noise.

    This is exp(logit + Gumbel noise), so it has the same argmax and needs one logarithm fewer.
    """
    group_words = _random_words(keys[0], groups)
    first = (group_words % GROUP).to(tl.int32) == ids % GROUP
    extra = tl.where(first, 0.0, exponential(_random_words(keys[1], ids)))
    exp_noise = exponential(group_words) * (1 / GROUP) + extra
    return mass_above(values, floor, best, scale) / exp_noise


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
