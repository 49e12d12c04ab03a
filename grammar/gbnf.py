"""Users' own grammars: GBNF is read into the common grammar, and Lark is checked and passed on."""

import contextlib
import re
from typing import NoReturn

from ..protocol.errors import RequestError
from .regexes import CONTROLS, MAX_COUNT, read_count
from .syntax import (
    ANY_CHAR,
    LAST_CHAR,
    NOTHING,
    Alt,
    Expr,
    Literal,
    Ref,
    Repeat,
    Rules,
    Seq,
    UserLark,
    alt,
    chars,
    lexeme,
    points,
    repeat,
    seq,
)

NAME = r"[A-Za-z_][\w-]*"
SPACE = r"(?:\s|#[^\n]*)*+"
LARK_TEXT = re.compile(r'"(?:\\.|[^"\\])*"|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\])+/')
# These would let a special token into the text, or an end token out before the grammar is met.
LARK_REFUSED = re.compile(r"<[^<>\s]+>|\b(?:stop|max_tokens|temperature)\s*=")


def parse_grammar(source: str, rules: Rules, greedy_lexer: bool) -> Expr:
    if re.match(f"{SPACE}{NAME}{SPACE}::=", source):
        root = _Reader(source, rules, greedy_lexer).grammar()
        with contextlib.suppress(_Recursive):
            return lexeme(_inlined(root, rules, ()))
        return root
    if found := LARK_REFUSED.search(LARK_TEXT.sub('""', source)):
        raise RequestError(f"a Lark grammar may not use {found[0][:40]!r}")
    return UserLark(source)


class _Recursive(Exception):
    pass


def _inlined(expr: Expr, rules: Rules, within: tuple[int, ...]) -> Expr:
    match expr:
        case Ref(rule):
            if rule in within:
                raise _Recursive
            return _inlined(rules.bodies[rule], rules, (*within, rule))
        case Seq(parts):
            return seq(*(_inlined(part, rules, within) for part in parts))
        case Alt(parts):
            return alt(*(_inlined(part, rules, within) for part in parts))
        case Repeat(part, low, high):
            return repeat(_inlined(part, rules, within), low, high)
    return expr


class _Reader:
    def __init__(self, source: str, rules: Rules, by_char: bool) -> None:
        self._by_char = by_char  # a greedy lexer is exact only with lexemes of one character
        self._source = source
        self._at = 0
        self._rules = rules
        self._refs: dict[str, Ref] = {}

    def grammar(self) -> Expr:
        root, defined = self._ref("root"), set()
        while not self._take(SPACE + r"\Z"):
            head = self._take(f"{SPACE}({NAME}){SPACE}::=") or self._fail("expected a rule")
            if head[1] in defined:
                self._fail(f"rule {head[1]!r} is defined twice")
            defined.add(head[1])
            self._rules.bodies[self._ref(head[1]).rule] = self._alternatives()
        if missing := sorted(self._refs.keys() - defined):
            raise RequestError(f"invalid grammar: rule {missing[0]!r} is not defined")
        return root

    def _ref(self, name: str) -> Ref:
        if name not in self._refs:
            self._refs[name] = self._rules.add()
        return self._refs[name]

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.DOTALL | re.ASCII).match(self._source, self._at):
            self._at = match.end()
        return match

    def _fail(self, why: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        raise RequestError(f"invalid grammar: {why} on line {line}")

    def _alternatives(self) -> Expr:
        branches = [self._sequence()]
        while self._take(SPACE + r"\|"):
            branches.append(self._sequence())
        return alt(*branches)

    def _sequence(self) -> Expr:
        parts = []
        while (atom := self._atom()) is not None:
            counts = r"(?:([*+?])|\{ *(\d{1,18}) *(, *(\d{0,18}) *)?\})"
            while count := self._take(SPACE + counts):
                low, high = read_count(count)
                if not low <= (low if high is None else high) <= MAX_COUNT:
                    self._fail("counts out of order or too large")
                atom = repeat(atom, low, high)
            parts.append(atom)
        return seq(*parts)

    def _atom(self) -> Expr | None:
        self._take(SPACE)
        if name := self._take(f"(?>{NAME})(?!{SPACE}::=)"):
            return self._ref(name[0])
        if self._take(r"\."):
            return ANY_CHAR
        if self._take(r"\("):
            inner = self._alternatives()
            return inner if self._take(SPACE + r"\)") else self._fail("missing )")
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._char())
            text = "".join(map(chr, codes))
            return seq(*(chars(points(char)) for char in text)) if self._by_char else Literal(text)
        if opening := self._take(r"\[(\^?)"):
            ranges = []
            while not self._take(r"\]"):
                low = self._char()
                ranges.append((low, self._char() if self._take(r"-(?!\])") else low))
                if ranges[-1][1] < low:
                    self._fail("range out of order")
            found = chars(ranges, negated=bool(opening[1]))
            return found if found.ranges else NOTHING
        return None

    def _char(self) -> int:
        hexes = r"\\(?:xH{2}|uH{4}|UH{8})".replace("H", "[0-9a-fA-F]")
        if (code := self._take(hexes)) and int(code[0][2:], 16) <= LAST_CHAR:
            return int(code[0][2:], 16)
        if escape := self._take(r"\\([nrtfvb0]|\W)"):
            return ord(CONTROLS.get(escape[1], escape[1]))
        plain = self._take(r"[^\\]") or self._fail("unknown escape, or an unclosed string or class")
        return ord(plain[0])
