"""Finds out how a chat template handles tools, by rendering short conversations with it.

Its source says too little: templates of one family use the same markers for different syntaxes.
"""

import json
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from ....protocol.errors import RequestError
from ....protocol.options import TextOptions
from ....protocol.sequences import Delta, Finish
from ...formats.calls import ToolFormat
from ...formats.parser import OutputParser
from ...formats.reader import is_json
from .templates import ChatTemplate
from .tool_messages import with_thinking_block

Json = dict[str, Any]

_NAME, _PLACE, _ID, _THOUGHT = "probed_function", "Probed place", "probed123", "Probed thought"
_ARGUMENTS = {"days": 3, "place": _PLACE}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "description": "How long."},
        "place": {"type": "string", "description": "Where."},
    },
    "required": ["days", "place"],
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
        self.shows_tools = _NAME in self._prompt
        bare = [{"type": "function", "function": {"name": _NAME}}]
        self.needs_whole_tools = not self._render([_QUESTION], bare)

        # For a request without tools, and one with them: a model may have a template for each.
        histories = [self._render([_QUESTION, _CALLING, _RESULT], t) for t in (None, _TOOLS)]
        self.writes_calls = [_PLACE in history for history in histories]
        self.writes_results = [_RESULT["content"] in history for history in histories]
        answered = self._render([_QUESTION, _ANSWER], _TOOLS)
        start = len(commonprefix([self._prompt, answered, histories[True]]))  # noqa: RUF071
        self._reply = histories[True][start:]

        thinking = _CALLING | {"reasoning": _THOUGHT, "reasoning_content": _THOUGHT}
        self.writes_reasoning = _THOUGHT in self._render([_QUESTION, thinking, _RESULT], _TOOLS)
        as_block = self._render([_QUESTION, with_thinking_block(thinking), _RESULT], _TOOLS)
        self.takes_thinking_blocks = not self.writes_reasoning and (
            _THOUGHT in as_block and repr(_THOUGHT) not in as_block  # and not as a printed list
        )

    def tool_format(self, candidates: Iterable[ToolFormat]) -> ToolFormat | None:
        """Return the format in which the template's call parses back to itself.

        A template that writes no calls is judged by the syntax that its prompt asks for.
        """
        if not self.writes_calls[True]:
            asked = (f for f in candidates if f.hints and all(h in self._prompt for h in f.hints))
            return max(asked, key=lambda each: len(each.hints), default=None)
        # Parsers forgive whitespace, so prefer the format that also writes the very same text.
        fitting = filter(self._parses_back, candidates)
        return max(
            fitting, key=lambda f: f.write([(_NAME, _ARGUMENTS)]) in self._reply, default=None
        )

    def _parses_back(self, tool_format: ToolFormat) -> bool:
        options = TextOptions(tool_format=tool_format.name, reasoning_format=tool_format.thinking)
        OutputParser(options).feed([self._reply], delta := Delta(0, finish=Finish("stop")))
        return any(
            call.name == _NAME and is_json(call.text) and json.loads(call.text) == _ARGUMENTS
            for call in delta.tool_calls
        )

    def _render(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Return the prompt, or nothing if the template refuses."""
        try:
            return self._template.render(messages, tools, {"add_generation_prompt": True})
        except RequestError:
            return ""
