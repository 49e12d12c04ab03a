"""Validates a lenient constraint's finished output against its whole schema.

A pattern can stall the check, so it runs in a compiler process.
"""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn

import jsonschema
import msgspec
import referencing

from ..protocol.errors import RequestError
from ..protocol.options import Constraint
from .regexes import matches, parse_regex
from .schema.document import pointer_to, without_nulls
from .schema.formats import FORMATS
from .syntax import Unenforceable
from .tags import tool_pointer
from .translation import decode_json

_FORMATS = jsonschema.FormatChecker(formats=())
for _name, _regex in FORMATS.items():
    _FORMATS.checks(_name)(
        lambda value, regex=_regex: not isinstance(value, str) or matches(parse_regex(regex), value)
    )


def validate(constraint: Constraint, text: str) -> None:
    """Only a schema is ever enforced in part, so the other kinds always pass."""
    if constraint.kind == "json_schema":
        _validate(decode_json(constraint), constraint.prefill + text, "#")
    elif constraint.kind == "structural_tag" and (
        schemas := _tool_schemas(decode_json(constraint))
    ):
        for name, part in msgspec.json.decode(text, type=list[tuple[str, str]]):
            if name in schemas:
                _validate(
                    schemas[name], part if name else constraint.prefill + part, tool_pointer(name)
                )


def _tool_schemas(tag: Any) -> dict[str, Any]:
    """Return the schemas of a tag that the front has built, by their `SchemaPart.x_tool`."""
    schemas, parts = dict[str, Any](), [tag]
    for part in parts:
        if isinstance(part, dict) and "json_schema" in part:
            schemas |= {part["x_tool"]: part["json_schema"]} if "x_tool" in part else {}
        elif isinstance(part, dict | list):
            parts += part.values() if isinstance(part, dict) else part
    return schemas


def _validate(schema: Any, text: str, pointer: str) -> None:
    try:
        instance = json.loads(text, parse_constant=_not_json)
    except (ValueError, RecursionError) as cause:
        raise RequestError(f"the output is not JSON: {cause}") from None
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    own = {"pattern": _pattern, "multipleOf": _multiple}
    validator = jsonschema.validators.extend(draft, own)  # type: ignore[no-untyped-call]
    # An empty registry knows the drafts' own schemas, and fetches nothing.
    checker = validator(
        without_nulls(schema), registry=referencing.Registry(), format_checker=_FORMATS
    )
    try:
        error = next(checker.iter_errors(instance), None)
    except Exception as cause:  # a malformed schema can raise any exception
        raise RequestError(f"the schema can't be checked: {str(cause)[:200]}") from None
    if error:
        raise RequestError(
            f"the output at {pointer_to('#', *error.absolute_path)} fails the keyword"
            f" {error.validator!r} at {pointer_to(pointer, *error.absolute_schema_path)}"
        )


def _not_json(name: str) -> NoReturn:
    raise ValueError(name)


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    """Match as the grammar does, with ECMAScript's classes; use `re` where the grammar can't."""
    if isinstance(value, str):
        try:
            found = matches(parse_regex(pattern, search=True), value)
        except Unenforceable:
            found = re.search(pattern, value, re.ASCII) is not None
        if not found:
            yield jsonschema.ValidationError("pattern")


def _multiple(_: Any, step: float, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    """Check multipleOf in decimal arithmetic: with floats, 0.07 is not a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError("multipleOf")
