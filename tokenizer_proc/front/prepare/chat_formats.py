"""Picks the model's formats for tool calls and thinking, and applies them to a conversation."""

from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ....protocol.errors import RequestError, StartError
from ....protocol.options import Constraint, TextOptions, ThinkingLimit
from ....protocol.settings import Settings
from ...formats import REASONING_PARSERS, THINK_FORMATS, TOOL_FORMATS, TOOL_PARSERS
from ...formats.calls import ToolFormat
from ...formats.hermes import HERMES
from ...formats.parameter_types import pack_types, parameter_types
from ...formats.thinking import ThinkFormat
from ..request import Conversation, Function, NamedTool, ToolChoice
from . import tool_messages
from .template_probe import TemplateProbe
from .templates import ChatTemplate
from .tool_grammar import tool_constraint

Json = dict[str, Any]
Format = TypeVar("Format")


class ChatPlan(msgspec.Struct, frozen=True):
    """What the chat template is given, and how the reply is constrained and parsed."""

    messages: list[Json]
    template_tools: list[Json] | None = None
    constraint: Constraint | None = None
    prefill: str | None = None  # the text of the assistant's message that the reply continues
    tool_format: str | None = None  # None if the reply may call no tool
    parameter_types: bytes = b""
    calls_or_json: bool = False
    text_beside_calls: bool = False  # any text, even if the calls have a grammar


class ChatFormats:
    def __init__(self, settings: Settings, template: ChatTemplate) -> None:
        source = template.source_with_tools or ""
        self._excludes_tools = settings.exclude_tools_when_tool_choice_none
        self._probe = probe = TemplateProbe(template)
        named = _named("--tool-call-parser", settings.tool_call_parser, TOOL_PARSERS)
        found = probe.tool_format(named or TOOL_FORMATS.values()) or next(iter(named), None)
        self.tools = found or HERMES
        # If we can't parse the template's own call format, the template is not given the tools.
        # They are described in the messages instead, in a format that we can parse.
        self._template_has_tools = found is not None and probe.shows_tools
        self._template_has_system = "system" in source or "raise_exception" not in source

        paired = THINK_FORMATS.get(self.tools.thinking or "")
        self.template_thinking = _thinking_of(source, paired)
        self.think = _chosen_thinking(settings.reasoning_parser, self.template_thinking, paired)

    def hides_tools(self, conversation: Conversation) -> bool:
        """Return whether it has tools that the model isn't shown, since it may call none."""
        is_none = conversation.tool_choice == "none"
        return is_none and self._excludes_tools and bool(conversation.tools)

    def plan(
        self,
        messages: list[Json],
        conversation: Conversation,
        constraint: Constraint | None,
        complete: bool = False,
    ) -> ChatPlan:
        """Check the tools and fit them into `messages`, which come from `template_message`."""
        choice, tool_format = conversation.tool_choice or "auto", self.tools
        functions = [tool.function for tool in conversation.tools or ()]
        callable_functions = _callable_functions(functions, choice, tool_format)
        if restricted := conversation.allowed_tools is not None and choice != "none":
            callable_functions = _only(callable_functions, conversation.allowed_tools or [], choice)
        shows = callable_functions or (choice == "none" and not self._excludes_tools)
        shown = [
            {"type": "function", "function": msgspec.to_builtins(replace(function, strict=None))}
            for function in (functions if shows else ())
        ]
        shows_schema = shown and choice == "auto" and conversation.shows_schema
        if shows_schema and constraint and constraint.kind == "json_schema":
            # A model that expects to answer in prose finds that masked, and calls again and again.
            wish = f"Your final answer must be JSON that follows this schema:\n{constraint.text}"
            messages = tool_messages.with_instruction(messages, wish, self._template_has_system)
        continued = conversation.continue_final_message and messages[-1]["role"] == "assistant"
        plan = ChatPlan(
            self._fitted(messages, shown, continued),
            self._template_tools(shown),
            constraint,
            messages[-1]["content"] if continued else None,
        )
        if continued and self.think and self.think.answer_start:
            if choice not in ("auto", "none"):
                raise RequestError(
                    "In this model's format, no call can follow the start of the answer.",
                    "continue_final_message",
                )
            return plan
        if not callable_functions:
            return plan

        typed = callable_functions if tool_format.needs_types else ()
        types = {function.name: parameter_types(function.parameters or {}) for function in typed}
        whole_reply = tool_constraint(
            tool_format,
            callable_functions,
            types,
            constraint,
            forced=choice != "auto",
            parallel=conversation.parallel_tool_calls and not isinstance(choice, NamedTool),
            restricted=restricted,
            complete=complete,
            input_grammars=conversation.input_grammars,
            validate=conversation.validate_arguments,
        )
        return replace(
            plan,
            constraint=whole_reply,
            tool_format=tool_format.name,
            parameter_types=pack_types(types),
            calls_or_json=constraint is not None and choice == "auto",
            text_beside_calls=constraint is None and choice == "auto",
        )

    def reply_options(
        self, plan: ChatPlan, prompt: str, text: TextOptions
    ) -> tuple[Constraint | None, TextOptions]:
        """Set up the reply's parser and its constraint, to go on from where the prompt ends."""
        think, constraint, prefill = self.think, plan.constraint, plan.prefill or ""
        thinks = opened = False
        if think and not (think.answer_start and plan.prefill is not None):
            thinks, opened, prefill = _thinking_state(think, prompt, prefill)
            if constraint:
                constraint = _after_thinking(constraint, think, thinks, opened, plan)
            thinks |= think.always and not (prefill and constraint)
        return constraint and replace(constraint, prefill=prefill), replace(
            text,
            tool_format=plan.tool_format,
            parameter_types=plan.parameter_types,
            calls_or_json=plan.calls_or_json,
            reasoning_format=think.name if think and thinks else None,
            starts_thinking=opened,
            prefill=prefill if plan.tool_format else "",
        )

    def thinking_limit(
        self, plan: ChatPlan, prompt: str, tokens: int | None
    ) -> ThinkingLimit | None:
        """Return None if the reply can't think. Without a parser, only free text can."""
        free_text = plan.text_beside_calls or not plan.constraint
        think = self.think or (self.template_thinking if free_text else None)
        if not think:
            return None
        thinks, opened, _ = _thinking_state(think, prompt, plan.prefill or "")
        reopens = think.always and not plan.constraint
        if not (thinks or reopens):
            return None
        closing = think.pad + think.end + think.gap
        return ThinkingLimit(
            tokens=tokens,
            start=think.start,
            label=think.label,
            end=think.end,
            closing=closing if plan.tool_format else closing + think.answer_start,
            opened=opened,
            reopens=reopens,
        )

    def _template_tools(self, shown: list[Json]) -> list[Json] | None:
        if not (shown and self._template_has_tools):
            return None
        return (
            list(map(tool_messages.whole_tool, shown)) if self._probe.needs_whole_tools else shown
        )

    def _fitted(self, messages: list[Json], shown: list[Json], continued: bool) -> list[Json]:
        """Write as text whatever the template would drop, and reshape what it would refuse."""
        probe, native, tool_format = self._probe, self._template_has_tools, self.tools
        if tool_format.short_ids:
            messages = list(map(tool_messages.with_short_ids, messages))
        messages = tool_format.fit_history(messages)
        if not (native and probe.writes_calls[bool(shown)]):
            think = None if probe.writes_reasoning or probe.takes_thinking_blocks else self.think
            messages = tool_messages.with_calls_as_text(messages, tool_format, think)
        if not (native and probe.writes_results[bool(shown)]):
            messages = tool_messages.with_results_as_text(messages)
        if shown and not native:
            messages = tool_messages.with_tools_described(
                messages, shown, tool_format, self._template_has_system
            )
        if probe.takes_thinking_blocks:
            whole = len(messages) - continued
            messages = [
                *map(tool_messages.with_thinking_block, messages[:whole]),
                *messages[whole:],
            ]
        return messages


def _named(flag: str, value: str, parsers: dict[str, tuple[Format, ...]]) -> tuple[Format, ...]:
    """Return the formats that a flag's value stands for; none for "auto"."""
    if value != "auto" and value.replace("-", "_") not in parsers:
        known = ", ".join(["auto", *parsers])
        raise StartError(f"{flag} {value} is unknown. Choose from: {known}.")
    return parsers.get(value.replace("-", "_"), ())


def _thinking_of(source: str, paired: ThinkFormat | None) -> ThinkFormat | None:
    """Return the format whose markers the template has. Many share theirs, so `paired` is first."""
    others = (each for each in THINK_FORMATS.values() if not each.answer_start)
    candidates = [paired, *others] if paired else others
    return next((each for each in candidates if each.start in source or each.end in source), None)


def _chosen_thinking(
    flag: str | None, detected: ThinkFormat | None, paired: ThinkFormat | None
) -> ThinkFormat | None:
    named = _named("--reasoning-parser", flag, REASONING_PARSERS) if flag else ()
    if not named:
        return paired if paired and paired.always else detected if flag else None
    chosen = paired if paired in named else named[0]
    assert chosen
    # Where thinking and calls are messages with headers, neither can be parsed without the other.
    if chosen != paired and (chosen.answer_start or (paired and paired.answer_start)):
        raise StartError(
            f"--reasoning-parser {flag} does not go with the model's format of tool calls. "
            "For gpt-oss, both are harmony."
        )
    return chosen


def _thinking_state(think: ThinkFormat, prompt: str, prefill: str) -> tuple[bool, bool, str]:
    """Return whether the reply may think, whether it already does, and its answer so far."""
    if think.end in prefill:
        return False, False, prefill.partition(think.end)[2].lstrip("\n" if think.gap else "")
    if prefill.lstrip().startswith(think.start):
        return True, True, ""
    before = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    if before.endswith((think.start + think.label).rstrip()):
        return True, True, ""
    return not prefill and not before.endswith(think.end), False, prefill


def _after_thinking(
    constraint: Constraint, think: ThinkFormat, thinks: bool, opened: bool, plan: ChatPlan
) -> Constraint:
    if not plan.tool_format:  # a format's own tag has the answer's header
        constraint = replace(constraint, answer_start=think.answer_start)
    if not thinks:
        return constraint
    start = "" if opened else think.lead + think.start + think.label
    return replace(constraint, think_start=start, think_end=think.end, think_gap=think.gap)


def _callable_functions(
    functions: list[Function], choice: ToolChoice, tool_format: ToolFormat
) -> list[Function]:
    """Check the tools, and return those that this reply may call."""
    by_name: dict[str, Function] = {}
    characters = tool_format.name_characters
    for i, function in enumerate(functions):
        field, name = f"tools[{i}].function", function.name
        if not name or name in by_name:
            raise RequestError(f"{field}.name is empty, or that of an earlier tool.", "tools")
        if characters and not (characters.fullmatch(name) and name == name.strip()):
            raise RequestError(f"{field}.name can't be written in this model's calls.", "tools")
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f'{field}.parameters must have the type "object".', "tools")
        by_name[name] = function
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in by_name:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
        return [by_name[name]]
    if choice == "required" and not functions:
        raise RequestError('tool_choice "required" needs at least one tool.', "tool_choice")
    return [] if choice == "none" else functions


def _only(functions: list[Function], names: list[str], choice: ToolChoice) -> list[Function]:
    by_name = {function.name: function for function in functions}
    if unknown := set(names) - by_name.keys():
        raise RequestError(
            f"tool_choice allows {min(unknown)[:128]!r}, which is not in tools.", "tool_choice"
        )
    if choice == "required" and not names:
        raise RequestError("tool_choice requires a call, and allows no tool.", "tool_choice")
    return [by_name[name] for name in dict.fromkeys(names)]
