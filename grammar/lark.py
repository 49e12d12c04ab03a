"""Prints the common grammar in llguidance's Lark."""

import json

from .regexes import write_regex
from .syntax import (
    ANY_TEXT,
    MAX_INDENT,
    NOTHING,
    Alt,
    AnyOrder,
    Chars,
    EngineRefusal,
    Expr,
    FreeText,
    Intersection,
    JsonMultiple,
    JsonPunctuation,
    JsonString,
    LazyLexeme,
    Lexeme,
    Literal,
    Ref,
    Repeat,
    Seq,
    Token,
    UserLark,
    alt,
    descendants,
    seq,
)

# llguidance's forced tokens would allow only one tokenization of fixed text, made by a tokenizer
# that may disagree with ours on which tokens are special.
HEADER = '%llguidance {"no_forcing": true}'
# A %json part without whitespace of its own shares the lexer of the enclosing grammar.
JSON_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
SPACE = rf"(?: |\n[ \t]{{0,{MAX_INDENT}}})?"
# Each character has only one allowed encoding, so that an escape can't disguise an excluded key.
KEY = r'/"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))*"/'


def write_lark(rules: dict[int, Expr]) -> str:
    """Return llguidance's list of grammars, as JSON. The first of `rules` is the start rule."""
    printer = _LarkPrinter()
    lines = [f"r{rule}: {printer.rule(body)}" for rule, body in rules.items()]
    source = "\n".join([HEADER, f"start: r{next(iter(rules))}", *lines, *printer.lines])
    return json.dumps({"grammars": [{"lark_grammar": source}, *printer.grammars]})


class _LarkPrinter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.grammars: list[dict[str, str]] = []
        self._names: dict[Expr, str] = {}

    def rule(self, expr: Expr) -> str:
        match expr:
            case Literal(text):
                return _quote(text)
            case Ref(rule):
                return f"r{rule}"
            case Token(token_id):
                return f"<[{token_id}]>"
            case Seq(parts):
                return " ".join(map(self.rule, parts))
            case Alt(parts):
                return f"({' | '.join(map(self.rule, parts))})"
            case Repeat(part, low, high):
                return f"({self.rule(part)}){_count(low, high)}"
        if expr not in self._names:
            self._names[expr] = name = f"part{len(self._names)}"
            self._define(name, expr)
        return self._names[expr]

    def _define(self, name: str, expr: Expr) -> None:
        match expr:
            case Lexeme(part):
                line = f"{name}: {name.upper()}\n{name.upper()}: {_terminal(part)}"
            case LazyLexeme(part):
                line = f"{name}[lazy]: {name.upper()}\n{name.upper()}: {_terminal(part)}"
            case Chars():
                line = f"{name}: {_terminal(expr)}"
            case JsonString(unless=names) if names:
                taken = alt(*(Literal(json.dumps(key, ensure_ascii=False)) for key in names))
                line = f"{name}: {name.upper()}\n{name.upper()}: {KEY} & ~{_terminal(taken)}"
            case JsonString(low, high):  # llguidance masks its own strings faster
                lengths = {"minLength": low} | ({} if high is None else {"maxLength": high})
                line = f"{name}: {_json({'type': 'string', **lengths})}"
            case JsonPunctuation(mark):
                spaced = f"{SPACE}\\{mark}" if mark in "]}" else f"[\\{mark}]{SPACE}"
                line = f"{name}: /{': ?' if mark == ':' else spaced}/"
            case JsonMultiple(schema):
                line = f"{name}: {_json(json.loads(schema))}"
            case FreeText():
                line = _free_text(name, expr)
            case AnyOrder():
                line = self._any_order(name, expr)
            case UserLark(source):
                self.grammars.append({"name": f"user_{name}", "lark_grammar": source})
                line = f"{name}: @user_{name}"
            case _:
                raise TypeError(expr)
        self.lines.append(line)

    def _any_order(self, name: str, expr: AnyOrder) -> str:
        """Print parametric rules, whose parameter has a bit for each member seen so far.

        The rule `_next` matches one element, and `_more` matches what may follow an element.
        """
        span = f"[0:{max(len(expr.members), 1)}]"
        enough = f"bit_count_ge({span}, {expr.low})"
        if expr.required:
            enough = f"and({enough}, is_ones([0:{expr.required}]))"
        room = "true" if expr.high is None else f"bit_count_lt({span}, {expr.high})"
        members = []
        for i, member in enumerate(expr.members):
            due = f"bit_set({i - 1})" if expr.required_in_order and 0 < i < expr.required else room
            symbol = self._symbol(name, i, member)
            members.append(f"{symbol} {name}_more::set_bit({i}) %if and(bit_clear({i}), {due})")
        another = f"and({room}, not(is_ones({span})))"
        if expr.extra != NOTHING:
            members.append(f"{self._symbol(name, 'extra', expr.extra)} {name}_more::_ %if {enough}")
            another = "true"
        if not members:
            return f'{name}: ""'
        separator = self._symbol(name, "separator", expr.separator)
        empty = "" if expr.required or expr.low else ' | ""'
        return (
            f"{name}: {name}_next::0x0{empty}\n"
            f"{name}_next::_: {' | '.join(members)}\n"
            f'{name}_more::_: "" %if {enough} | {separator} {name}_next::_ %if {another}'
        )

    def _symbol(self, name: str, suffix: int | str, expr: Expr) -> str:
        self.lines.append(f"{name}_{suffix}: {self.rule(expr)}")
        return f"{name}_{suffix}"


def _free_text(name: str, expr: FreeText) -> str:
    if not expr.delimited:
        raise EngineRefusal("llguidance can't tell where free text ends unless a string ends it")
    lazy = expr.tail in expr.excludes  # a lazy lexeme stops at the first tail by itself
    others = alt(*(Literal(text) for text in expr.excludes if text != expr.tail))
    text = (
        ANY_TEXT
        if others == NOTHING
        else Intersection((ANY_TEXT,), (seq(ANY_TEXT, others, ANY_TEXT),))
    )
    options = "[lazy]" if lazy else ""
    return f"{name}{options}: {name.upper()}\n{name.upper()}: {_terminal(seq(text, expr.tail))}"


def _terminal(expr: Expr) -> str:
    if isinstance(expr, Literal):
        return _quote(expr.text)
    if not any(isinstance(part, Intersection) for part in descendants(expr)):
        return f"/{write_regex(expr)}/"
    match expr:
        case Intersection(parts, without):
            terms = [*map(_terminal, parts), *(f"~{_terminal(part)}" for part in without)]
            return f"({' & '.join(terms)})"
        case Seq(parts):
            return f"({' '.join(map(_terminal, parts))})"
        case Alt(parts):
            return f"({' | '.join(map(_terminal, parts))})"
    raise TypeError(expr)


def _json(schema: dict[str, object]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS})


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _count(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"
