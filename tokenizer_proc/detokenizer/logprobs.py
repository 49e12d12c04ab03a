"""Renders logprobs in the shape of each API, as the JSON columns of `Delta.logprobs`."""

from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import msgspec
import numpy as np

from ...protocol.options import LogprobOptions
from ...protocol.sequences import Logprobs, Sequence
from .tokens import TokenScore, token_scores
from .vocabulary import DecodingVocabulary, Utf8Decoder

Columns = dict[str, list[Any]]
Scored = list[tuple[int, TokenScore | None]]  # ids and scores; a prompt's first token has none

SLICE_LOGPROBS = 4096  # are rendered at a time, which takes a few milliseconds
_TOKEN_COST = 16  # a token costs as much as this many of its alternatives

_encode = msgspec.json.Encoder().encode


class ChatAlternative(msgspec.Struct, gc=False):
    token: str | None
    logprob: float
    bytes: msgspec.Raw | None


class ChatToken(ChatAlternative, gc=False):
    top_logprobs: list[ChatAlternative]


class VllmLogprob(msgspec.Struct, gc=False):
    logprob: float
    rank: int | None  # None for a token outside the top k that was requested by id
    decoded_token: str | None


class IdAlternative(msgspec.Struct, gc=False):
    token: str  # what vLLM's clients read before 0.32
    token_id: int
    logprob: float
    rank: int | None


class IdToken(IdAlternative, gc=False):
    top_logprobs: list[IdAlternative]  # the sampled token comes first


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _nothing(token_id: int) -> None:
    return None


class LogprobRenderer:
    """Renders one sequence's logprobs. It tracks text offsets, so tokens must come in order."""

    def __init__(
        self, sequence: Sequence, asked: LogprobOptions, vocabulary: DecodingVocabulary | None
    ) -> None:
        self._asked, self._options = asked, sequence.text
        self._text: Callable[[int], str | None] = _nothing
        self._bytes: Callable[[int], msgspec.Raw | None] = _nothing
        self._name: Callable[[int], str] = _id_name
        if vocabulary:
            self._text, self._bytes = vocabulary.texts.__getitem__, vocabulary.json_bytes
            self._name = vocabulary.exact_text
        if sequence.text.tokens_as_ids:
            self._name = _id_name
        self._chat_name = _id_name if self._name is _id_name else self._text
        self._utf8 = Utf8Decoder(vocabulary.errors if vocabulary else "replace")
        self._offset = 0
        widest = max(asked.top or 0, asked.prompt_top) + len(asked.token_ids)
        self.slice_tokens = max(SLICE_LOGPROBS // (widest + _TOKEN_COST), 1)

    def prompt(
        self, token_ids: np.ndarray, scores: list[Logprobs], echo: list[bytes]
    ) -> Iterator[Columns]:
        """Render the prompt's logprobs, a slice at a time."""
        size, start = self.slice_tokens, self._asked.prompt_start
        if start is None and not echo:
            return
        known = (
            score
            for chunk in scores
            for first in range(0, len(chunk.chosen), size)
            for score in token_scores(chunk.take(slice(first, first + size)))
        )
        aligned = chain(repeat(None, start or 0), known, repeat(None))
        scored = zip(token_ids.tolist(), aligned, strict=False)
        for first in range(0, len(token_ids), size):
            yield self._prompt_slice(list(islice(scored, size)), echo[first : first + size], first)

    def _prompt_slice(self, scored: Scored, echo: list[bytes], first: int) -> Columns:
        asked, options = self._asked, self._options
        columns: Columns = {}
        if "completions" in options.dialects and options.echo:
            columns |= self._completions(scored, echo, options.shown_top)
        if "sglang" in options.dialects and (start := options.shown_prompt_start) is not None:
            shown = scored[max(start - first, 0) :]
            if start >= first:
                shown[:1] = [(token_id, None) for token_id, _ in shown[:1]]
            columns |= self._sglang("input", shown, asked.prompt_top)
        if "vllm_prompt" in options.dialects:
            top = asked.prompt_top if options.shown_prompt_top is None else options.shown_prompt_top
            columns["prompt_logprobs"] = self._vllm(scored, top)
        return columns

    def output(self, scored: Scored, pieces: list[bytes]) -> Columns:
        columns: Columns = {}
        if (top := self._asked.top) is not None:
            for dialect in self._options.dialects:
                if dialect == "completions":
                    columns |= self._completions(scored, pieces, top)
                elif dialect == "chat":
                    columns["content"] = self._chat(scored, top)
                elif dialect == "sglang":
                    columns |= self._sglang("output", scored, top)
                elif dialect == "vllm":
                    columns["logprobs"] = self._vllm(scored, top)
                elif dialect == "vllm_tokens":
                    columns["content"] = [_id_token(v) for v in self._vllm(scored, top) if v]
        return columns

    def advance(self, pieces: list[bytes]) -> list[int]:
        """Move past these tokens' bytes, and return the character offset at which each starts."""
        offsets = []
        for piece in pieces:
            # An incomplete character that this token doesn't continue becomes U+FFFD.
            if self._utf8.unfinished and piece and not 0x80 <= piece[0] < 0xC0:
                self._offset += len(self._utf8.decode(b"", final=True))
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(piece))
        return offsets

    def _alternatives(self, score: TokenScore, top: int) -> dict[int, float]:
        """Return the logprobs of the top tokens, and then of those requested by id."""
        found = dict(zip(score.top_ids[:top], score.top, strict=False))
        if self._asked.token_ids:
            found.update(zip(self._asked.token_ids, score.picked, strict=False))
        return found

    def _completions(self, scored: Scored, pieces: list[bytes], top: int) -> Columns:
        return {
            "tokens": [self._name(token_id) for token_id, _ in scored],
            "token_logprobs": [score and score.logprob for _, score in scored],
            "top_logprobs": [score and self._by_name(i, score, top) for i, score in scored],
            "text_offset": self.advance(pieces),
        }

    def _by_name(self, chosen: int, score: TokenScore, top: int) -> dict[str, float]:
        by_id = self._alternatives(score, top)
        by_id[chosen] = score.logprob
        by_name = dict(zip(map(self._name, by_id), by_id.values(), strict=False))
        if len(by_name) < len(by_id):
            # Some tokens have the same text. The sampled one keeps it, or else the likeliest,
            # and the others are named by id.
            owners = {self._name(i): i for i in [*reversed(by_id), chosen]}
            names = {i: name for name, i in owners.items()}
            by_name = {names.get(i, _id_name(i)): logprob for i, logprob in by_id.items()}
        return by_name

    def _chat(self, scored: Scored, top: int) -> list[ChatToken]:
        name, raw = self._chat_name, self._bytes

        def alternatives(score: TokenScore) -> list[ChatAlternative]:
            by_id = self._alternatives(score, top)
            return list(map(ChatAlternative, map(name, by_id), by_id.values(), map(raw, by_id)))

        return [ChatToken(name(i), s.logprob, raw(i), alternatives(s)) for i, s in scored if s]

    def _sglang(self, side: str, scored: Scored, top: int) -> Columns:
        text = self._text if self._options.text_in_logprobs else _nothing

        def triples(logprobs: list[float], ids: list[int] | tuple[int, ...]) -> list[Any]:
            return list(zip(logprobs, ids, map(text, ids), strict=False))

        columns: Columns = {
            f"{side}_token_logprobs": [(s and s.logprob, i, text(i)) for i, s in scored]
        }
        if top:
            columns[f"{side}_top_logprobs"] = [
                s and triples(s.top[:top], s.top_ids) for _, s in scored
            ]
        if picked := self._asked.token_ids:
            columns[f"{side}_token_ids_logprobs"] = [
                s and triples(s.picked, picked) for _, s in scored
            ]
        return columns

    def _vllm(self, scored: Scored, top: int) -> list[dict[int, VllmLogprob] | None]:
        def by_id(chosen: int, score: TokenScore) -> dict[int, VllmLogprob]:
            # Reversed, so that tied tokens end up with the rank of the first of them.
            ranks = dict(zip(reversed(score.top[:top]), range(top, 0, -1), strict=False))
            found = {chosen: VllmLogprob(score.logprob, score.rank, self._text(chosen))}
            for i, logprob in self._alternatives(score, top).items():
                if i != chosen:
                    found[i] = VllmLogprob(logprob, ranks.get(logprob), self._text(i))
            return found

        return [by_id(i, score) if score else None for i, score in scored]


def _id_token(by_id: dict[int, VllmLogprob]) -> IdToken:
    top = [IdAlternative(_id_name(i), i, each.logprob, each.rank) for i, each in by_id.items()]
    return IdToken(top[0].token, top[0].token_id, top[0].logprob, top[0].rank, top)


def encode_columns(columns: Columns) -> dict[str, list[bytes]]:
    """Encode each column without its brackets, so that the front can join deltas unparsed."""
    return {name: [_encode(values)[1:-1]] for name, values in columns.items() if values}
