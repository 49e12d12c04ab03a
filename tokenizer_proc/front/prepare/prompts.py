"""From text, token ids or messages to a prompt's token ids."""

from collections.abc import Collection
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ....protocol.errors import RequestError
from ....protocol.model import ModelInfo
from ....protocol.options import Constraint
from ....protocol.settings import Settings
from ...tokenizer import load_tokenizer
from ..api.fields import MAX_PROMPTS, ChatRequest
from .templates import ChatTemplate, template_message
from .tools import ChatFormats, ChatPlan

Prompt = str | list[int]

_PIECE = 2**16  # characters
_SET_BY_REQUEST = {"messages", "tools", "add_generation_prompt", "chat_template"}


class PromptEncoder:
    """Holds no state that changes, so any thread may use it."""

    def __init__(self, settings: Settings, model: ModelInfo) -> None:
        self.tokenizer_vocab_size = model.tokenizer_vocab_size
        skip = settings.skip_tokenizer_init
        self._tokenizer = None if skip else load_tokenizer(model.tokenizer_folder)
        self.template = ChatTemplate(model.tokenizer_folder, settings.chat_template)
        self.formats = ChatFormats(settings, self.template.source_with_tools)

    def tokenizer(self, field: str) -> Tokenizer:
        """The tokenizer, for a request field that can't do without one."""
        if self._tokenizer is None:
            raise RequestError(
                f"`{field}` needs a tokenizer, and this server runs with --skip-tokenizer-init: "
                "it takes and returns token ids only.",
                field,
            )
        return self._tokenizer

    def check_ids(self, token_ids: Collection[int], field: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.tokenizer_vocab_size:
            raise RequestError(
                f"Token ids in `{field}` must be from 0 to {self.tokenizer_vocab_size - 1}.", field
            )

    def encode(self, text: str, field: str, special: bool = False) -> list[int]:
        # Only the batch methods release the GIL.
        (encoding,) = self.tokenizer(field).encode_batch_fast([text], add_special_tokens=special)
        token_ids: list[int] = encoding.ids
        return token_ids

    def encode_up_to(
        self, limit: int, text: str, field: str, special: bool, from_end: bool = False
    ) -> list[int]:
        """All the text's tokens, or else well over `limit` from one of its ends.

        Tokenizing takes a hundred times a text's size in memory, so a huge one is first
        measured in pieces.
        """
        counted = taken = 0
        while len(text) - taken > max(_PIECE, 4 * (limit - counted)):
            start = len(text) - taken - _PIECE if from_end else taken
            counted += len(self.encode(text[start : start + _PIECE], field))
            taken += _PIECE
            if counted > limit + 1024 + taken // 1024:  # a margin for tokens that the cuts split
                text = text[-taken:] if from_end else text[:taken]
        return self.encode(text, field, special)

    def prompt_ids(
        self,
        prompt: Prompt,
        field: str,
        limit: int,
        special: bool = True,
        truncate_from: str | None = None,
    ) -> np.ndarray:
        if isinstance(prompt, str) and prompt:
            prompt = self.encode_up_to(limit, prompt, field, special, truncate_from == "left")
        if not prompt:
            raise RequestError(f"`{field}` must not be empty.", field)
        assert isinstance(prompt, list)
        if truncate_from:
            prompt = prompt[-limit:] if truncate_from == "left" else prompt[:limit]
        if len(prompt) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, and `{field}` has at "
                f"least {len(prompt)}.",
                field,
            )
        self.check_ids(prompt, field)
        return np.array(prompt, np.int32)

    def render_chat(
        self, request: ChatRequest, constraint: Constraint | None
    ) -> tuple[str, ChatPlan]:
        self.tokenizer("messages")
        plan = self.formats.plan(
            [template_message(message) for message in request.messages],
            request.tools,
            request.tool_choice,
            request.parallel_tool_calls,
            constraint,
        )
        prompt = self.template.render(
            plan.messages, plan.template_tools, _variables(request), request.continue_final_message
        )
        return prompt, plan


def _variables(request: ChatRequest) -> dict[str, Any]:
    if request.add_generation_prompt and request.continue_final_message:
        raise RequestError(
            "`continue_final_message` and `add_generation_prompt` exclude each other.",
            "continue_final_message",
        )
    if taken := _SET_BY_REQUEST & request.chat_template_kwargs.keys():
        raise RequestError(
            f"`chat_template_kwargs` can't set {min(taken)}.", "chat_template_kwargs"
        )
    opens_reply = request.add_generation_prompt is not False and not request.continue_final_message
    variables: dict[str, Any] = {
        "add_generation_prompt": opens_reply,
        "documents": request.documents,
    }
    if effort := request.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables | request.chat_template_kwargs


def split_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    """One prompt or a batch of them, as a batch."""
    if isinstance(given, str):
        return [given]
    if not given:
        raise RequestError(f"`{field}` must not be empty.", field)
    kinds = set(map(type, given))
    if kinds <= {int}:
        return [given]
    if int in kinds:
        raise RequestError(f"`{field}` mixes token ids with whole prompts.", field)
    if len(given) > MAX_PROMPTS:
        raise RequestError(f"`{field}` has more than {MAX_PROMPTS} prompts.", field)
    return given
