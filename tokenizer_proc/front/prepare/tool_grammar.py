"""Builds the structural tag that enforces `tool_choice`, `strict` and `parallel_tool_calls`."""

import json
from typing import Any

import msgspec

from ....protocol.errors import RequestError
from ....protocol.options import Constraint
from ...formats import ToolFormat
from ..request import Function

Json = dict[str, Any]

NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


def tool_constraint(
    tool_format: ToolFormat,
    functions: list[Function],
    forced: bool,
    parallel: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Return the constraint on the whole reply, or None if nothing needs enforcing.

    `forced` means that the reply must call a tool. `answer` is the request's own constraint,
    which applies if the reply calls none.
    """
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
        if tool_format.bare:  # free text must not start like a call without its marker
            reply = _either(only_calls, _sequence(_regex(r"[^\s{<]|<[^|]"), reply))
    tag = json.dumps({"type": "structural_tag", "format": reply}, ensure_ascii=False)
    return Constraint("structural_tag", tag, compact=bool(answer and answer.compact))


def _schema_of(constraint: Constraint) -> Any:
    try:
        return msgspec.json.decode(constraint.text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", "response_format") from None


def _call_tag(tool_format: ToolFormat, function: Function, enforced: bool) -> Json:
    """Match one call. Unless `enforced`, its arguments may be any JSON object."""
    schema = {"type": "object"}
    if enforced:
        schema |= function.parameters or NO_PARAMETERS
    name = json.dumps(function.name, ensure_ascii=False)
    begin = f'{{"name": {name}, "{tool_format.arguments_key}": '
    content = _json(schema, f'tools["{function.name[:128]}"].parameters#')
    return {"type": "tag", "begin": begin, "content": content, "end": "}"}


def _block_tag(tool_format: ToolFormat, calls: list[Json], parallel: bool) -> Json:
    """Match one block of calls, from its marker to its closing text."""
    separator, opening = tool_format.separator, tool_format.opening
    content = _separated(calls, separator, parallel and bool(separator))
    if opening:
        start = {"type": "const_string", "value": opening}
        if opening.strip():  # SentencePiece models may write a space after the marker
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
    """`origin` locates the schema within the request, for the compiler's error messages."""
    return {"type": "json_schema", "json_schema": schema, "x_origin": origin}


def _regex(pattern: str) -> Json:
    return {"type": "regex", "pattern": pattern}
