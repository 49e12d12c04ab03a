"""Rewrites a term as a union of shapes, eliminating allOf, anyOf, oneOf, not, if and $ref."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import msgspec

from ...protocol.errors import RequestError
from ..syntax import Unenforceable
from . import keywords
from .document import Node, refusal
from .keywords import term_of
from .shapes import (
    ANY,
    EVERYTHING,
    NEVER,
    Array,
    Not,
    Number,
    Object,
    Shape,
    String,
    Term,
    having,
    joined,
    lacking,
)
from .strings import has_strings

MAX_CONTAINERS = 512  # alternatives of one object or array, which the parser tracks in parallel
MAX_INTERSECTIONS = 60_000  # about two seconds of work
MAX_EMPTINESS_DEPTH = 16  # how many nested terms `is_empty` evaluates

Shapes = list[Shape]
Rewrite = Callable[[Shapes], Shapes]


class TooComplex(Unenforceable):
    def __init__(self) -> None:
        super().__init__("it has too many combinations")


class _Circular(RequestError):
    pass


def pointer_of(term: Term) -> str:
    if not term:
        return "#"
    return pointer_of(term[-1].term) if isinstance(term[-1], Not) else term[-1].pointer


class Solver:
    """A lenient solver leaves out what it can't enforce, so its shapes allow more values."""

    def __init__(self, lenient: bool = False) -> None:
        self.lenient = lenient
        self.unenforced: dict[str, None] = {}  # the pointers of the keywords that it left out
        self._exact = Solver() if lenient else self  # a negated schema must never be widened
        self._solved: dict[Term, Shapes] = {ANY: EVERYTHING, NEVER: []}
        self._in_progress: set[Term] = set()
        self._intersections = 0

    def shapes(self, term: Term) -> Shapes:
        if term in self._in_progress:
            raise _Circular(f"invalid schema at {pointer_of(term)}: its '$ref' leads back to it")
        if term not in self._solved:
            self._in_progress.add(term)
            try:
                self._solved[term] = self._solve(term)
            finally:
                self._in_progress.remove(term)
        return self._solved[term]

    def is_empty(self, term: Term) -> bool:
        """True only if it is certain that no value satisfies the term."""
        if _contradicts(term):
            return True
        if term in self._solved or len(self._in_progress) < MAX_EMPTINESS_DEPTH:
            with contextlib.suppress(_Circular, Unenforceable):
                return not self.shapes(term)
        return False

    def _solve(self, term: Term) -> Shapes:
        if _contradicts(term):
            return []
        shapes = EVERYTHING
        for pointer, rewrite in self._rewrites(term):
            try:
                shapes = rewrite(shapes) if shapes else shapes
            except Unenforceable as error:
                too_complex = type(error) is TooComplex
                self.leave_out(refusal(pointer, str(error)) if too_complex else error, pointer)
        return shapes

    def leave_out(self, error: Unenforceable, pointer: str) -> None:
        """Note a keyword that can't be enforced or, unless lenient, refuse it."""
        if not self.lenient:
            raise error from None
        self.unenforced[error.pointer or pointer] = None

    def _rewrites(self, term: Term) -> Iterator[tuple[str, Rewrite]]:
        """Yield each keyword's pointer and effect. Those that narrow precede those that branch."""
        if len(term) == 1 and isinstance(node := term[0], Node):
            for keyword, rewrite in (*self._plain(node), *self._combining(node)):
                yield f"{node.pointer}/{keyword}", rewrite
            return
        for part in sorted(term, key=lambda part: isinstance(part, Not)):
            if isinstance(part, Not):
                yield (
                    f"{pointer_of(part.term)}/not",
                    functools.partial(self._subtract_term, part.term),
                )
            else:
                yield f"{part.pointer}/allOf", functools.partial(self._intersect_term, (part,))

    def _plain(self, node: Node) -> Iterator[tuple[str, Rewrite]]:
        own, present = node.keywords, node.asserted.keys()

        def narrowing(kind: type[Shape], condition: Callable[[Node], Shape]) -> Rewrite:
            return lambda shapes: self._narrow(shapes, kind, lambda: [condition(node)])

        if own.type is not None:
            yield "type", lambda _: keywords.of_types(node)
        if (listed := own.enum) is not None:
            yield "enum", lambda shapes: self.intersect(shapes, keywords.of_values(node, listed))
        if own.const is not msgspec.UNSET:
            yield (
                "const",
                lambda shapes: self.intersect(shapes, keywords.of_values(node, [own.const])),
            )
        for bound in keywords.number_conditions(node):
            yield "minimum", narrowing(Number, functools.partial(lambda b, _: b, bound))
        if present & {"minLength", "maxLength", "format"}:
            yield "format", narrowing(String, keywords.string_conditions)
        if own.pattern is not None:
            yield "pattern", narrowing(String, keywords.pattern_condition)
        if present & {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"}:
            yield "items", narrowing(Array, keywords.array_conditions)
        if own.contains is not None:
            yield "contains", narrowing(Array, keywords.contains_condition)
        if own.unevaluated_items is not True:
            yield "unevaluatedItems", narrowing(Array, keywords.unevaluated_items)
        if present & {"properties", "required", "minProperties", "maxProperties"}:
            yield "properties", narrowing(Object, keywords.named_conditions)
        if present & {"patternProperties", "additionalProperties"}:
            yield "patternProperties", narrowing(Object, keywords.unnamed_conditions)
        if own.unevaluated_properties is not True:
            yield "unevaluatedProperties", narrowing(Object, keywords.unevaluated_properties)
        if own.property_names is not True:
            yield "propertyNames", narrowing(Object, self._property_names)

    def _combining(self, node: Node) -> Iterator[tuple[str, Rewrite]]:
        own, partial = node.keywords, functools.partial
        for keyword in sorted(node.asserted.keys() & {"$dynamicRef", "$recursiveRef"}):
            yield keyword, partial(_refuse_dynamic, f"{node.pointer}/{keyword}")
        if own.ref is not None:
            yield "$ref", partial(self._intersect_term, (node.target(),))
        for index in range(len(own.all_of)):
            yield "allOf", partial(self._intersect_term, term_of(node, "allOf", index))
        if own.not_ is not None:
            yield "not", partial(self._subtract_term, term_of(node, "not"))
        if own.any_of is not None:
            branches = [term_of(node, "anyOf", index) for index in range(len(own.any_of))]
            yield "anyOf", partial(self._any_of, branches)
        if own.one_of is not None:
            branches = [term_of(node, "oneOf", index) for index in range(len(own.one_of))]
            yield "oneOf", partial(self._one_of, f"{node.pointer}/oneOf", branches)
        if own.if_ is not None and node.asserted.keys() & {"then", "else"}:
            yield "if", partial(self._conditional, node)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name in node.asserted.get(keyword, ()):
                yield keyword, partial(self._dependency, node, keyword, name)

    def _intersect_term(self, term: Term, shapes: Shapes) -> Shapes:
        return self.intersect(shapes, self.shapes(term))

    def _subtract_term(self, term: Term, shapes: Shapes) -> Shapes:
        return self._subtract(shapes, self._exact.shapes(term))

    def _any_of(self, branches: list[Term], shapes: Shapes) -> Shapes:
        return _union(
            [shape for branch in branches for shape in self._intersect_term(branch, shapes)]
        )

    def _one_of(self, pointer: str, branches: list[Term], shapes: Shapes) -> Shapes:
        """Each branch minus all the others, which changes nothing where they are disjoint."""
        found = []
        try:
            for index, branch in enumerate(branches):
                only = self._intersect_term(branch, shapes)
                for other in branches[:index] + branches[index + 1 :]:
                    only = self._subtract_term(other, only)
                found += only
            return _union(found)
        except Unenforceable:
            if not self.lenient:
                raise
            self.unenforced[pointer] = None
            return self._any_of(branches, shapes)

    def _conditional(self, node: Node, shapes: Shapes) -> Shapes:
        condition, then, otherwise = (term_of(node, keyword) for keyword in ("if", "then", "else"))
        met = self._intersect_term(then, self._intersect_term(condition, shapes))
        return _union(met + self._intersect_term(otherwise, self._subtract_term(condition, shapes)))

    def _dependency(self, node: Node, keyword: str, name: str, shapes: Shapes) -> Shapes:
        """Either the property is absent, or it is present together with what it depends on."""
        needs = node.asserted[keyword][name]
        present: Shapes
        if isinstance(needs, list):
            names = dict.fromkeys([name, *needs], ANY)
            present = [Object(tuple(names.items()), frozenset(names), any_order=True)]
        else:
            present = self._intersect_term(term_of(node, keyword, name), [having(name)])
        return self._narrow(shapes, Object, lambda: [lacking(name), *present])

    def _property_names(self, node: Node) -> Object:
        banned = self._subtract_term(term_of(node, "propertyNames"), [String()])
        return Object(rules=tuple((keys, NEVER) for keys in banned if isinstance(keys, String)))

    def _narrow(self, shapes: Shapes, kind: type[Shape], condition: Callable[[], Shapes]) -> Shapes:
        """Apply a condition to the shapes of one type. Shapes of other types pass unchanged."""
        if not any(type(shape) is kind for shape in shapes):
            return shapes
        return self.intersect(shapes, condition()) + [s for s in shapes if type(s) is not kind]

    def intersect(self, first: Shapes, second: Shapes) -> Shapes:
        met = (self._intersect_pair(a, b) for a in first for b in second if type(a) is type(b))
        return _union([shape for shape in met if shape])

    def _intersect_pair(self, first: Shape, second: Shape) -> Shape | None:
        self._intersections += 1
        if self._intersections > MAX_INTERSECTIONS:
            raise TooComplex
        shape = first.intersect(second)
        return shape if shape and self._is_possible(shape) else None

    def _subtract(self, shapes: Shapes, removed: Shapes) -> Shapes:
        for other in removed:
            left = []
            for shape in shapes:
                overlaps = type(shape) is type(other) and self._intersect_pair(shape, other)
                left += self.intersect([shape], other.complement()) if overlaps else [shape]
            shapes = _union(left)
        return shapes

    def _is_possible(self, shape: Shape) -> bool:
        """False only when the shape is certainly empty."""
        match shape:
            case String():
                return has_strings(shape)
            case Array(prefix, _, witnesses):
                needed = range(min(shape.low, len(prefix) + 1))
                return not any(self.is_empty(shape.item(index)) for index in needed) and all(
                    self._has_item(shape, start, term) for start, term in witnesses
                )
            case Object(_, required, _, witnesses):
                values = shape.values() if required or witnesses else {}
                if any(self.is_empty(term) for name, term in values.items() if name in required):
                    return False
                return all(
                    any(n in keys and not self.is_empty(joined(values[n], term)) for n in values)
                    or self.other_keys(shape, keys, term)
                    for keys, term in witnesses
                )
        return True

    def _has_item(self, shape: Array, start: int, term: Term) -> bool:
        end = max(start, len(shape.prefix)) + 1
        places = range(start, end if shape.high is None else min(end, shape.high))
        return not all(self.is_empty(joined(shape.item(index), term)) for index in places)

    def other_keys(self, shape: Object, keys: String, term: Term) -> list[tuple[String, Term]]:
        """Those of `keys` that `shape` doesn't name, grouped by the term their values satisfy."""
        unnamed = String(unless=tuple(name for name, _ in shape.properties))
        groups = [(group, term) for group in self._keys(unnamed, [keys])]
        for ruled, demand in shape.rules:
            split = []
            for group, value in groups:
                inside = self._keys(group, [ruled])
                outside = self._keys(group, ruled.complement()) if inside else [group]
                split += [(part, value) for part in outside]
                if inside and not self.is_empty(joined(value, demand)):
                    split.append((inside[0], joined(value, demand)))
            if len(groups := split) > MAX_CONTAINERS:
                raise TooComplex
        return [(group, value) for group, value in groups if not self.is_empty(value)]

    def _keys(self, group: String, others: list[String]) -> list[String]:
        return [keys for keys in self.intersect([group], [*others]) if isinstance(keys, String)]


def _contradicts(term: Term) -> bool:
    return any(isinstance(part, Not) and set(part.term) <= set(term) for part in term)


def _union(shapes: Shapes) -> Shapes:
    shapes = list(dict.fromkeys(shapes))
    if sum(isinstance(shape, Object | Array) for shape in shapes) > MAX_CONTAINERS:
        raise TooComplex
    return shapes


def _refuse_dynamic(pointer: str, _: Shapes) -> Shapes:
    raise refusal(pointer, "only '$ref' is followed")
