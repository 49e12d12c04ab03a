"""Picks the model's formats for tool calls and thinking, and applies them to a conversation."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ....protocol.errors import RequestError, StartError
from ....protocol.options import Constraint, TextOptions
from ....protocol.settings import Settings
from ...formats import OR_JSON, THINK_FORMATS, TOOL_FORMATS
from ..request import Function, NamedTool, Tool, ToolChoice
from . import tool_messages
from .template_probe import TemplateProbe
from .templates import ChatTemplate
from .tool_grammar import tool_constraint

Json = dict[str, Any]

# The values of --tool-call-parser, including vLLM's and SGLang's, and the format of each.
TOOL_PARSER_NAMES = {
    "hermes": "hermes",
    "qwen": "hermes",
    "qwen25": "hermes",
    "llama3": "llama3",
    "llama3_json": "llama3",
    "mistral": "mistral",
}


class ChatPlan(msgspec.Struct, frozen=True):
    """What the chat template is given, and how the reply is constrained and parsed."""

    messages: list[Json]
    template_tools: list[Json] | None = None
    constraint: Constraint | None = None
    tool_format: str | None = None  # None if the reply may call no tool


class ChatFormats:
    def __init__(self, settings: Settings, template: ChatTemplate) -> None:
        source, parser = template.source_with_tools or "", settings.tool_call_parser
        if parser != "auto" and parser not in TOOL_PARSER_NAMES:
            known = ", ".join(["auto", *TOOL_PARSER_NAMES])
            raise StartError(f"--tool-call-parser {parser} is unknown. Choose from: {known}.")
        probe = TemplateProbe(template)
        name = TOOL_PARSER_NAMES.get(parser) or probe.tool_format()
        self._tool_format = name or "hermes"
        # If we can't parse the template's own call format, the template is not given the tools.
        # They are described in the messages instead, in a format that we can parse.
        self._template_has_tools = name is not None and probe.shows_tools
        self._needs_whole_tools = probe.needs_whole_tools
        # For requests without tools, and with them.
        self._writes_calls = [
            self._template_has_tools and probe.writes_calls(t) for t in (False, True)
        ]
        self._writes_results = [
            self._template_has_tools and probe.writes_results(t) for t in (False, True)
        ]
        self._template_has_system = "system" in source or "raise_exception" not in source

        thinking = settings.reasoning_parser
        self._think_format = thinking and thinking.replace("-", "_")
        if self._think_format and self._think_format not in THINK_FORMATS:
            known = ", ".join(THINK_FORMATS)
            raise StartError(f"--reasoning-parser {thinking} is unknown. Choose from: {known}.")

    def plan(
        self,
        messages: list[Json],
        tools: list[Tool] | None,
        tool_choice: ToolChoice | None,
        parallel_tool_calls: bool,
        constraint: Constraint | None,
    ) -> ChatPlan:
        """Check the tools and fit them into `messages`, which come from `template_message`."""
        choice = tool_choice or "auto"
        functions = [tool.function for tool in tools or ()]
        callable_functions = _callable_functions(functions, choice)
        shown = [
            {"type": "function", "function": msgspec.to_builtins(replace(function, strict=None))}
            for function in (functions if callable_functions else ())
        ]
        name = self._tool_format
        if name == "mistral":
            messages = list(map(tool_messages.with_mistral_ids, messages))
        if not self._writes_calls[bool(shown)]:
            messages = tool_messages.with_calls_as_text(messages, TOOL_FORMATS[name])
        elif name == "llama3":
            messages = tool_messages.with_one_call_each(messages)
        if not self._writes_results[bool(shown)]:
            messages = tool_messages.with_results_as_text(messages)
        if shown and not self._template_has_tools:
            messages = tool_messages.with_tools_described(
                messages, shown, TOOL_FORMATS[name], self._template_has_system
            )
        elif self._needs_whole_tools:
            shown = list(map(tool_messages.whole_tool, shown))
        if not callable_functions:
            return ChatPlan(messages, constraint=constraint)

        name += OR_JSON if constraint else ""
        parallel = parallel_tool_calls and not isinstance(choice, NamedTool)
        constraint = tool_constraint(
            TOOL_FORMATS[name], callable_functions, choice != "auto", parallel, constraint
        )
        return ChatPlan(messages, shown if self._template_has_tools else None, constraint, name)

    def with_reasoning(
        self, prompt: str, constraint: Constraint | None, text: TextOptions
    ) -> tuple[Constraint | None, TextOptions]:
        """Set up reasoning parsing, and delay the constraint until the thinking has ended.

        The end of the prompt shows whether the template has opened the thinking, has closed it,
        or leaves that to the model.
        """
        if not self._think_format:
            return constraint, text
        think, prompt = THINK_FORMATS[self._think_format], prompt.rstrip()
        if prompt.endswith(think.end):
            return constraint, text
        opened = prompt.endswith(think.start)
        if constraint:
            start = "" if opened else think.start
            constraint = replace(
                constraint, think_start=start, think_end=think.end, think_gap=think.gap
            )
        return constraint, replace(
            text, reasoning_format=self._think_format, starts_thinking=opened
        )


def _callable_functions(functions: list[Function], choice: ToolChoice) -> list[Function]:
    """Check the tools, and return those that this reply may call."""
    by_name: dict[str, Function] = {}
    for i, function in enumerate(functions):
        field = f"tools[{i}].function"
        if not function.name or function.name in by_name:
            raise RequestError(f"{field}.name is empty, or that of an earlier tool.", "tools")
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f'{field}.parameters must have the type "object".', "tools")
        by_name[function.name] = function
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in by_name:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
        return [by_name[name]]
    if choice == "required" and not functions:
        raise RequestError('tool_choice "required" needs at least one tool.', "tool_choice")
    return [] if choice == "none" else functions
