"""Counts a reply's thinking tokens, and says which tokens close it once they reach their limit."""

import codecs

import numpy as np

from ...grammar.vocabulary import Vocabulary
from ...protocol.options import ThinkingLimit

_MAX_UNREAD_TOKENS = 256  # so that no step reads a long output at once


class ThinkingTracker:
    """Depends only on the output's tokens, so every rank, and a resumed sequence, does the same."""

    def __init__(self, limit: ThinkingLimit, tokens: int, vocabulary: Vocabulary) -> None:
        self._limit, self._vocabulary = limit, vocabulary
        self._left = tokens
        self._read = 0  # output tokens
        self._thinking = limit.opened
        self._over = False  # no more thinking can come
        self._label = ""  # what may still come of the label
        self._closing: list[int] = []  # the forced tokens that are still to come
        self._text = ""  # the end of the text since the last marker
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def free_tokens(self) -> int | None:
        """If `allowed` left the model free: for how many tokens at least. None means for ever."""
        return None if self._over else min(max(self._left, 1), _MAX_UNREAD_TOKENS)

    def allowed(self, output: np.ndarray) -> list[int] | None:
        """The only tokens that may follow the output, or None if the model is free."""
        for token_id in output[self._read :].tolist():
            if self._over and not self._closing:
                break
            self._advance(token_id)
        self._read = len(output)
        if self._closing or not self._must_close:
            return self._closing[:1] or None
        if self._utf8.getstate()[0]:  # a grammar can't go on after half a character
            return self._vocabulary.continuation_ids
        return self._closing_ids()[:1]

    def _advance(self, token_id: int) -> None:
        forced = self._closing or (self._closing_ids() if self._must_close else [])
        self._closing = forced[1:] if forced[:1] == [token_id] else []
        if self._over:
            return
        piece, limit = self._utf8.decode(self._vocabulary.spelled[token_id]), self._limit
        text = self._text + piece
        if not self._thinking:
            text = text if limit.reopens else text.lstrip()
            before, self._text = text.partition(limit.start)[::2]
            if limit.start in text and (limit.reopens or not before):
                self._thinking, self._label = True, limit.label.removeprefix(self._text)
            else:
                self._over = not (limit.reopens or limit.start.startswith(text))
                self._text = text[-len(limit.start) :]
        elif limit.end in text:
            self._thinking, self._over, self._text = False, not limit.reopens, ""
        elif self._label and self._label.startswith(piece):
            self._label = self._label.removeprefix(piece)
        else:
            self._left, self._label, self._text = self._left - 1, "", text[-len(limit.closing) :]

    @property
    def _must_close(self) -> bool:
        return self._thinking and self._left <= 0 and not self._label

    def _closing_ids(self) -> list[int]:
        closing, encode = self._limit.closing, self._vocabulary.encode_markup
        if len(encode(self._limit.end)) > 1:  # the model may have begun to write it
            begun = max(n for n in range(len(closing)) if self._text.endswith(closing[:n]))
            closing = closing[begun:]
        return encode(closing)
