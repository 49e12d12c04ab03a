"""Builds the grammar of the JSON texts that satisfy a schema."""

import itertools
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any

import msgspec

from ..syntax import (
    EMPTY,
    MAX_MEMBERS,
    NOTHING,
    AnyOrder,
    Expr,
    JsonPunctuation,
    Lexeme,
    Literal,
    Ref,
    Rules,
    Unenforceable,
    alt,
    optional,
    repeat,
    seq,
)
from .document import Document, refusal
from .keywords import term_of
from .numbers import listed_numbers, number_grammar
from .shapes import (
    ANY,
    Array,
    Boolean,
    Bound,
    Null,
    Number,
    Object,
    Shape,
    String,
    Term,
    having,
    joined,
)
from .solver import MAX_CONTAINERS, Solver, TooComplex, pointer_of
from .strings import string_grammar

MAX_RULES = 60_000
Witnesses = tuple[tuple[int, Term], ...]


class SchemaGrammarBuilder:
    def __init__(self, rules: Rules, solver: Solver, *, compact: bool, any_order: bool) -> None:
        self.rules = rules
        self.solver = solver
        self.any_order = any_order  # whether the engine can take keys in any order
        self._punctuation: dict[str, Expr] = {
            m: Lexeme(Literal(m)) if compact else JsonPunctuation(m) for m in "[]{},:"
        }
        self._refs: dict[Hashable, Ref] = {}
        self._pending: list[tuple[Ref, Callable[[], Expr], str]] = []
        self._pointer = "#"

    def schema(self, schema: Any, pointer: str = "#") -> Expr:
        """`pointer` is the schema's JSON pointer within the user's constraint, for errors."""
        return self._completed(self._value(term_of(Document(schema, pointer).root), nested=False))

    def shape(self, shape: Shape) -> Expr:
        """The grammar of one shape from `solver`, as a whole value."""
        return self._completed(self._shape(shape, nested=False))

    def _completed(self, root: Expr) -> Expr:
        """Build the rules that were deferred."""
        while self._pending:
            ref, build, self._pointer = self._pending.pop()
            try:
                self.rules.bodies[ref.rule] = build()
            except TooComplex as error:
                raise Unenforceable(
                    f"the schema at {self._pointer} can't be enforced: {error}"
                ) from None
        return root

    def _deferred_rule(self, key: Hashable, build: Callable[[], Expr], pointer: str) -> Ref:
        if key not in self._refs:
            if len(self._refs) > MAX_RULES:
                raise TooComplex
            self._refs[key] = self.rules.add(place=pointer)
            self._pending.append((self._refs[key], build, pointer))
        return self._refs[key]

    def _shared(self, body: Expr) -> Expr:
        return (
            body
            if body in (EMPTY, NOTHING)
            else self._deferred_rule(body, lambda: body, self._pointer)
        )

    def _value(self, term: Term, nested: bool = True) -> Expr:
        def build() -> Expr:
            return alt(*(self._shape(shape, nested) for shape in self.solver.shapes(term)))

        return self._deferred_rule((term, nested), build, pointer_of(term))

    def _shape(self, shape: Shape, nested: bool = True) -> Expr:
        match shape:
            case Boolean(value):
                return Lexeme(Literal("true" if value else "false"))
            case Number():
                return self._number(shape)
            case String():
                return string_grammar(shape, nested)
            case Array():
                return self._enclosed("[]", self._array(shape))
            case Object():
                return self._enclosed("{}", alt(*map(self._object, self._place_witnesses(shape))))
        return Lexeme(Literal("null"))

    def _enclosed(self, brackets: str, inside: Expr) -> Expr:
        return seq(self._punctuation[brackets[0]], inside, self._punctuation[brackets[1]])

    def _refuse(self, pointer: str, why: str) -> None:
        self.solver.leave_out(refusal(pointer, why), pointer)

    def _number(self, shape: Number) -> Expr:
        try:
            return number_grammar(shape)
        except Unenforceable as error:
            self.solver.leave_out(error, self._pointer)
            return number_grammar(Number())

    def _more_elements(self, element: Expr, before: int, low: int, high: int | None) -> Expr:
        """The elements that follow the first `before`, up to a total of `low` to `high`."""
        if before:
            most = None if high is None else high - before
            return repeat(seq(self._punctuation[","], element), max(low - before, 0), most)
        some = seq(element, self._more_elements(element, 1, low, high))  # nothing, if `high` is 0
        return some if low else optional(some)

    def _comma(self, before: int) -> Expr:
        return self._punctuation[","] if before else EMPTY

    def _array(self, shape: Array) -> Expr:
        if shape.unique_at and (shape.high is None or shape.high > 1):
            if (values := self._listed(shape)) is not None:
                members = tuple(self._shape(value) for value in values)
                high = shape.high if shape.high is not None and shape.high < len(members) else None
                return AnyOrder(members, 0, NOTHING, self._punctuation[","], shape.low, high)
            self._refuse(shape.unique_at, f"its items are not a list of up to {MAX_MEMBERS} values")
        return self._items(shape, 0, shape.witnesses)

    def _listed(self, shape: Array) -> list[Shape] | None:
        """Every value that an item can have, one shape each, if they are few and scalar."""
        found: list[Shape] = []
        for item in self.solver.shapes(shape.rest):
            if isinstance(item, String) and item.values is not None:
                found += [String((value,)) for value in item.values]
            elif isinstance(item, Number) and (numbers := listed_numbers(item, MAX_MEMBERS)):
                found += [Number(Bound(n), Bound(n), Fraction(1, n.denominator)) for n in numbers]
            elif isinstance(item, Null | Boolean):
                found.append(item)
            else:
                return None
        found = list(dict.fromkeys(found))
        return None if shape.prefix or shape.witnesses or len(found) > MAX_MEMBERS else found

    def _items(self, shape: Array, index: int, unmet: Witnesses) -> Expr:
        """The items from `index` on, which must satisfy every witness in `unmet`."""
        if not unmet and index >= len(shape.prefix):
            return self._more_elements(self._value(shape.rest), index, shape.low, shape.high)
        if shape.high is None:  # past the last index that matters, all indices share one rule
            index = min(index, max(1, shape.low, len(shape.prefix), *(at for at, _ in unmet)))

        def build() -> Expr:
            branches = [EMPTY if index >= shape.low and not unmet else NOTHING]
            due = [witness for witness in unmet if witness[0] <= index]
            for count in range(len(due) + 1 if index != shape.high else 0):
                for met in itertools.combinations(due, count):
                    term = joined(shape.item(index), tuple(p for _, term in met for p in term))
                    rest = self._items(shape, index + 1, tuple(w for w in unmet if w not in met))
                    branches.append(seq(self._comma(index), self._value(term), rest))
            return alt(*branches)

        return self._deferred_rule((shape, index, unmet), build, self._pointer)

    def _place_witnesses(self, shape: Object) -> list[Object]:
        """Split into cases: each witness is satisfied by a named property, or by an unnamed key."""
        placed: list[Shape] = [msgspec.structs.replace(shape, witnesses=())]
        for keys, term in shape.witnesses:
            named = [having(name, term) for name, _ in shape.properties if name in keys]
            placed = self.solver.intersect(placed, [*named, Object(witnesses=((keys, term),))])
        return [shape for shape in placed if isinstance(shape, Object)]

    def _member(self, keys: String, term: Term) -> Expr:
        if self.solver.is_empty(term):
            return NOTHING
        return seq(string_grammar(keys), self._punctuation[":"], self._value(term))

    def _others(self, shape: Object, keys: String | None, term: Term) -> Expr:
        groups = self.solver.other_keys(shape, keys, term) if keys else []
        return self._shared(alt(*(self._member(*group) for group in groups)))

    def _object(self, shape: Object) -> Expr:
        members = {name: self._member(String((name,)), t) for name, t in shape.values().items()}
        if any(members[name] == NOTHING for name in shape.required):
            return NOTHING
        members = {name: member for name, member in members.items() if member != NOTHING}
        other = self._others(shape, String(), ANY)
        low = shape.low if shape.low > len(shape.required) else 0
        if other != NOTHING and low > len(members) + 1:
            pointer = shape.low_at or f"{self._pointer}/maxProperties"
            self._refuse(pointer, "keys that are not listed could repeat, and so count twice")
            low = 0
        plain = not shape.witnesses and not low and shape.high is None
        choices = len(members) + (other != NOTHING)
        movable = shape.any_order or len(members) > len(shape.required)
        if (
            self.any_order
            and plain
            and movable
            and choices > 1
            and len(shape.required) < MAX_MEMBERS
        ):
            names = sorted(members, key=lambda name: name not in shape.required)
            listed = tuple(self._shared(members[name]) for name in names)
            extra = alt(other, *listed[MAX_MEMBERS:])
            return AnyOrder(
                listed[:MAX_MEMBERS],
                len(shape.required),
                extra,
                self._punctuation[","],
                required_in_order=not shape.any_order,
            )
        return self._in_order(shape, members, other, low)

    def _in_order(self, shape: Object, members: dict[str, Expr], other: Expr, low: int) -> Expr:
        high = shape.high
        if high is not None and other == NOTHING and high >= len(members):
            high = None
        # rest[n] is the grammar of what may follow n members. Counts above `top` all behave alike.
        top = min(max(1, low, high or 0), len(members))
        if top > MAX_CONTAINERS:
            raise TooComplex
        rest = [self._ending(shape, other, count, low, high) for count in range(top + 1)]
        for name, member in reversed(members.items()):
            taken = [
                NOTHING if n == high else seq(self._comma(n), member, rest[min(n + 1, top)])
                for n in range(top + 1)
            ]
            if name not in shape.required:
                taken = [alt(*either) for either in zip(taken, rest, strict=True)]
            rest = [self._shared(body) for body in taken]
        return rest[0]

    def _ending(self, shape: Object, other: Expr, count: int, low: int, high: int | None) -> Expr:
        """The unnamed keys. A witness comes last, so that a duplicate key can't override it."""
        if count < low - 1:  # the unnamed keys might all be equal, so together they count as one
            return NOTHING
        if not shape.witnesses:
            return self._more_elements(other, count, low, high)
        keys: String | None = String()
        term = ANY
        for wanted, value in shape.witnesses:
            keys, term = keys and keys.intersect(wanted), joined(term, value)
        witness = self._others(shape, keys, term)
        most = None if high is None else high - count - 1
        before = repeat(seq(other, self._punctuation[","]), 0, most)
        return seq(self._comma(count), before, witness)
