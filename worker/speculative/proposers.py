"""What a proposer is, and those that need no model."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from ..grammar.constraints import Constraints

_MOST_FORCED_BYTES = 256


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

    def __init__(self, constraints: Constraints, model_folder: str) -> None:
        self._masks, self._vocabulary = constraints.masks, constraints.vocabulary
        self._tokenizer = Tokenizer.from_file(f"{model_folder}/tokenizer.json")
        self._encode = functools.lru_cache(4096)(self._tokenize)

    def propose(self, limits: list[tuple[History, int]]) -> list[Proposal]:
        forced = self._masks.forced_text([history.row for history, _ in limits])
        texts = (forced.get(history.row, b"")[:_MOST_FORCED_BYTES] for history, _ in limits)
        return [
            Proposal(self._encode(text)[:n]) for text, (_, n) in zip(texts, limits, strict=True)
        ]

    def _tokenize(self, text: bytes) -> list[int]:
        encoding = self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        spellings = self._vocabulary.tokens
        usual: list[int] = [i for i in encoding.ids if i < len(spellings) and spellings[i]]
        # A tokenizer may add a space, and it can't take half a character.
        faithful = b"".join(spellings[i] for i in usual) == text
        return usual if faithful else self._vocabulary.encode(text)
