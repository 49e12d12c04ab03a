"""Users' own grammars. GBNF is parsed into the common grammar; Lark is checked and passed on."""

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
    children,
    lexeme,
    points,
    repeat,
    seq,
)

NAME = r"[A-Za-z_][\w-]*"
SPACE = r"(?:\s|#[^\n]*)*+"
LARK_TEXT = re.compile(r'"(?:\\.|[^"\\])*"|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\])+/')
# These Lark features would let a special token into the text, or allow EOS before the grammar is
# complete.
LARK_REFUSED = re.compile(r"<[^<>\s]+>|\b(?:stop|max_tokens|temperature)\s*=")


def parse_grammar(source: str, rules: Rules, greedy_lexer: bool) -> Expr:
    """Return one lexeme for GBNF without recursion, a `Ref` for other GBNF, or a `UserLark`."""
    if not re.match(f"{SPACE}{NAME}{SPACE}::=", source):
        if found := LARK_REFUSED.search(LARK_TEXT.sub('""', source)):
            raise RequestError(f"a Lark grammar may not use {found[0][:40]!r}")
        return UserLark(source)
    return with_cheap_masks(_GbnfParser(source, rules, greedy_lexer).grammar(), rules, greedy_lexer)


def with_cheap_masks(root: Ref, rules: Rules, greedy_lexer: bool) -> Expr:
    """Make lexemes of a grammar's regular parts. It has the last of `rules`, from `root` on."""
    inliner = Inliner(rules)
    if (whole := inliner.regular(root)) is not None:
        return lexeme(whole)
    if not greedy_lexer:
        own = slice(root.rule, None)
        rules.bodies[own] = map(inliner.with_lexemes, rules.bodies[own])
    return root


class Inliner:
    """Inlines the parts without recursion, whose masks are far cheaper as lexemes."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._inlined: dict[int, Expr | None] = {}

    def regular(self, expr: Expr) -> Expr | None:
        if isinstance(expr, Ref):
            if expr.rule not in self._inlined:
                self._inlined[expr.rule] = None  # a rule that reaches itself is not regular
                self._inlined[expr.rule] = self.regular(self._rules.bodies[expr.rule])
            return self._inlined[expr.rule]
        parts = [found for part in children(expr) if (found := self.regular(part)) is not None]
        return _rebuilt(expr, parts) if len(parts) == len(children(expr)) else None

    def with_lexemes(self, expr: Expr) -> Expr:
        if (found := self.regular(expr)) is not None:
            return lexeme(found)
        return _rebuilt(expr, [self.with_lexemes(part) for part in children(expr)])


def _rebuilt(expr: Expr, parts: list[Expr]) -> Expr:
    if isinstance(expr, Repeat):
        return repeat(parts[0], expr.low, expr.high)
    return seq(*parts) if isinstance(expr, Seq) else alt(*parts) if isinstance(expr, Alt) else expr


class _GbnfParser:
    def __init__(self, source: str, rules: Rules, by_char: bool) -> None:
        self._by_char = by_char  # a greedy lexer is exact only with lexemes of one character
        self._source = source
        self._at = 0
        self._rules = rules
        self._refs: dict[str, Ref] = {}

    def grammar(self) -> Ref:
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
