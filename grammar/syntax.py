"""The common grammar: an AST into which every constraint is parsed, and printed for an engine.

The engines' own front ends for schemas and regexes are not used. They ignore or refuse too much,
and each does so differently.
"""

from collections.abc import Iterable, Iterator

import msgspec

from ..protocol.errors import RequestError


class Unenforceable(RequestError):
    """The constraint is well formed, but can't be enforced exactly."""

    pointer = ""  # of the schema keyword at fault, if one is


class EngineRefusal(Unenforceable):
    """One engine can't enforce it, though the other may."""


class Expr(msgspec.Struct, frozen=True, cache_hash=True):
    """A node of the common grammar. It stands for a set of texts."""


class Literal(Expr, frozen=True):
    text: str


class Chars(Expr, frozen=True):
    ranges: tuple[tuple[int, int], ...]  # of code points; inclusive, sorted and disjoint


class Seq(Expr, frozen=True):
    parts: tuple[Expr, ...]


class Alt(Expr, frozen=True):
    parts: tuple[Expr, ...]


class Repeat(Expr, frozen=True):
    part: Expr
    low: int
    high: int | None


class Ref(Expr, frozen=True):
    rule: int


class Token(Expr, frozen=True):
    """A special token."""

    token_id: int


class Lexeme(Expr, frozen=True):
    """A regular part that llguidance lexes as one terminal, by longest match, which is fast."""

    part: Expr


class LazyLexeme(Expr, frozen=True):
    """A lexeme that ends at its first match. Only llguidance has these."""

    part: Expr


class Intersection(Expr, frozen=True):
    """The texts that match all of `parts` and none of `without`. Only valid inside a lexeme."""

    parts: tuple[Expr, ...]
    without: tuple[Expr, ...] = ()


class JsonString(Expr, frozen=True):
    """Any JSON string of `low` to `high` characters that is not one of `unless`."""

    low: int = 0
    high: int | None = None
    unless: tuple[str, ...] = ()
    nested: bool = True  # it is inside an array or an object, so what can follow it is known


class JsonPunctuation(Expr, frozen=True):
    """One of [ ] { } , : with optional whitespace before a closing bracket, or after the rest."""

    mark: str


class JsonMultiple(Expr, frozen=True):
    schema: str  # of a number with `multipleOf`, which llguidance's own JSON compiler enforces


class FreeText(Expr, frozen=True):
    """Any text that contains none of `excludes`, followed by `tail`."""

    excludes: tuple[str, ...]
    tail: str = ""
    delimited: bool = True  # False if more text may follow with no string to mark where this ends


class AnyOrder(Expr, frozen=True):
    """Each of `members` at most once, with separators between.

    Once the required ones have come, `extra` may too, any number of times.
    """

    members: tuple[Expr, ...]  # at most MAX_MEMBERS; the required ones come first
    required: int
    extra: Expr
    separator: Expr
    low: int = 0  # bounds on the number of members
    high: int | None = None
    required_in_order: bool = False


class UserLark(Expr, frozen=True):
    source: str


MAX_MEMBERS = 63
MAX_INDENT = 24  # JSON whitespace is a space, or a line break and this many spaces or tabs
EMPTY: Expr = Literal("")
NOTHING: Expr = Alt(())
LAST_CHAR = 0x10FFFF


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Chars:
    """A character class. Surrogates, which UTF-8 can't encode, are always left out."""
    outside = list(ranges) if negated else _gaps(ranges)
    return Chars(tuple(_gaps([*outside, (0xD800, 0xDFFF)])))


def _gaps(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST_CHAR + 1, LAST_CHAR + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def points(text: str) -> list[tuple[int, int]]:
    return [(ord(char), ord(char)) for char in text]


ANY_CHAR = chars((), negated=True)
ANY_TEXT: Expr = Repeat(ANY_CHAR, 0, None)


def seq(*parts: Expr | str) -> Expr:
    flat: list[Expr] = []
    for part in parts:
        part = Literal(part) if isinstance(part, str) else part
        if part == NOTHING:
            return NOTHING
        for piece in part.parts if isinstance(part, Seq) else (part,):
            if isinstance(piece, Literal) and flat and isinstance(last := flat[-1], Literal):
                flat[-1] = Literal(last.text + piece.text)
            elif piece != EMPTY:
                flat.append(piece)
    return Seq(tuple(flat)) if len(flat) > 1 else flat[0] if flat else EMPTY


def alt(*parts: Expr) -> Expr:
    flat = dict.fromkeys(
        p for part in parts for p in (part.parts if type(part) is Alt else (part,))
    )
    return next(iter(flat)) if len(flat) == 1 else Alt(tuple(flat))


def repeat(part: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        return NOTHING
    if part == NOTHING:
        return NOTHING if low else EMPTY
    if high == 0 or part == EMPTY:
        return EMPTY
    if isinstance(part, Repeat) and (low == high or part.low <= 1):
        # Nested repeats stall both engines. They can be merged into one when the possible totals
        # have no gaps.
        most = None if high is None or part.high is None else high * part.high
        return Repeat(part.part, part.low * low, most)
    return part if low == high == 1 else Repeat(part, low, high)


def optional(part: Expr) -> Expr:
    return repeat(part, 0, 1)


def lexeme(part: Expr) -> Expr:
    return part if part == NOTHING or isinstance(part, Literal) else Lexeme(part)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Seq(parts) | Alt(parts):
            return parts
        case Repeat(part) | Lexeme(part) | LazyLexeme(part):
            return (part,)
        case Intersection(parts, without):
            return parts + without
        case AnyOrder(members, _, extra, separator):
            return (*members, extra, separator)
    return ()


def descendants(expr: Expr) -> Iterator[Expr]:
    stack = [expr]
    while stack:
        yield (expr := stack.pop())
        stack += children(expr)


def shortest(expr: Expr) -> float:
    """The length of a regular expression's shortest text.

    Only a lower bound for an intersection.
    """
    match expr:
        case Literal(text):
            return len(text)
        case Seq(parts):
            return sum(map(shortest, parts))
        case Alt(parts):
            return min(map(shortest, parts), default=float("inf"))
        case Repeat(part, low):
            return low and low * shortest(part)
        case Intersection(parts):
            return max(map(shortest, parts))
    return 1


class Rules:
    """A grammar's rules, which may refer to each other by index."""

    def __init__(self) -> None:
        self.bodies: list[Expr] = []
        self.places: list[str] = []  # each rule's JSON pointer for error messages, if it has one

    def add(self, body: Expr = NOTHING, place: str = "") -> Ref:
        self.places.append(place)
        self.bodies.append(body)
        return Ref(len(self.bodies) - 1)

    def trimmed(self, root: Expr) -> dict[int, Expr]:
        """The rules reachable from `root`, starting with it, without the parts that match no text.

        Such a part would lead the model to a dead end, where no token is allowed.
        """
        start = self.add(root).rule
        live: set[int] = set()
        uses = [[e.rule for e in descendants(body) if type(e) is Ref] for body in self.bodies]
        users: list[list[int]] = [[] for _ in uses]
        for rule, used in enumerate(uses):
            for other in set(used):
                users[other].append(rule)
        waiting = dict.fromkeys(range(len(uses)))
        while waiting:
            rule, _ = waiting.popitem()
            if rule not in live and _prune(self.bodies[rule], live) != NOTHING:
                live.add(rule)
                waiting.update(dict.fromkeys(users[rule]))
        if start not in live:
            raise RequestError("no text can satisfy the constraint")
        kept: dict[int, Expr] = {}
        reached = [start]
        for rule in reached:
            if rule not in kept:
                kept[rule] = body = _prune(self.bodies[rule], live)
                reached += [e.rule for e in descendants(body) if type(e) is Ref]
        return kept


def _prune(expr: Expr, live: set[int]) -> Expr:
    match expr:
        case Ref(rule):
            return expr if rule in live else NOTHING
        case Seq(parts):
            return seq(*(_prune(part, live) for part in parts))
        case Alt(parts):
            return alt(*(_prune(part, live) for part in parts))
        case Lexeme(part) if part == NOTHING:
            return NOTHING
        case Repeat(part, low, high):
            return repeat(_prune(part, live), low, high)
        case AnyOrder(members, required, extra, _, low):
            pruned = [_prune(member, live) for member in members]
            left = tuple(member for member in pruned if member != NOTHING)
            if NOTHING in pruned[:required] or len(left) < low:
                return NOTHING
            return msgspec.structs.replace(expr, members=left, extra=_prune(extra, live))
    return expr
