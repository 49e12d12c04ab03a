"""Shapes: sets of JSON values of one type, closed under intersection and complement.

A schema is a union of shapes. The schema of a shape's items or properties is a `Term`, which is
evaluated only when needed, so that recursive schemas stay finite. A witness is an existential
condition, as in `contains`: some item or property must satisfy it. Fields named `*_at` hold the
JSON pointer of a keyword, for error messages.
"""

import functools
import math
from fractions import Fraction
from typing import Any, TypeVar

import msgspec

from ..regexes import matches
from ..syntax import Expr
from .document import Node, refusal

T = TypeVar("T")


class Not(msgspec.Struct, frozen=True, cache_hash=True):
    term: "Term"


Term = tuple[Node | Not, ...]  # a conjunction: the values that satisfy all of its parts
ANY: Term = ()
NEVER: Term = (Not(ANY),)


def joined(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def negated(term: Term) -> Term:
    return term[0].term if len(term) == 1 and isinstance(term[0], Not) else (Not(term),)


class Shape(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    def intersect(self, other: Any) -> "Shape | None":
        """The intersection with a shape of the same type, or None if it is obviously empty."""
        return self if self == other else None

    def complement(self) -> list[Any]:
        """Shapes of the same type whose union is all the other values of that type."""
        return []


class Null(Shape, frozen=True):
    pass


class Boolean(Shape, frozen=True):
    value: bool

    def complement(self) -> list["Boolean"]:
        return [Boolean(not self.value)]


class Bound(msgspec.Struct, frozen=True):
    value: Fraction
    open: bool = False


class Number(Shape, frozen=True):
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # the value is a multiple of this; 1 for an integer
    step_at: str = ""  # the keyword's pointer
    fractional: bool = False  # the value is not a whole number

    def intersect(self, other: "Number") -> "Number | None":
        lows = filter(None, (self.low, other.low))
        highs = filter(None, (self.high, other.high))
        low = max(lows, key=lambda bound: (bound.value, bound.open), default=None)
        high = min(highs, key=lambda bound: (bound.value, not bound.open), default=None)
        step, fractional = self.step or other.step, self.fractional or other.fractional
        if (a := self.step) and (b := other.step):
            step = Fraction(
                math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator)
            )
        if step:  # tighten the bounds to the first and the last multiple
            low = low and Bound(step * _ceiling(low.value / step, low.open))
            high = high and Bound(-step * _ceiling(-high.value / step, high.open))
        if low and high and low.value >= high.value:
            whole = low.value.denominator == 1
            if low.value > high.value or low.open or high.open or (fractional and whole):
                return None
        if fractional and step and step.denominator == 1:
            return None
        return Number(low, high, step, self.step_at or other.step_at, fractional)

    def complement(self) -> list["Number"]:
        if self.step not in (None, 1):
            raise refusal(self.step_at, "it is negated (by 'not', 'oneOf' or 'if')")
        pieces = [Number(fractional=True)] if self.step else []
        if self.fractional:
            pieces.append(Number(step=Fraction(1)))
        if self.low:
            pieces.append(Number(high=Bound(self.low.value, not self.low.open)))
        if self.high:
            pieces.append(Number(low=Bound(self.high.value, not self.high.open)))
        return pieces


def _ceiling(value: Fraction, strictly: bool) -> int:
    return math.floor(value) + 1 if strictly else math.ceil(value)


class Sized(Shape, frozen=True, kw_only=True):
    """A shape with bounds on its number of characters, items or properties."""

    low: int = 0
    high: int | None = None

    def _sizes(self, other: "Sized") -> dict[str, Any] | None:
        low = max(self.low, other.low)
        high = min((h for h in (self.high, other.high) if h is not None), default=None)
        return None if high is not None and high < low else {"low": low, "high": high}

    def _other_sizes(self) -> list[Any]:
        smaller = [type(self)(high=self.low - 1)] if self.low else []
        return smaller + ([] if self.high is None else [type(self)(low=self.high + 1)])


class String(Sized, frozen=True):
    # If set, exactly these strings, and no other field is set.
    values: tuple[str, ...] | None = None
    unless: tuple[str, ...] = ()  # excluded strings
    patterns: tuple[Expr, ...] = ()
    without: tuple[Expr, ...] = ()  # patterns that must not match

    def __contains__(self, text: str) -> bool:
        if self.values is not None:
            return text in _as_set(self)
        return (
            self.low <= len(text) <= (len(text) if self.high is None else self.high)
            and text not in _as_set(self)
            and all(matches(pattern, text) for pattern in self.patterns)
            and not any(matches(pattern, text) for pattern in self.without)
        )

    def intersect(self, other: "String") -> "String | None":
        for listed, test in ((self, other), (other, self)):
            if listed.values is not None:
                values = tuple(value for value in listed.values if value in test)
                return String(values) if values else None
        sizes = self._sizes(other)
        patterns, without = (
            joined(self.patterns, other.patterns),
            joined(self.without, other.without),
        )
        if sizes is None or set(patterns) & set(without):
            return None
        return String(None, joined(self.unless, other.unless), patterns, without, **sizes)

    def complement(self) -> list["String"]:
        if self.values is not None:
            return [String(unless=self.values)]
        return [
            *self._other_sizes(),
            *([String(self.unless)] if self.unless else []),
            *(String(without=(pattern,)) for pattern in self.patterns),
            *(String(patterns=(pattern,)) for pattern in self.without),
        ]


@functools.lru_cache(maxsize=256)
def _as_set(shape: String) -> frozenset[str]:
    return frozenset(shape.values or shape.unless)


class Array(Sized, frozen=True):
    prefix: tuple[Term, ...] = ()
    rest: Term = ANY
    # (index, term): some item from the index on satisfies the term.
    witnesses: tuple[tuple[int, Term], ...] = ()
    unique_at: str = ""  # the pointer of a uniqueItems in force

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def intersect(self, other: "Array") -> "Array | None":
        count = max(len(self.prefix), len(other.prefix))
        prefix = tuple(joined(self.item(index), other.item(index)) for index in range(count))
        rest, witnesses = joined(self.rest, other.rest), joined(self.witnesses, other.witnesses)
        if (sizes := self._sizes(other)) is None:
            return None
        return Array(prefix, rest, witnesses, self.unique_at or other.unique_at, **sizes)

    def complement(self) -> list["Array"]:
        if self.unique_at:
            raise refusal(self.unique_at, "it is negated (by 'not', 'oneOf' or 'if')")
        wrong = enumerate(self.prefix)
        return [
            *self._other_sizes(),
            *(Array((ANY,) * i + (negated(term),), low=i + 1) for i, term in wrong if term),
            *([Array(witnesses=((len(self.prefix), negated(self.rest)),))] if self.rest else []),
            *(Array((ANY,) * start, negated(term)) for start, term in self.witnesses),
        ]


class Object(Sized, frozen=True):
    properties: tuple[tuple[str, Term], ...] = ()  # in order, and with every required name
    required: frozenset[str] = frozenset()
    # (keys, term): the value of every such key satisfies the term.
    rules: tuple[tuple[String, Term], ...] = ()
    # (keys, term): the value of some such key satisfies the term.
    witnesses: tuple[tuple[String, Term], ...] = ()
    any_order: bool = False  # merged from several lists of properties, so none sets the order
    low_at: str = ""  # the pointer of a minProperties in force

    def values(self) -> dict[str, Term]:
        """What each named property must satisfy."""
        values = dict(self.properties)
        for keys, term in self.rules:
            values.update({name: joined(v, term) for name, v in values.items() if name in keys})
        return values

    def intersect(self, other: "Object") -> "Object | None":
        properties = dict(self.properties)
        adds = any(name not in properties and term != NEVER for name, term in other.properties)
        adds = adds or not other.required <= self.required
        any_order = self.any_order or other.any_order or (adds and bool(properties))
        for name, term in other.properties:
            properties[name] = joined(properties.get(name, ANY), term)
        required, sizes = self.required | other.required, self._sizes(other)
        if sizes is None or (sizes["high"] is not None and len(required) > sizes["high"]):
            return None
        rules, witnesses = joined(self.rules, other.rules), joined(self.witnesses, other.witnesses)
        low_at = self.low_at or other.low_at
        return Object(
            tuple(properties.items()), required, rules, witnesses, any_order, low_at, **sizes
        )

    def complement(self) -> list["Object"]:
        """Each piece fails one condition and meets the earlier ones, so that few pieces overlap."""
        pieces, met = [], dict[str, Term]()
        for name in (name for name, _ in self.properties if name in self.required):
            pieces.append(Object((*met.items(), (name, NEVER)), frozenset(met)))
            met[name] = ANY
        for name, term in self.properties:
            if term:
                failed = met | {name: negated(term)}
                pieces.append(Object(tuple(failed.items()), self.required | {name}))
                met[name] = term
        return [
            *self._other_sizes(),
            *pieces,
            *(Object(witnesses=((keys, negated(term)),)) for keys, term in self.rules),
            *(Object(rules=((keys, negated(term)),)) for keys, term in self.witnesses),
        ]


def having(name: str, term: Term = ANY) -> Object:
    return Object(((name, term),), frozenset([name]))


def lacking(name: str) -> Object:
    return Object(((name, NEVER),))


TYPES: dict[str, list[Shape]] = {
    "object": [Object()],
    "array": [Array()],
    "string": [String()],
    "number": [Number()],
    "boolean": [Boolean(True), Boolean(False)],
    "null": [Null()],
}
EVERYTHING = [shape for shapes in TYPES.values() for shape in shapes]
TYPES["integer"] = [Number(step=Fraction(1))]
