"""Builds the prompts of an embedding model or a classifier, from texts or pairs of them."""

import itertools
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from ....protocol.errors import RequestError
from ....protocol.pooling import PoolingSpec
from ..request import Prompt
from .cancellation import check_cancelled
from .prompts import PromptEncoder


class TextLayout(Struct, frozen=True, kw_only=True):
    """A request's options for turning its texts into prompts."""

    field: str  # that errors name
    add_special_tokens: bool = True
    max_tokens: int | None = None  # a longer prompt is truncated, rather than refused
    side: Literal["left", "right"] = "right"
    instruction: str | None = None
    variables: dict[str, Any] = {}  # of the chat template

    def refuse_template_options(self, reason: str) -> None:
        if self.instruction is not None or self.variables:
            field = "chat_template_kwargs" if self.variables else "instruction"
            raise RequestError(f"`{field}` is for a chat template, and {reason}.", field)


class PoolingPrompts:
    """Truncation cuts only the texts. What surrounds them stays, since the model pools its end."""

    def __init__(
        self, spec: PoolingSpec, encoder: PromptEncoder, context: int, has_own_template: bool
    ) -> None:
        self._spec, self._encoder, self._context = spec, encoder, context
        self._templates_pairs = spec.uses_template or has_own_template

    def single(self, given: Prompt, layout: TextLayout) -> list[int]:
        if not isinstance(given, str):
            layout.refuse_template_options("token ids get none")
            return _cut(given, layout.max_tokens or len(given), layout.side)
        if self._spec.uses_template:
            return self._prompt([given], ["user"], layout)
        layout.refuse_template_options("this model puts a single text in none")
        return self._prompt([given], None, layout)

    def pair(self, query: str, document: str, layout: TextLayout) -> list[int]:
        if self._templates_pairs:
            return self._prompt([query, document], ["query", "document"], layout)
        layout.refuse_template_options("this server has no --chat-template")
        # As in vLLM, an LM that answers yes or no gets one text, which the caller has laid out.
        texts = [query + document] if self._spec.token_ids else [query, document]
        return self._prompt(texts, None, layout)

    def shortened(self, text: str, tokens: int, field: str) -> str:
        """Return the text's first `tokens` tokens."""
        token_ids = self._encoder.encode_up_to(tokens, text, field, False, "right")
        return text if len(token_ids) <= tokens else self._decode(token_ids[:tokens], field)

    def _prompt(self, texts: list[str], roles: list[str] | None, layout: TextLayout) -> list[int]:
        check_cancelled()
        if self._spec.lowercases:
            texts = [text.lower() for text in texts]
        if roles:
            return self._rendered(texts, roles, layout)
        texts = [self._spec.prompt + texts[0], *texts[1:]]
        parts = [self._encode(text, layout) for text in texts]
        frame: list[list[int]] = [[]] * (len(texts) + 1)
        if layout.add_special_tokens:
            frame = self._encoder.special_frames[len(texts) - 1]
        if layout.max_tokens:
            parts = _fitted(parts, layout.max_tokens - sum(map(len, frame)), layout)
        runs = itertools.chain(*zip(frame, [*parts, []], strict=True))
        return [*itertools.chain(*runs)]

    def _rendered(self, texts: list[str], roles: list[str], layout: TextLayout) -> list[int]:
        encoder, field, limit = self._encoder, layout.field, layout.max_tokens
        system = self._spec.prompt if layout.instruction is None else layout.instruction
        opening = [{"role": "system", "content": system}] if system else []
        variables = encoder.default_variables | {"add_generation_prompt": False} | layout.variables
        if layout.instruction is not None:
            variables["instruction"] = layout.instruction
        parts = [self._encode(text, layout) for text in texts] if limit else []
        room = limit or 0
        while True:  # a cut text may be tokenized otherwise, and so need another round
            if limit and sum(map(len, parts)) > room:
                parts = _fitted(parts, room, layout)
                texts = [self._decode(part, field) for part in parts]
            messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
            prompt = encoder.template.render(opening + messages, None, variables, field=field)
            token_ids = encoder.encode_up_to(self._context, prompt, field, False)
            if not limit or len(token_ids) <= limit:
                return token_ids
            room = sum(map(len, parts)) - (len(token_ids) - limit)

    def _encode(self, text: str, layout: TextLayout) -> list[int]:
        limit, side = layout.max_tokens or self._context, layout.side if layout.max_tokens else None
        return self._encoder.encode_up_to(limit, text, layout.field, False, side)

    def _decode(self, token_ids: list[int], field: str) -> str:
        """A cut may have split a character."""
        text: str = self._encoder.require_tokenizer(field).decode(token_ids, False)
        return text.strip("\ufffd")

    def without_padding(self, token_ids: np.ndarray) -> np.ndarray:
        end = len(token_ids)
        while end > 1 and token_ids[end - 1] == self._spec.pad_token_id:
            end -= 1
        return token_ids[:end]


def _cut(token_ids: list[int], count: int, side: str) -> list[int]:
    return token_ids[:count] if side == "right" else token_ids[max(len(token_ids) - count, 0) :]


def _fitted(parts: list[list[int]], room: int, layout: TextLayout) -> list[list[int]]:
    """Cut one or two texts to `room` tokens in all, the longer one first."""
    if room < len(parts):
        raise RequestError(
            "`truncate_prompt_tokens` leaves no room for the text, beside the tokens around it.",
            "truncate_prompt_tokens",
        )
    if len(parts) == 1:
        return [_cut(parts[0], room, layout.side)]
    first = min(len(parts[0]), max(room // 2, room - len(parts[1])))
    return [_cut(parts[0], first, layout.side), _cut(parts[1], room - first, layout.side)]
