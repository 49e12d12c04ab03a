"""Parses regular expressions, with ECMAScript's syntax and classes, into the common grammar."""

import functools
import itertools
import re
import unicodedata
from typing import NoReturn

from ..protocol.errors import RequestError
from .lookaheads import Lookahead, has_lookahead, without_lookaheads
from .syntax import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    LAST_CHAR,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    Literal,
    Repeat,
    Seq,
    Unenforceable,
    alt,
    chars,
    descendants,
    points,
    repeat,
    seq,
    shortest,
)

MAX_COUNT = 1_000_000
Ranges = list[tuple[int, int]]
CLASSES: dict[str, Ranges] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(9, 13), (0x2000, 0x200A), *points(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")],
}
CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
DOT = chars(points("\n\r\u2028\u2029"), negated=True)


class _Anchor(Expr, frozen=True):
    at_start: bool


@functools.lru_cache(maxsize=1024)
def parse_regex(pattern: str, search: bool = False) -> Expr:
    """The texts that `pattern` matches in full or, with `search`, anywhere inside."""
    reader = _RegexParser(pattern)
    expr = reader.whole(ANY_TEXT if search else EMPTY)
    counts = [part.high or part.low for part in descendants(expr) if isinstance(part, Repeat)]
    if max(counts, default=0) > MAX_COUNT or MAX_COUNT < shortest(expr) < float("inf"):
        reader.refuse(f"repeats something more than {MAX_COUNT:,} times")
    return expr


class _RegexParser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._inner_lookaheads = 0  # how many of those that are open don't start the text
        flags = self._take(r"\(\?([is]+)\)")
        self._flags = flags[1] if flags else ""

    def whole(self, padding: Expr) -> Expr:
        """Parse the whole pattern."""
        branches: list[Expr] = []
        while not branches or self._take(r"\|"):
            leading = []
            anchored = self._take(r"\^+") or padding == EMPTY
            while anchored and (look := self._take(r"\(\?([=!])")):
                leading.append(self._lookahead(look[1]))
            body = self._sequence()
            branches.append(
                self._to_the_end(leading, body, EMPTY if anchored else padding, padding)
            )
        if self._at < len(self._pattern):
            self._fail("unmatched )")
        return alt(*branches)

    def _lookahead(self, sign: str) -> Lookahead:
        return Lookahead(self._to_the_end([], self._group(), EMPTY, ANY_TEXT), sign == "!")

    def _to_the_end(self, leading: list[Lookahead], body: Expr, before: Expr, after: Expr) -> Expr:
        """Pad `body` to the end of the text, and replace its anchors and lookaheads."""
        try:
            return without_lookaheads(seq(*leading, _unanchor(body, before, after)))
        except Unenforceable as error:
            self.refuse(str(error))

    def refuse(self, why: str) -> NoReturn:
        raise Unenforceable(f"the regex {self._pattern[:80]!r} {why}")

    def _fail(self, why: str) -> NoReturn:
        raise RequestError(f"invalid regex {self._pattern[:80]!r}: {why} at position {self._at}")

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.DOTALL | re.ASCII).match(self._pattern, self._at):
            self._at = match.end()
        return match

    def _group(self) -> Expr:
        branches = [self._sequence()]
        while self._take(r"\|"):
            branches.append(self._sequence())
        if not self._take(r"\)"):
            self._fail("missing )")
        return alt(*branches)

    def _sequence(self) -> Expr:
        parts = []
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            atom = self._atom()
            if count := self._take(r"(?:([*+?])|\{(\d{1,18})(,(\d{0,18}))?\})\??"):
                low, high = read_count(count)
                if high is not None and high < low:
                    self._fail("counts out of order")
                atom = repeat(atom, low, high)
            parts.append(atom)
        return seq(*parts)

    def _atom(self) -> Expr:
        if look := self._take(r"\(\?([=!])"):
            self._inner_lookaheads += 1
            lookahead = self._lookahead(look[1])
            self._inner_lookaheads -= 1
            return lookahead
        if self._take(r"\(\?<[=!]|\(\?P=|\(\?[>(a-z-]|\\[bBk1-9]|\{,\d+\}"):
            self.refuse("has a lookbehind, a backreference, a word boundary, a flag or {,n}")
        if self._take(r"\((\?:|\?P?<\w+>)?"):
            return self._group()
        if anchor := self._take(r"(\^|\\A)|\$|\\[Zz]"):
            if anchor[1] and self._inner_lookaheads:
                self.refuse("has a ^ in a lookahead that doesn't start the pattern")
            return _Anchor(at_start=bool(anchor[1]))
        if self._take(r"[*+?]|\{\d+,?\d*\}"):
            self._fail("nothing to repeat")
        if self._take(r"\."):
            return ANY_CHAR if "s" in self._flags else DOT
        opening = self._take(r"\[(\^?)")
        ranges = self._class() if opening else self._char()
        if "i" in self._flags:
            ranges = ranges + _other_case(ranges)
        found = chars(ranges, negated=bool(opening and opening[1]))
        if _is_single(list(found.ranges)):
            return Literal(chr(found.ranges[0][0]))
        return found if found.ranges else NOTHING

    def _class(self) -> Ranges:
        ranges: Ranges = []
        while not self._take(r"\]"):
            if self._take(r"\[:\^?[a-z]+:\]"):
                self.refuse("has a POSIX class")
            first = self._char()
            if _is_single(first) and self._take(r"-(?=[^\]])"):
                last = self._char()
                if not _is_single(last):
                    first = first + points("-") + last
                elif first > last:
                    self._fail("range out of order")
                else:
                    first = [(first[0][0], last[0][0])]
            ranges += first
        return ranges

    def _char(self) -> Ranges:
        if plain := self._take(r"[^\\]"):
            return points(plain[0])
        if pair := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return points(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        hexes = r"\\(?:x(H{2})|u(H{4})|U(H{8})|[ux]\{(H{1,6})\})".replace("H", "[0-9a-fA-F]")
        if (code := self._take(hexes)) and int(code[code.lastindex or 0], 16) <= LAST_CHAR:
            return points(chr(int(code[code.lastindex or 0], 16)))
        if named := self._take(r"\\(?:([dwsDWS])|([pP])\{([\w=]+)\})"):
            ranges = CLASSES[named[1].lower()] if named[1] else _category(named[3])
            if not ranges:
                self.refuse(f"has {named[0]}; only general categories such as \\p{{Lu}} are known")
            return list(chars(ranges, negated=(named[1] or named[2]).isupper()).ranges)
        if control := self._take(r"\\c([A-Za-z])"):
            return points(chr(ord(control[1]) % 32))
        if escape := self._take(r"\\([nrtfvb]|0(?!\d)|[^A-Za-z0-9])"):
            return points(CONTROLS.get(escape[1], escape[1]))
        self._fail("unknown escape" if self._at < len(self._pattern) else "missing ]")


def read_count(count: re.Match[str]) -> tuple[int, int | None]:
    """The bounds of a quantifier, from a match with the groups `([*+?])|{(low)(,(high))?}`."""
    if count[1]:
        return {"*": (0, None), "+": (1, None), "?": (0, 1)}[count[1]]
    low = int(count[2])
    return low, low if count[3] is None else int(count[4]) if count[4] else None


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _other_case(ranges: Ranges) -> Ranges:
    cased = (chr(code) for low, high in ranges for code in range(low, min(high, 0x2FFF) + 1))
    return points("".join(other for char in cased if len(other := char.swapcase()) == 1))


@functools.cache
def _categories() -> list[tuple[str, int, int]]:
    runs, start = [], 0
    for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(LAST_CHAR + 1)))):
        end = start + len(list(run))
        runs.append((name, start, end - 1))
        start = end
    return runs


def _category(name: str) -> Ranges:
    name = {"Letter": "L", "Number": "N", "digit": "Nd"}.get(name, name)
    return [(low, high) for category, low, high in _categories() if category.startswith(name)]


def _unanchor(expr: Expr, before: Expr, after: Expr) -> Expr:
    cases = _by_anchors(expr).items()
    return alt(
        *(_pad(EMPTY if a else before, part, EMPTY if z else after) for (a, z), part in cases)
    )


def _pad(before: Expr, expr: Expr, after: Expr) -> Expr:
    """Join the three parts.

    A repeat next to arbitrary text needs only its minimum count, and then has far fewer states.
    """
    parts = list(expr.parts) if isinstance(expr, Seq) else [expr]
    for edge, padding in ((0, before), (-1, after)):
        if padding == ANY_TEXT and isinstance(part := parts[edge], Repeat):
            parts[edge] = repeat(part.part, part.low, part.low)
    return seq(before, *parts, after)


def _by_anchors(expr: Expr) -> dict[tuple[bool, bool], Expr]:
    """Split `expr` into cases, by whether a match is anchored at the start and at the end."""
    if not any(isinstance(part, _Anchor) for part in descendants(expr)):
        return {(False, False): expr}
    cases: list[tuple[tuple[bool, bool], Expr]] = []
    match expr:
        case _Anchor(at_start):
            return {(at_start, not at_start): EMPTY}
        case Repeat(part, low, high):  # only the first and last repetitions can hold an anchor
            middle = _by_anchors(part).get((False, False), NOTHING)
            middle = repeat(middle, max(low - 2, 0), None if high is None else high - 2)
            few = NOTHING if low > 1 else alt(part, NOTHING if low else EMPTY)
            return _by_anchors(alt(few, seq(part, middle, part)))
        case Alt(parts):
            cases = [case for part in parts for case in _by_anchors(part).items()]
        case Seq(parts):
            pairs = _by_anchors(parts[0]).items(), _by_anchors(seq(*parts[1:])).items()
            for ((a1, z1), left), ((a2, z2), right) in itertools.product(*pairs):
                both = seq(_if_empty(left) if a2 else left, _if_empty(right) if z1 else right)
                cases.append(((a1 or a2, z1 or z2), both))
    return {key: alt(*(part for other, part in cases if other == key)) for key, _ in cases}


def _if_empty(expr: Expr) -> Expr:
    if has_lookahead(expr):
        raise Unenforceable("has a lookahead before a ^ or after a $")
    return EMPTY if shortest(expr) == 0 else NOTHING


def write_regex(expr: Expr) -> str:
    """Print an expression in the regex syntax that Python and Rust share.

    Only Python can read an intersection, which must reach to the end of the text.
    """
    match expr:
        case Literal(text):
            return "".join(_escape(ord(char)) for char in text)
        case Chars(ranges):
            spans = (
                _escape(a) if a == z else f"{_escape(a)}-{_escape(z)}"
                for a, z in _span_surrogates(ranges)
            )
            return f"[{''.join(spans)}]"
        case Seq(parts):
            return "".join(map(write_regex, parts))
        case Alt(parts):
            return f"(?:{'|'.join(map(write_regex, parts))})" if parts else r"[^\s\S]"
        case Repeat(part, low, high):
            return f"(?:{write_regex(part)}){{{low},{'' if high is None else high}}}"
        case Intersection((first, *others), without):
            looks = [f"(?={write_regex(part)}\\Z)" for part in others]
            looks += [f"(?!{write_regex(part)}\\Z)" for part in without]
            return "".join([*looks, write_regex(first)])
    raise TypeError(expr)


def _span_surrogates(ranges: tuple[tuple[int, int], ...]) -> Ranges:
    """Close the gap at the surrogates, so that llguidance recognises the classes it optimises."""
    closed: Ranges = []
    for low, high in ranges:
        bridged = low == 0xE000 and closed and closed[-1][1] == 0xD7FF
        closed.append((closed.pop()[0] if bridged else low, high))
    return closed


def _escape(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\U{code:08x}"


def matches(expr: Expr, text: str) -> bool:
    return re.fullmatch(write_regex(expr), text) is not None
