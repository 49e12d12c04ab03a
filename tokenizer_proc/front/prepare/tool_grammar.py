"""Builds the structural tag that enforces `tool_choice`, `strict` and `parallel_tool_calls`."""

import json
from typing import Any

import msgspec

from ....protocol.errors import RequestError
from ....protocol.options import Constraint
from ...formats.calls import ToolFormat
from ...formats.parameter_types import Types
from ...formats.tags import Tag
from ..request import Function, InputGrammar

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def tool_constraint(
    tool_format: ToolFormat,
    functions: list[Function],
    types: dict[str, dict[str, Types]],
    answer: Constraint | None,
    *,
    forced: bool,
    parallel: bool,
    validate: bool,
    restricted: bool = False,
    complete: bool = False,
    input_grammars: dict[str, InputGrammar] | None = None,
) -> Constraint | None:
    """Return the constraint on the whole reply, or None if nothing needs enforcing.

    `forced` means that the reply must call a tool. `answer` is the request's own constraint,
    which applies if the reply calls none. With `validate`, what can't be enforced is checked once
    the reply has ended. `restricted` rules out other tools even if nothing else needs a grammar.
    A call that is to be `complete` within a budget needs its schema, to know what it lacks.
    """
    if answer and not forced and answer.kind != "json_schema":
        raise RequestError(
            "Beside tools that may be called, the only constraint on the text is a JSON schema. "
            'Drop the constraint, or send tool_choice "none".',
            "tools",
        )
    strict = any(function.strict for function in functions)
    if not (forced or complete or answer or restricted or strict or not parallel):
        return None

    calls = []
    for function in functions:
        name, arguments = function.name, _schema_tag({"type": "object"})
        if enforced := forced or complete or function.strict:
            schema = {"type": "object"} | (function.parameters or NO_PARAMETERS)
            # Only a strict tool was promised its whole schema.
            arguments = _schema_tag(schema, x_tool=name, x_lenient=validate or not function.strict)
        if input_grammars and name in input_grammars:
            arguments["x_input"] = msgspec.to_builtins(input_grammars[name])
            arguments["x_lenient"] = False
        if notation := tool_format.notation(types.get(name, {}) if enforced else {}):
            arguments["x_notation"] = notation
        calls.append(tool_format.call_tag(name, arguments))
    text = None
    if answer and not forced:
        text = _schema_tag(_schema_of(answer), x_tool="", x_lenient=answer.lenient)
    reply = tool_format.reply_tag(calls, forced, parallel, text)
    return Constraint(
        "structural_tag",
        json.dumps({"type": "structural_tag", "format": reply}, ensure_ascii=False),
        compact=bool(answer and answer.compact),
        lenient=validate,
        # A call within the thinking would escape its grammar.
        think_excludes=(tool_format.marker, *tool_format.other_markers),
    )


def _schema_of(constraint: Constraint) -> Any:
    try:
        return msgspec.json.decode(constraint.text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", "response_format") from None


def _schema_tag(schema: Any, **extensions: Any) -> Tag:
    """`SchemaPart` in grammar/tags.py describes the extensions."""
    return {"type": "json_schema", "json_schema": schema, **extensions}
