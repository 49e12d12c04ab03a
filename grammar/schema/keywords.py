"""Turns a subschema's own keywords into shapes. The solver handles those that combine schemas."""

import math
from fractions import Fraction
from typing import Any

from ...protocol.errors import RequestError
from ..regexes import parse_regex
from ..syntax import Expr, Unenforceable
from .document import Node, pointer_to, refusal
from .formats import FORMATS
from .shapes import (
    ANY,
    NEVER,
    TYPES,
    Array,
    Boolean,
    Bound,
    Null,
    Number,
    Object,
    Shape,
    String,
    Term,
)


def term_of(node: Node, *path: str | int) -> Term:
    """The term for the subschema at `path`, or ANY if there is none.

    A subschema that is only a $ref is replaced by its target, so that equal terms are shared.
    """
    if path and path[0] not in node.asserted:
        return ANY
    node, seen = node.child(*path) if path else node, set()
    while node.asserted.keys() == {"$ref"} and node not in seen:
        seen.add(node)
        node = node.target()
    return NEVER if node.value is False else (node,) if node.asserted else ANY


def of_types(node: Node) -> list[Shape]:
    names = node.keywords.type
    names = [names] if isinstance(names, str) else names or []
    if unknown := [name for name in names if name not in TYPES]:
        raise RequestError(f"invalid schema at {node.pointer}/type: unknown type {unknown[0]!r}")
    return [shape for name in names for shape in TYPES[name]]


def of_values(node: Node, values: list[Any]) -> list[Shape]:
    strings = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    others = [_of_value(node, value) for value in values if not isinstance(value, str)]
    return [String(strings), *others] if strings else others


def _of_value(node: Node, value: Any) -> Shape:
    def exactly(inner: Any) -> Term:
        return (Node(node.document, {"const": inner}, node.pointer),)

    match value:
        case None:
            return Null()
        case bool():
            return Boolean(value)
        case list():
            return Array(tuple(map(exactly, value)), low=len(value), high=len(value))
        case dict():
            properties = tuple((name, exactly(inner)) for name, inner in value.items())
            return Object(properties, frozenset(value), ((String(unless=tuple(value)), NEVER),))
    return Number(Bound(_exact(value)), Bound(_exact(value)))


def _exact(number: float) -> Fraction:
    """The decimal that the user wrote, not the nearest binary fraction."""
    return Fraction(number if number == math.floor(number) else repr(number))


def _bounds(limit: float | None, exclusive: bool | float) -> list[Bound]:
    bounds = [] if limit is None else [Bound(_exact(limit), exclusive is True)]
    return bounds if isinstance(exclusive, bool) else [*bounds, Bound(_exact(exclusive), True)]


def number_conditions(node: Node) -> list[Number]:
    own = node.keywords
    found = [Number(low=bound) for bound in _bounds(own.minimum, own.exclusive_minimum)]
    found += [Number(high=bound) for bound in _bounds(own.maximum, own.exclusive_maximum)]
    if own.multiple_of is not None:
        pointer = f"{node.pointer}/multipleOf"
        if own.multiple_of <= 0:
            raise RequestError(f"invalid schema at {pointer}: expected a number above 0")
        found.append(Number(step=_exact(own.multiple_of), step_at=pointer))
    return found


def string_conditions(node: Node) -> String:
    own = node.keywords
    known = (parse_regex(FORMATS[own.format]),) if own.format in FORMATS else ()
    return String(patterns=known, low=own.min_length, high=own.max_length)


def pattern_condition(node: Node) -> String:
    return String(patterns=(_read_pattern(node.keywords.pattern or "", f"{node.pointer}/pattern"),))


def _read_pattern(pattern: str, pointer: str) -> Expr:
    try:
        return parse_regex(pattern, search=True)
    except Unenforceable as error:
        raise refusal(pointer, str(error)) from None
    except RequestError as error:
        raise RequestError(f"invalid schema at {pointer}: {error}") from None


def array_conditions(node: Node) -> Array:
    own = node.keywords
    first, later, listed = "prefixItems", "items", own.prefix_items
    if isinstance(own.items, list):
        first, later, listed = "items", "additionalItems", own.items
    prefix = tuple(term_of(node, first, index) for index in range(len(listed)))
    unique_at = f"{node.pointer}/uniqueItems" if own.unique_items else ""
    return Array(prefix, term_of(node, later), (), unique_at, low=own.min_items, high=own.max_items)


def contains_condition(node: Node) -> Array:
    own = node.keywords
    if own.max_contains is not None or own.min_contains > 1:
        keyword = "minContains" if own.max_contains is None else "maxContains"
        raise refusal(f"{node.pointer}/{keyword}", "matching items are not counted")
    return Array(witnesses=((0, term_of(node, "contains")),) * own.min_contains)


def named_conditions(node: Node) -> Object:
    own = node.keywords
    properties = {name: term_of(node, "properties", name) for name in own.properties}
    properties |= {name: ANY for name in own.required if name not in properties}
    required = frozenset(own.required)
    two_orders = own.required != [name for name in properties if name in required]
    strict = own.additional_properties is False and len(required) == len(properties)
    return Object(
        tuple(properties.items()),
        required,
        any_order=two_orders and not strict,
        low_at=f"{node.pointer}/minProperties" if own.min_properties else "",
        low=own.min_properties,
        high=own.max_properties,
    )


def key_patterns(node: Node) -> dict[str, Expr]:
    pointer = pointer_to(node.pointer, "patternProperties")
    return {text: _read_pattern(text, pointer) for text in node.keywords.pattern_properties}


def unnamed_conditions(node: Node) -> Object:
    patterns = key_patterns(node)
    rules = [
        (String(patterns=(pattern,)), term_of(node, "patternProperties", text))
        for text, pattern in patterns.items()
    ]
    others = String(unless=tuple(node.keywords.properties), without=tuple(patterns.values()))
    rules.append((others, term_of(node, "additionalProperties")))
    return Object(rules=tuple((keys, term) for keys, term in rules if term))


def unevaluated_properties(node: Node) -> Object:
    """Treat it as additionalProperties over all the parts, which must apply to every instance."""
    parts = _fixed_parts(node, "unevaluatedProperties", "additionalProperties")
    if parts is None:
        return Object()
    names = tuple(name for part in parts for name in part.keywords.properties)
    patterns = tuple(pattern for part in parts for pattern in key_patterns(part).values())
    others = String(unless=names, without=patterns)
    return Object(rules=((others, term_of(node, "unevaluatedProperties")),))


def unevaluated_items(node: Node) -> Array:
    parts = _fixed_parts(node, "unevaluatedItems", "items")
    if parts is None:
        return Array()
    count = max(len(part.keywords.prefix_items) for part in parts)
    return Array((ANY,) * count, term_of(node, "unevaluatedItems"))


def _fixed_parts(node: Node, keyword: str, catch_all: str) -> list[Node] | None:
    """`node` and what it includes by allOf and $ref; None if they leave nothing unevaluated."""
    varying = {"anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}
    parts = [node]
    for part in parts:
        if isinstance(part.keywords.items, list) or varying & part.asserted.keys():
            raise refusal(f"{node.pointer}/{keyword}", "what it covers depends on the instance")
        if catch_all in part.asserted or (part is not node and keyword in part.asserted):
            return None
        inner = [part.child("allOf", index) for index in range(len(part.keywords.all_of))]
        inner += [] if part.keywords.ref is None else [part.target()]
        parts += [other for other in inner if other not in parts]
    return parts
