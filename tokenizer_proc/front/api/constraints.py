"""The many ways to ask for structured output, reduced to one `Constraint`."""

from typing import Any

import msgspec

from ....protocol.errors import RequestError
from ....protocol.options import Constraint
from .fields import ConstraintFields, ResponseFormat, StructuredOutputs

MAX_GRAMMAR_BYTES = 4 * 2**20

_ANY_OBJECT = {"type": "object"}


def constraint_of(request: ConstraintFields) -> Constraint | None:
    nested = request.structured_outputs or StructuredOutputs()
    offered: list[tuple[str, Any, Any]] = [
        ("response_format", *_from_response_format(request.response_format)),
        ("structured_outputs.json", "json_schema", nested.json),
        (
            "structured_outputs.json_object",
            "json_schema",
            _ANY_OBJECT if nested.json_object else None,
        ),
        ("structured_outputs.regex", "regex", nested.regex),
        ("structured_outputs.choice", "choice", nested.choice),
        ("structured_outputs.grammar", "ebnf", nested.grammar),
        ("structured_outputs.structural_tag", "structural_tag", nested.structural_tag),
        ("guided_json", "json_schema", request.guided_json),
        ("guided_regex", "regex", request.guided_regex),
        ("guided_choice", "choice", request.guided_choice),
        ("guided_grammar", "ebnf", request.guided_grammar),
        ("json_schema", "json_schema", request.json_schema),
        ("regex", "regex", request.regex),
        ("choice", "choice", request.choice),
        ("ebnf", "ebnf", request.ebnf),
        ("structural_tag", "structural_tag", request.structural_tag),
    ]
    given = [offer for offer in offered if offer[2] is not None]
    if not given:
        return None
    field, kind, value = given[0]
    if len(given) > 1:
        raise RequestError(f"Give one constraint, not both `{field}` and `{given[1][0]}`.", field)
    if value == [] or (value == "" and kind != "regex"):
        raise RequestError(f"`{field}` must not be empty.", field)
    return Constraint(
        kind,
        value if isinstance(value, str) else msgspec.json.encode(value).decode(),
        compact=request.disable_any_whitespace or nested.disable_any_whitespace,
        lenient="validate" in (request.unenforceable, nested.unenforceable),
    )


def _from_response_format(wanted: ResponseFormat | None) -> tuple[str | None, Any]:
    if wanted is None:
        return None, None
    parts = {
        name: part for name, part in msgspec.structs.asdict(wanted).items() if part is not None
    }
    if wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise RequestError("`response_format.json_schema` is missing.", "response_format")
        kind, value, used = "json_schema", wanted.json_schema.schema, {"json_schema"}
    elif wanted.type == "structural_tag":
        kind, value, used = "structural_tag", parts, set(parts) - {"json_schema"}
    else:
        kind, value, used = "json_schema", _ANY_OBJECT, set()
    if stray := set(parts) - used - {"type"}:
        raise RequestError(
            f"`response_format.{min(stray)}` does not go with type {wanted.type}.",
            "response_format",
        )
    return kind, None if wanted.type == "text" else value
