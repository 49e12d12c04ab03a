"""What a proposer is, and those that need no model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..grammar.masks import MaskMaker


@dataclass(slots=True)
class History:
    """What the host knows of a row."""

    row: int
    buffer: np.ndarray  # as long as the sequence may get
    length: int
    stop_ids: frozenset[int]
    ended: bool = False  # though the scheduler has yet to say so
    draft_computed: int = 0  # tokens whose KV the draft model has

    @property
    def token_ids(self) -> np.ndarray:
        return self.buffer[: self.length]


class Proposal(NamedTuple):
    token_ids: list[int]
    sources: list[int] = []  # see `Drafts.sources`


class Proposer(ABC):
    @abstractmethod
    def propose(self, limits: list[tuple[History, int]]) -> list[Proposal]:
        """For each row, at most so many tokens that may well come next."""


class NgramProposer(Proposer):
    """What followed the last time that the sequence had the longest run of its last tokens."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def propose(self, limits: list[tuple[History, int]]) -> list[Proposal]:
        return [Proposal(self._continuation(history.token_ids, n)) for history, n in limits]

    def _continuation(self, token_ids: np.ndarray, limit: int) -> list[int]:
        ends = np.flatnonzero(token_ids[:-1] == token_ids[-1])
        matched = min(len(ends), 1)
        while 0 < matched < self._longest:
            longer = ends[
                (ends >= matched) & (token_ids[ends - matched] == token_ids[-1 - matched])
            ]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < self._shortest:
            return []
        following: list[int] = token_ids[ends[-1] + 1 :][:limit].tolist()
        return (following * limit)[:limit]  # a match this near the end is a loop


class GrammarProposer(Proposer):
    """The text that the grammar forces, in the tokens that the model will likely choose for it."""

    def __init__(self, masks: MaskMaker) -> None:
        self._masks = masks

    def propose(self, limits: list[tuple[History, int]]) -> list[Proposal]:
        forced = self._masks.forced_tokens([history.row for history, _ in limits])
        return [Proposal(forced.get(history.row, [])[:n]) for history, n in limits]
