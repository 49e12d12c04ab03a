"""The engine's columns as one Python record a token."""

from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from ...protocol.sequences import Logprobs, SamplerOutput

FLOOR = -9999.0  # JSON has no infinity
_DECADES = np.array([10.0**exponent for exponent in range(-14, 5)])
_SCALES = np.array([1, *(10**exponent for exponent in range(22, 4, -1)), 1], np.float64)


class Score(msgspec.Struct, gc=False):
    """Its lists may be longer than this token's sequence asked for."""

    logprob: float
    rank: int
    top_ids: list[int]
    top: list[float]
    picked: list[float]


class OutputToken(msgspec.Struct, gc=False):
    id: int
    score: Score | None = None
    satisfied: bool = True  # the output before it satisfied its constraint
    observed: dict[str, Any] = {}


def _printable(column: np.ndarray) -> Any:
    """Nine digits name a float32 exactly. All 17 would only take clients longer to parse."""
    values = np.fmax(column, FLOOR, dtype=np.float64)
    scales = _SCALES[_DECADES.searchsorted(abs(values))]
    return np.where(scales > 1, np.rint(values * scales) / scales, values).tolist()


def read_scores(logprobs: Logprobs) -> list[Score]:
    chosen, top, picked = map(_printable, (logprobs.chosen, logprobs.top, logprobs.picked))
    return list(map(Score, chosen, logprobs.ranks.tolist(), logprobs.top_ids.tolist(), top, picked))


def read_tokens(drawn: SamplerOutput) -> list[OutputToken]:
    scores = repeat(None) if drawn.logprobs is None else read_scores(drawn.logprobs)
    satisfied = repeat(True) if drawn.satisfied is None else drawn.satisfied.tolist()
    names, rows = drawn.observations, zip(*drawn.observations.values(), strict=True)
    observed = [dict(zip(names, row, strict=True)) for row in rows]
    token_ids = drawn.token_ids.tolist()
    return list(map(OutputToken, token_ids, scores, satisfied, observed or repeat({})))
