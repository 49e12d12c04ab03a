"""The engine's columns as one Python record a token."""

from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from ...protocol.sequences import Logprobs, SamplerOutput

FLOOR = -9999.0  # JSON has no infinity
_DECADES = np.array([10.0**exponent for exponent in range(-14, 5)])
_SCALES = np.array([1, *(10**exponent for exponent in range(22, 4, -1)), 1], np.float64)


class TokenScore(msgspec.Struct, gc=False):
    """Its lists may be longer than this token's sequence asked for."""

    logprob: float
    rank: int
    top_ids: list[int]
    top: list[float]
    picked: list[float]


class OutputToken(msgspec.Struct, gc=False):
    id: int
    score: TokenScore | None = None
    satisfied: bool = True  # the output before it satisfied its constraint
    observed: dict[str, Any] = {}


def _printable(column: np.ndarray) -> Any:
    """Nine digits name a float32 exactly. All 17 would only take clients longer to parse."""
    values = np.fmax(column, FLOOR, dtype=np.float64)
    scales = _SCALES[_DECADES.searchsorted(abs(values))]
    return np.where(scales > 1, np.rint(values * scales) / scales, values).tolist()


def token_scores(logprobs: Logprobs) -> list[TokenScore]:
    chosen, top, picked = map(_printable, (logprobs.chosen, logprobs.top, logprobs.picked))
    return list(
        map(TokenScore, chosen, logprobs.ranks.tolist(), logprobs.top_ids.tolist(), top, picked)
    )


def output_tokens(sampled: SamplerOutput) -> list[OutputToken]:
    scores = repeat(None) if sampled.logprobs is None else token_scores(sampled.logprobs)
    satisfied = repeat(True) if sampled.satisfied is None else sampled.satisfied.tolist()
    names, rows = sampled.observations, zip(*sampled.observations.values(), strict=True)
    observed = [dict(zip(names, row, strict=True)) for row in rows]
    token_ids = sampled.token_ids.tolist()
    return list(map(OutputToken, token_ids, scores, satisfied, observed or repeat({})))
