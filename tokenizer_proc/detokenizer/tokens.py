"""Converts the sampler's output arrays into one Python object for each token."""

from collections.abc import Iterable
from itertools import count, groupby, repeat
from typing import Any

import msgspec
import numpy as np

from ...protocol.sequences import Logprobs, SamplerOutput

# A message with more alternatives than this keeps them as arrays until they are rendered.
MAX_EAGER_LOGPROBS = 2**15
MIN_LOGPROB = -9999.0  # stands for -inf, which JSON lacks
# For each order of magnitude, the factor that puts nine significant digits before the point.
_DECADES = np.array([10.0**exponent for exponent in range(-14, 5)])
_SCALES = np.array([1, *(10**exponent for exponent in range(22, 4, -1)), 1], np.float64)


class TokenScore(msgspec.Struct, gc=False):
    """One token's logprobs. The lists may be longer than its sequence asked for."""

    logprob: float
    rank: int
    top_ids: list[int]
    top: list[float]
    picked: list[float]  # for `LogprobOptions.token_ids`


class OutputToken(msgspec.Struct, gc=False):
    id: int
    score: TokenScore | None = None
    satisfied: bool = True  # the output before this token already satisfied the constraint
    observed: dict[str, Any] = {}
    unread_score: tuple[Logprobs, int] | None = None  # in place of `score`: its arrays and index


def _rounded(column: np.ndarray) -> Any:
    """Round to nine digits, which identify a float32. All 17 would only make the JSON longer."""
    values = np.fmax(column, MIN_LOGPROB, dtype=np.float64)
    scales = _SCALES[_DECADES.searchsorted(abs(values))]
    return np.where(scales > 1, np.rint(values * scales) / scales, values).tolist()


def token_scores(logprobs: Logprobs) -> list[TokenScore]:
    chosen, top, picked = map(_rounded, (logprobs.chosen, logprobs.top, logprobs.picked))
    return list(
        map(TokenScore, chosen, logprobs.ranks.tolist(), logprobs.top_ids.tolist(), top, picked)
    )


def output_tokens(sampled: SamplerOutput) -> list[OutputToken]:
    scores: Iterable[TokenScore | None] = repeat(None)
    unread: Iterable[tuple[Logprobs, int] | None] = repeat(None)
    if logprobs := sampled.logprobs:
        if logprobs.chosen.size + logprobs.top.size + logprobs.picked.size <= MAX_EAGER_LOGPROBS:
            scores = token_scores(logprobs)
        else:
            unread = zip(repeat(logprobs), count())
    satisfied = repeat(True) if sampled.satisfied is None else sampled.satisfied.tolist()
    names, rows = sampled.observations, zip(*sampled.observations.values(), strict=True)
    observed = [dict(zip(names, row, strict=True)) for row in rows]
    token_ids = sampled.token_ids.tolist()
    return list(map(OutputToken, token_ids, scores, satisfied, observed or repeat({}), unread))


def read_scores(tokens: list[OutputToken]) -> None:
    """Fill in the scores that `output_tokens` left in their arrays."""
    unread = [(token, *token.unread_score) for token in tokens if token.unread_score]
    for _, same_arrays in groupby(unread, lambda each: id(each[1])):
        owners, (logprobs, *_), indices = zip(*same_arrays, strict=True)
        for token, score in zip(
            owners, token_scores(logprobs.take(np.array(indices))), strict=True
        ):
            token.score = score
