"""Drafts that the host makes, from the tokens that it has collected."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from ..grammar.constraints import Constraints

_MOST_FORCED_BYTES = 256


class DraftRequest(NamedTuple):
    row: int
    token_ids: np.ndarray  # its prompt and its output so far
    max_tokens: int  # of the draft


class Proposer(ABC):
    needs_grammar = False  # it has drafts only for constrained rows

    @abstractmethod
    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        """For each row, up to `max_tokens` tokens that are likely to come next."""


class NgramProposer(Proposer):
    """Prompt lookup: drafts what followed the longest earlier match of the last tokens."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request.token_ids, request.max_tokens) for request in requests]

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

    needs_grammar = True

    def __init__(self, constraints: Constraints, tokenizer_folder: str) -> None:
        self._masks, self._vocabulary = constraints.masks, constraints.vocabulary
        self._tokenizer = Tokenizer.from_file(f"{tokenizer_folder}/tokenizer.json")
        self._encode = functools.lru_cache(4096)(self._tokenize)

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        forced = self._masks.forced_text(np.array([request.row for request in requests]))
        return [
            self._encode(forced.get(request.row, b"")[:_MOST_FORCED_BYTES])[: request.max_tokens]
            for request in requests
        ]

    def _tokenize(self, text: bytes) -> list[int]:
        encoding = self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        spellings = self._vocabulary.tokens
        usual: list[int] = [i for i in encoding.ids if i < len(spellings) and spellings[i]]
        # A tokenizer may add a space, and it can't take half a character.
        faithful = b"".join(spellings[i] for i in usual) == text
        return usual if faithful else self._vocabulary.encode(text)
