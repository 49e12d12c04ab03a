"""The common grammar: every constraint is read into it, and printed from it for an engine.

The engines' own translators are not used: they ignore or refuse too much, and differently.
"""

from collections.abc import Iterable, Iterator

import msgspec

from ..protocol.errors import RequestError


class Unenforceable(RequestError):
    """The constraint is well formed, but can't be enforced exactly."""


class EngineRefusal(Unenforceable):
    """One engine can't enforce it, though the other may."""


class Expr(msgspec.Struct, frozen=True, cache_hash=True):
    """A set of texts."""


class Literal(Expr, frozen=True):
    text: str


class Chars(Expr, frozen=True):
    ranges: tuple[tuple[int, int], ...]  # code points; inclusive, sorted and apart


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
    """A regular part. llguidance reads it in one piece, the longest it can, which is fast."""

    part: Expr


class Both(Expr, frozen=True):
    """The texts in all of `parts` and in none of `without`. Only inside a lexeme."""

    parts: tuple[Expr, ...]
    without: tuple[Expr, ...] = ()


class JsonString(Expr, frozen=True):
    """Any JSON string of `low` to `high` characters that is not one of `unless`."""

    low: int = 0
    high: int | None = None
    unless: tuple[str, ...] = ()
    nested: bool = True  # in an array or an object, so what can follow it is known


class JsonMark(Expr, frozen=True):
    """One of [ ] { } , : with the whitespace that may come on its inner side, or after it."""

    mark: str


class JsonMultiple(Expr, frozen=True):
    schema: str  # of a number with `multipleOf`, for llguidance's own arithmetic


class FreeText(Expr, frozen=True):
    """Text that has none of `excludes`, then `tail`."""

    excludes: tuple[str, ...]
    tail: str = ""
    delimited: bool = True  # False when ordinary text may follow, with nothing to mark the change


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
    """Surrogates, which UTF-8 can't carry, are always left out."""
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
        # Nested counts stall both engines. They multiply out when they leave no gaps.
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
        case Repeat(part) | Lexeme(part):
            return (part,)
        case Both(parts, without):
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
    """The length of a regular part's shortest text; a lower bound where it has `Both`."""
    match expr:
        case Literal(text):
            return len(text)
        case Seq(parts):
            return sum(map(shortest, parts))
        case Alt(parts):
            return min(map(shortest, parts), default=float("inf"))
        case Repeat(part, low):
            return low and low * shortest(part)
        case Both(parts):
            return max(map(shortest, parts))
    return 1


class Rules:
    """The named parts of a grammar, which may refer to each other."""

    def __init__(self) -> None:
        self.bodies: list[Expr] = []
        self.places: list[str] = []  # the JSON pointer of each, if it has one

    def add(self, body: Expr = NOTHING, place: str = "") -> Ref:
        self.places.append(place)
        self.bodies.append(body)
        return Ref(len(self.bodies) - 1)

    def trimmed(self, root: Expr) -> dict[int, Expr]:
        """The rules that `root` uses, with itself as the first, less every part that has no text.

        Left in, such a part would lead the model to where no token is allowed.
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
