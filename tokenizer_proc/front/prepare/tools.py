"""Tools and thinking in a chat request: what the template sees, and what is enforced."""

import hashlib
import json
from typing import Any, Literal, TypeAlias

import jinja2
import msgspec
from msgspec.structs import replace

from ....protocol.errors import RequestError, StartError
from ....protocol.options import Constraint, TextOptions
from ....protocol.settings import Settings
from ...formats import OR_JSON, THINK_FORMATS, TOOL_FORMATS, ToolFormat

Json: TypeAlias = dict[str, Any]

# Ours, vLLM's and SGLang's.
TOOL_PARSER_NAMES = {
    "hermes": "hermes",
    "qwen": "hermes",
    "qwen25": "hermes",
    "llama3": "llama3",
    "llama3_json": "llama3",
    "mistral": "mistral",
}
NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(msgspec.Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(msgspec.Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedTool


class ChatPlan(msgspec.Struct, frozen=True):
    messages: list[Json]
    template_tools: list[Json] | None = None
    constraint: Constraint | None = None
    tool_format: str | None = None


class ChatFormats:
    def __init__(self, settings: Settings, template_source: str | None) -> None:
        source, parser = template_source or "", settings.tool_call_parser
        if parser != "auto" and parser not in TOOL_PARSER_NAMES:
            known = ", ".join(["auto", *TOOL_PARSER_NAMES])
            raise StartError(f"--tool-call-parser {parser} is unknown. Choose from: {known}.")
        name = TOOL_PARSER_NAMES.get(parser) or _format_of_template(source)
        self._tool_format = name or "hermes"
        # A template that teaches a format which we can't parse is not shown the tools either.
        self._template_has_tools = name is not None and _reads_tools(source)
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
        """`messages` are as templates want them: content is text, and arguments are parsed."""
        choice = tool_choice or "auto"
        functions = [tool.function for tool in tools or ()]
        callable_functions = _callable(functions, choice)
        shown = [
            {"type": "function", "function": msgspec.to_builtins(replace(function, strict=None))}
            for function in (functions if callable_functions else ())
        ]
        name = self._tool_format
        if name == "mistral":
            messages = list(map(_with_mistral_ids, messages))
        if name == "llama3" and self._template_has_tools:
            messages = [single for message in messages for single in _one_call_each(message)]
        if not self._template_has_tools:
            messages = _history_as_text(messages, TOOL_FORMATS[name])
            messages = self._with_tools_described(messages, shown) if shown else messages
        if not callable_functions:
            return ChatPlan(messages, constraint=constraint)

        name += OR_JSON if constraint else ""
        parallel = parallel_tool_calls and not isinstance(choice, NamedTool)
        constraint = _constrain(
            TOOL_FORMATS[name], callable_functions, choice != "auto", parallel, constraint
        )
        return ChatPlan(messages, shown if self._template_has_tools else None, constraint, name)

    def with_reasoning(
        self, prompt: str, constraint: Constraint | None, text: TextOptions
    ) -> tuple[Constraint | None, TextOptions]:
        """Templates open the thinking, close it, or leave that to the model."""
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

    def _with_tools_described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        tool_format = TOOL_FORMATS[self._tool_format]
        example = f'{{"name": "function_name", "{tool_format.arguments_key}": {{"key": "value"}}}}'
        lines = [
            "You can call these functions:",
            *(_dumps(tool["function"]) for tool in tools),
            "To call one, write:",
            tool_format.write([example]),
        ]
        description = "\n".join(lines)
        if messages and (messages[0]["role"] == "system" or not self._template_has_system):
            first = messages[0]
            parts = [first["content"], description]
            content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
            return [first | {"content": content}, *messages[1:]]
        return [{"role": "system", "content": description}, *messages]


def call_id(request_id: str, choice: int, index: int, tool_format: str | None) -> str:
    """The same after a request is resumed."""
    key = f"{request_id}/{choice}/{index}"
    return _mistral_id(key) if (tool_format or "").startswith("mistral") else f"call_{_hex(key)}"


def _hex(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:24]


def _mistral_id(key: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return key if len(key) == 9 and key.isalnum() else _hex(key)[:9]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_of_template(source: str) -> str | None:
    if "<tool_call>" in source:
        writes_xml = "<function=" in source or "<arg_key>" in source
        return None if writes_xml else "hermes"
    if "[TOOL_CALLS]" in source:
        return None if "[ARGS]" in source else "mistral"
    return "llama3" if "<|start_header_id|>" in source and "ipython" in source else None


def _reads_tools(source: str) -> bool:
    try:
        return any(lexed[1:] == ("name", "tools") for lexed in jinja2.Environment().lex(source))
    except jinja2.TemplateSyntaxError as error:
        raise StartError(f"The chat template can't be read: {error}") from error


def _callable(functions: list[Function], choice: ToolChoice) -> list[Function]:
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


def _with_mistral_ids(message: Json) -> Json:
    fitted = dict(message)
    if "tool_call_id" in message:
        fitted["tool_call_id"] = _mistral_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        fitted["tool_calls"] = [call | {"id": _mistral_id(call.get("id", ""))} for call in calls]
    return fitted


def _one_call_each(message: Json) -> list[Json]:
    """Llama 3's templates refuse a message with several calls."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _history_as_text(messages: list[Json], tool_format: ToolFormat) -> list[Json]:
    written: list[Json] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if after_result and role in ("tool", "user"):  # some templates insist that roles alternate
            written[-1]["content"] += "\n" + content
        elif role == "tool":
            written.append({"role": "user", "content": content})
        elif "tool_calls" in message:
            key = tool_format.arguments_key
            functions = (call["function"] for call in message["tool_calls"])
            calls = [_dumps({"name": f["name"], key: f["arguments"]}) for f in functions]
            parts = filter(None, [content, tool_format.write(calls)])
            written.append({"role": role, "content": "\n".join(parts)})
        else:
            written.append(message)
        after_result = role == "tool"
    return written


def _constrain(
    tool_format: ToolFormat,
    functions: list[Function],
    forced: bool,
    parallel: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """`answer` is the request's own constraint, for a reply that calls nothing."""
    if answer and forced:
        raise RequestError(
            "tool_choice forces a call, so there is no text for the response format to "
            'constrain. Send one of the two, or tool_choice "auto".',
            "tool_choice",
        )
    if answer and (answer.kind != "json_schema" or answer.lenient):
        raise RequestError(
            "Beside tools, the only constraint on the text is a JSON schema that is enforced in "
            'full. Drop the constraint, or send tool_choice "none".',
            "tools",
        )
    if not (forced or answer or not parallel or any(function.strict for function in functions)):
        return None

    calls = [_call_tag(tool_format, f, enforced=forced or bool(f.strict)) for f in functions]
    block = _block_tag(tool_format, calls, parallel)
    one_block = not parallel or bool(tool_format.separator)
    only_calls = _separated([block], "\n", not one_block)
    if tool_format.bare:
        only_calls = _either(only_calls, block["content"])
    if forced:
        reply = only_calls
    elif answer:
        reply = _either(only_calls, _json(_schema_of(answer), "#"))
    else:
        reply = {
            "type": "triggered_tags",
            "triggers": [tool_format.marker],
            "tags": [block],
            "stop_after_first": one_block,
        }
        if tool_format.bare:  # text must not start as a bare call does
            reply = _either(only_calls, _sequence(_regex(r"[^\s{<]|<[^|]"), reply))
    tag = _dumps({"type": "structural_tag", "format": reply})
    return Constraint("structural_tag", tag, compact=bool(answer and answer.compact))


def _schema_of(constraint: Constraint) -> Any:
    try:
        return msgspec.json.decode(constraint.text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", "response_format") from None


def _call_tag(tool_format: ToolFormat, function: Function, enforced: bool) -> Json:
    schema = {"type": "object"}
    if enforced:
        schema |= function.parameters or NO_PARAMETERS
    begin = f'{{"name": {_dumps(function.name)}, "{tool_format.arguments_key}": '
    content = _json(schema, f'tools["{function.name[:128]}"].parameters#')
    return {"type": "tag", "begin": begin, "content": content, "end": "}"}


def _block_tag(tool_format: ToolFormat, calls: list[Json], parallel: bool) -> Json:
    separator, opening = tool_format.separator, tool_format.opening
    content = _separated(calls, separator, parallel and bool(separator))
    if opening:
        start = {"type": "const_string", "value": opening}
        if opening.strip():  # SentencePiece models learned a space after the marker
            start = _either(start, start | {"value": " " + opening})
        content = _sequence(start, content)
    begin, end = tool_format.marker, tool_format.closing
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _separated(tags: list[Json], separator: str, several: bool) -> Json:
    if not several:
        return _either(*tags)
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
    }


def _either(*elements: Json) -> Json:
    return {"type": "or", "elements": elements} if len(elements) > 1 else elements[0]


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": elements}


def _json(schema: Any, origin: str) -> Json:
    return {"type": "json_schema", "json_schema": schema, "x_origin": origin}


def _regex(pattern: str) -> Json:
    return {"type": "regex", "pattern": pattern}
