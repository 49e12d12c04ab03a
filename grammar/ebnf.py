"""Prints the common grammar in XGrammar's EBNF, or refuses if it would compile too slowly."""

import json
from typing import NoReturn

import msgspec

from .syntax import (
    MAX_INDENT,
    Alt,
    Chars,
    EngineRefusal,
    Expr,
    FreeText,
    JsonMultiple,
    JsonPunctuation,
    JsonString,
    Lexeme,
    Literal,
    Ref,
    Repeat,
    Seq,
    Token,
    UserLark,
    chars,
    points,
)
from .xgrammar_engine import SPECIAL_MARK

MAX_LITERAL = 2000  # a much longer one overflows XGrammar's stack
MAX_REPEATS = 256
UNROLLED = 128  # XGrammar unrolls a repeat up to this count, and uses a counter beyond it
LETTERS = (*range(0x41, 0x5B), *range(0x61, 0x7B))
PLAIN = r"[ !#-\[\]-\ud7ff\ue000-\U0010ffff]"
HEX = "[0-9a-fA-F]"
ESCAPE = (
    rf'["\\/bfnrt] | "u" ([0-9a-ce-fA-CE-F] {HEX} | [dD] [0-7]) {HEX} {HEX}'
    rf' | "u" [dD] [89abAB] {HEX} {HEX} "\\u" [dD] [c-fC-F] {HEX} {HEX}'
)
KEY_ESCAPES = {json.dumps(char)[1:-1] for char in map(chr, [*range(0x20), 0x22, 0x5C])}
# Lookaheads say what can follow a rule, so that XGrammar can reject at compile time most tokens
# that run past the rule's end. Each alternative is one literal byte, because XGrammar may allow a
# token that matches only part of a lookahead or a class.
AFTER_STRING, AFTER_SPACE = " (=after_string)", " (=after_space)"
FOLLOWERS = {
    "after_string": " | ".join(map(json.dumps, " \n,:]}")),
    "after_space": " | ".join(map(json.dumps, '"[]{}0123456789tfn-')),
}
SPACES = {
    "gap": '"" | " "' + AFTER_SPACE,
    "space": rf'"" | " " | "\n" indent{MAX_INDENT}' + AFTER_SPACE,
    "indent0": '""',
    **{f"indent{n + 1}": rf'"" | [ \t] indent{n}' + AFTER_SPACE for n in range(MAX_INDENT)},
}


class Budget(msgspec.Struct, frozen=True):
    """Limits on a grammar's size.

    XGrammar's compile precomputes a mask for each of its positions.
    """

    positions: int
    # A position is wide if most words may follow it, so that its mask takes a walk over the whole
    # vocabulary.
    wide_positions: int
    # The longest bounded string. Its positions are wide too, but they are compiled only once for
    # all grammars.
    string_length: int


PREFERRED = Budget(positions=3000, wide_positions=24, string_length=48)
LAST_RESORT = Budget(positions=100_000, wide_positions=400, string_length=256)


def write_ebnf(rules: dict[int, Expr], places: list[str], budget: Budget) -> str:
    printer, lines = _EbnfPrinter(budget), []
    for rule, body in rules.items():
        try:
            lines.append(f"r{rule} ::= {printer.write(body)}")
        except EngineRefusal as error:
            raise EngineRefusal(f"{error} (at {places[rule]})") if places[rule] else error from None
    shared = [f"{name} ::= {body}" for name, body in printer.shared.items()]
    return "\n".join([f"root ::= r{next(iter(rules))}", *lines, *shared])


class _EbnfPrinter:
    def __init__(self, budget: Budget) -> None:
        self.shared = dict(FOLLOWERS)
        self._names: dict[Expr, str] = {}
        self._budget = budget
        self._positions = self._wide_positions = 0

    def write(self, expr: Expr, copies: int = 1) -> str:
        match expr:
            case Literal(text):
                if len(text) > MAX_LITERAL:
                    _refuse(f"a fixed text of {len(text)} characters")
                self._charge(copies * len(text))
                return _quote(text)
            case Chars(ranges):
                letters = sum(low <= code <= high for low, high in ranges for code in LETTERS)
                self._charge(copies, wide=letters > 20)
                return _class(expr)
            case JsonPunctuation(mark):
                self.shared |= SPACES
                self._charge(copies)
                space = "gap" if mark == ":" else "space"
                return f'{space} "{mark}"' if mark in "]}" else f'"{mark}" {space}'
            case Lexeme(Literal() as text):
                return self.write(text, copies)
            case Ref(rule):
                return f"r{rule}"
            case Token(token_id):
                return f"Token({token_id})"
            case Seq(parts):
                return " ".join(self.write(part, copies) for part in parts)
            case Alt(parts):
                return f"({' | '.join(self.write(part, copies) for part in parts)})"
            case Repeat(part, low, high):
                return self._repeat(part, low, high, copies)
        if expr not in self._names:
            self._names[expr] = name = f"part{len(self._names)}"
            self.shared[name] = self._define(name, expr)
        return self._names[expr]

    def _repeat(self, part: Expr, low: int, high: int | None, copies: int) -> str:
        body = self.write(part, copies * min(UNROLLED, high or low + 1))
        suffix = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((low, high))
        suffix = suffix or f"{{{low},{'' if high is None else high}}}"
        return f"{body}{suffix}" if isinstance(part, Chars) else f"({body}){suffix}"

    def _right_linear(self, expr: Expr, then: str) -> str:
        """Print a regular expression and `then` as right-linear rules, each ending in the next.

        With nested rules, more tokens would run past the end of a rule. XGrammar can't precompute
        those, and checks them at every step.
        """
        match expr:
            case Seq(parts):
                for part in reversed(parts):
                    then = self._right_linear(part, then)
                return then
            case Alt(parts):
                rest = self._as_rule(then)
                return self._as_rule(" | ".join(self._right_linear(part, rest) for part in parts))
            case Repeat(part, low, high):
                if (high or low) > MAX_REPEATS:
                    _refuse(f"a count beyond {MAX_REPEATS}")
                rest = then = self._as_rule(then)
                if high is None:
                    then = self._as_rule("")
                    self.shared[then] = f"{rest} | {self._right_linear(part, then)}"
                for _ in range((high or low) - low):
                    then = self._as_rule(f"{rest} | {self._right_linear(part, then)}")
                for _ in range(low):
                    then = self._right_linear(part, then)
                return then
        return f"{self.write(expr)} {then}"

    def _as_rule(self, body: str) -> str:
        if body == '""' or body in self.shared:
            return body
        self.shared[name := f"link{len(self.shared)}"] = body
        return name

    def _define(self, name: str, expr: Expr) -> str:
        match expr:
            case Lexeme(part):
                return self._right_linear(part, '""')
            case JsonString(unless=names) if names:
                spelled = [json.dumps(key, ensure_ascii=False)[1:-1] for key in names]
                if any("\\" in key for key in spelled):
                    _refuse("other keys beside one that needs an escape")
                return f'"\\"" {self._other_key(name, spelled)}'
            case JsonString(low, high, _, nested):
                return f'"\\"" {self._string_rest(low, high, nested)}'
            case FreeText(excludes, tail):
                listed = ", ".join(map(_quote, (*excludes, SPECIAL_MARK)))
                self._charge(sum(map(len, excludes)))
                body = f"TagDispatch(loop_after_dispatch=false, excludes=({listed}))"
                self.shared[f"{name}_text"] = body
                return f"{name}_text {self.write(Literal(tail))}"
            case JsonMultiple():
                _refuse("multipleOf")
            case UserLark():
                _refuse("a Lark grammar")
        _refuse("a string or a number with several conditions, or items in any order")

    def _string_rest(self, low: int, high: int | None, nested: bool) -> str:
        """The rest of a JSON string, as one rule for each number of characters left.

        With a counted repeat instead, each mask would take 100 ms.
        """
        if max(low, high or 0) > self._budget.string_length:
            _refuse(f"a string length beyond {self._budget.string_length}")
        name = f"string_{low}_{high}_{nested}"
        if name not in self.shared:
            self.shared[name] = ""
            self.shared["escape"] = ESCAPE
            branches = [] if low else ['"\\""']
            if high != 0:
                self._charge(1, wide=low > 0 and high is not None)
                rest = self._string_rest(max(low - 1, 0), high and high - 1, nested)
                branches += [f"{PLAIN} {rest}", f'"\\\\" escape {rest}']
            self.shared[name] = " | ".join(branches) + (AFTER_STRING if nested else "")
        return name

    def _other_key(self, name: str, keys: list[str]) -> str:
        """The rest of a string that is none of `keys`. It leaves their trie at some character."""
        self._charge(1, wide=True)
        firsts = sorted({key[0] for key in keys if key})
        rest = self._string_rest(0, None, True)
        other = chars([(0, 0x1F), *points('"\\' + "".join(firsts))], negated=True)
        self.shared["key_escape"] = " | ".join(map(_quote, sorted(KEY_ESCAPES)))
        branches = [f"{_class(other)} {rest}", f"key_escape {rest}"]
        if "" not in keys:
            branches.append('"\\""')
        for first in firsts:
            rests = [key[1:] for key in keys if key[:1] == first]
            branches.append(f"{_quote(first)} {self._other_key(f'{name}_{ord(first)}', rests)}")
        self.shared[f"{name}_rest"] = " | ".join(branches) + AFTER_STRING
        return f"{name}_rest"

    def _charge(self, positions: int, wide: bool = False) -> None:
        self._positions += positions
        self._wide_positions += positions * wide
        if (
            self._positions > self._budget.positions
            or self._wide_positions > self._budget.wide_positions
        ):
            _refuse("a grammar this large: it would take too long to compile")


def _refuse(what: str) -> NoReturn:
    raise EngineRefusal(f"XGrammar can't enforce {what}")


def _class(expr: Chars) -> str:
    """Print a character class. It is never negated, since that would admit surrogates."""
    return "[" + "".join(f"{_escape(a)}-{_escape(z)}" for a, z in expr.ranges) + "]"


def _quote(text: str) -> str:
    return '"' + "".join(_escape(ord(char)) for char in text) + '"'


def _escape(code: int) -> str:
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
