"""The output buffer for tokens and logprobs, laid out so that one copy brings them to the host."""

from typing import NamedTuple

import numpy as np
import torch

from ...protocol.options import MAX_LOGPROB_TOKEN_IDS
from ...protocol.sequences import Logprobs
from .provider import Scores


class Results(NamedTuple):
    """Views of one flat buffer, for one batch size."""

    token_ids: torch.Tensor
    scores: Scores
    # The prefixes of the buffer that a step may copy: the tokens; the tokens and all scores but
    # `picked`; and everything.
    prefixes: tuple[torch.Tensor, torch.Tensor, torch.Tensor]

    @staticmethod
    def cells(rows: int, max_top: int) -> int:
        return _aligned(rows) * sum(_widths(max_top))

    @classmethod
    def from_buffer(cls, flat: torch.Tensor, rows: int, max_top: int) -> "Results":
        """`flat` is int32. Every column is contiguous and starts at an aligned address."""
        widths = _widths(max_top)
        ends = (_aligned(rows) * np.cumsum(widths)).tolist()
        token_ids, chosen, ranks, top_ids, top, picked = (
            flat[start : start + rows * width]
            for start, width in zip([0, *ends], widths, strict=False)
        )
        scores = Scores(
            chosen.view(torch.float32),
            ranks,
            top_ids.view(rows, max_top),
            top.view(torch.float32).view(rows, max_top),
            picked.view(torch.float32).view(rows, -1),
        )
        return cls(token_ids, scores, (flat[:rows], flat[: ends[-2]], flat[: ends[-1]]))

    def logprobs(self, rows: int, top: int, picks: int) -> Logprobs:
        """Views of host results, as wide as was asked for."""
        chosen, ranks, top_ids, tops, picked = (column.numpy()[:rows] for column in self.scores)
        return Logprobs(chosen, ranks, top_ids[:, :top], tops[:, :top], picked[:, :picks])


def _widths(max_top: int) -> tuple[int, ...]:
    return 1, 1, 1, max_top, max_top, MAX_LOGPROB_TOKEN_IDS


def _aligned(rows: int) -> int:
    return -(-rows // 4) * 4
