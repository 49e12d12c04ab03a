"""Finds out how a chat template handles tools, by rendering short conversations with it.

Its source says too little: templates of one family use the same markers for different syntaxes.
"""

import json
from os.path import commonprefix
from typing import Any

import numpy as np

from ....protocol.errors import RequestError
from ....protocol.options import Sampling, TextOptions
from ....protocol.sequences import Delta, Sequence
from ...detokenizer.parsers import OutputParser
from ...formats import TOOL_FORMATS
from .templates import ChatTemplate

Json = dict[str, Any]

_NAME, _ARGUMENTS, _ID = "probed_function", {"place": "probed place", "days": 3}, "probed123"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["place", "days"],
}
_FUNCTION = {"name": _NAME, "description": "Probes.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_QUESTION = {"role": "user", "content": "Probed question"}
_ANSWER = {"role": "assistant", "content": "Probed answer"}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Probed result", "tool_call_id": _ID}


class TemplateProbe:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prompt = self._render([_QUESTION], _TOOLS)
        self._with_call = self._render([_QUESTION, _CALLING, _RESULT], _TOOLS)
        self.shows_tools = _NAME in self._prompt
        bare = [{"type": "function", "function": {"name": _NAME}}]
        self.needs_whole_tools = not self._render([_QUESTION], bare)

    def writes_calls(self, with_tools: bool) -> bool:
        """Whether earlier calls reach the prompt. A model may have another template for tools."""
        return _ARGUMENTS["place"] in self._history(with_tools)  # type: ignore[operator]

    def writes_results(self, with_tools: bool) -> bool:
        return _RESULT["content"] in self._history(with_tools)

    def tool_format(self) -> str | None:
        """Return the format in which the template's call parses back to itself.

        A template that writes no calls is judged by the syntax that its prompt asks for.
        """
        if not self.writes_calls(with_tools=True):
            asks = "<tool_call>" in self._prompt and '"arguments"' in self._prompt
            return "hermes" if asks else None
        answered = self._render([_QUESTION, _ANSWER], _TOOLS)
        start = len(commonprefix([self._prompt, answered, self._with_call]))  # noqa: RUF071
        return next((n for n in TOOL_FORMATS if _parses_back(n, self._with_call[start:])), None)

    def _history(self, with_tools: bool) -> str:
        return self._with_call if with_tools else self._render([_QUESTION, _CALLING, _RESULT], None)

    def _render(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Return the prompt, or nothing if the template refuses."""
        try:
            return self._template.render(messages, tools, {"add_generation_prompt": True})
        except RequestError:
            return ""


def _parses_back(name: str, reply: str) -> bool:
    sequence = Sequence(
        id=0,
        request_id="",
        front=0,
        prompt_ids=np.empty(0),
        sampling=Sampling(max_tokens=1),
        text=TextOptions(tool_format=name),
    )
    OutputParser(sequence).feed(reply, True, delta := Delta(0))
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
    except ValueError:
        return False
    return calls == [(_NAME, _ARGUMENTS)]
