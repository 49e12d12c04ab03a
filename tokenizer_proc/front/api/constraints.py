"""The many fields that ask for structured output, and the one `Constraint` that they become."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....protocol.errors import RequestError
from ....protocol.options import Constraint

JsonOrText = dict[str, Any] | str  # a JSON object, or its text
ConstraintField = tuple[str, Any, Any]  # a field's name, its kind of constraint, and its value

ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct, kw_only=True):
    schema: dict[str, Any] | bool | None = None  # without one, any object
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored, because a schema is always enforced


class ResponseFormat(Struct, kw_only=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    # A structural tag has `format` in its newer form, and the other three in its older one.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None
    at_least_one: bool | None = None


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    json: JsonOrText | bool | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: JsonOrText | None = None
    disable_any_whitespace: bool = False
    unenforceable: Literal["refuse", "validate"] = "refuse"


class ConstraintFields(Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonOrText | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: JsonOrText | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    ebnf: str | None = None
    structural_tag: JsonOrText | None = None
    disable_any_whitespace: bool = False
    unenforceable: Literal["refuse", "validate"] = "refuse"


def constraint_of(body: ConstraintFields, *own_fields: ConstraintField) -> Constraint | None:
    """Return the body's one constraint, if any. `own_fields` are those that only one API has."""
    nested = body.structured_outputs or StructuredOutputs()
    candidates: list[ConstraintField] = [
        *own_fields,
        ("response_format", *_from_response_format(body.response_format)),
        ("structured_outputs.json", "json_schema", nested.json),
        (
            "structured_outputs.json_object",
            "json_schema",
            ANY_OBJECT if nested.json_object else None,
        ),
        ("structured_outputs.regex", "regex", nested.regex),
        ("structured_outputs.choice", "choice", nested.choice),
        ("structured_outputs.grammar", "ebnf", nested.grammar),
        ("structured_outputs.structural_tag", "structural_tag", nested.structural_tag),
        ("guided_json", "json_schema", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "ebnf", body.guided_grammar),
        ("json_schema", "json_schema", body.json_schema),
        ("regex", "regex", body.regex),
        ("choice", "choice", body.choice),
        ("ebnf", "ebnf", body.ebnf),
        ("structural_tag", "structural_tag", body.structural_tag),
    ]
    given = [candidate for candidate in candidates if candidate[2] is not None]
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
        compact=body.disable_any_whitespace or nested.disable_any_whitespace,
        lenient=validates(body),
    )


def validates(body: ConstraintFields) -> bool:
    """Return whether what can't be enforced is to be checked at the end, rather than refused."""
    nested = body.structured_outputs
    return "validate" in (body.unenforceable, nested and nested.unenforceable)


def _from_response_format(wanted: ResponseFormat | None) -> tuple[str | None, Any]:
    """Return the kind of constraint and its value. The value is None for plain text."""
    if wanted is None:
        return None, None
    parts = {
        name: part for name, part in msgspec.structs.asdict(wanted).items() if part is not None
    }
    if wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise RequestError("`response_format.json_schema` is missing.", "response_format")
        schema = wanted.json_schema.schema
        kind, value, used = "json_schema", ANY_OBJECT if schema is None else schema, {"json_schema"}
    elif wanted.type == "structural_tag":
        kind, value, used = "structural_tag", parts, set(parts) - {"json_schema"}
    else:
        kind, value, used = "json_schema", ANY_OBJECT, set()
    if stray := set(parts) - used - {"type"}:
        raise RequestError(
            f"`response_format.{min(stray)}` does not go with type {wanted.type}.",
            "response_format",
        )
    return kind, None if wanted.type == "text" else value
