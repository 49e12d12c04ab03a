"""Builds the grammar of the JSON strings in a `String` shape."""

import functools
import json

from ..lark import write_lark
from ..llguidance_engine import has_text
from ..syntax import (
    ANY_CHAR,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    JsonString,
    Lexeme,
    Literal,
    Repeat,
    Seq,
    alt,
    chars,
    points,
    repeat,
    seq,
)
from .shapes import String

MUST_ESCAPE = [(0, 0x1F), *points('"\\')]


def string_grammar(shape: String, nested: bool = True) -> Expr:
    if shape.values is not None:
        return Lexeme(alt(*(_quoted(Literal(value)) for value in shape.values)))
    sized = bool(shape.low) or shape.high is not None
    if not (shape.patterns or shape.without or (shape.unless and (sized or not nested))):
        return JsonString(shape.low, shape.high, shape.unless, nested)
    wanted = list(shape.patterns)
    if sized or not wanted:
        wanted.append(repeat(ANY_CHAR, shape.low, shape.high))
    unwanted = [*shape.without, *([alt(*map(Literal, shape.unless))] if shape.unless else [])]
    if len(wanted) == 1 and not unwanted:
        return NOTHING if wanted[0] == NOTHING else Lexeme(_quoted(wanted[0]))
    return Lexeme(Intersection(tuple(map(_quoted, wanted)), tuple(map(_quoted, unwanted))))


@functools.lru_cache(maxsize=4096)
def has_strings(shape: String) -> bool:
    """False only when the shape is certainly empty."""
    if shape.values is not None or not (shape.patterns or shape.without):
        return shape.high != 0 or "" not in shape.unless
    spelled = string_grammar(shape)
    return spelled != NOTHING and has_text(write_lark({0: spelled}))


def _quoted(expr: Expr) -> Expr:
    return seq('"', json_escaped(expr), '"')


@functools.lru_cache(maxsize=4096)
def json_escaped(expr: Expr) -> Expr:
    """JSON-escape an expression.

    Each character gets only one encoding, so excluding an encoded string excludes the string
    itself.
    """
    match expr:
        case Literal(text):
            return Literal(json.dumps(text, ensure_ascii=False)[1:-1])
        case Chars(ranges):
            plain = chars([*chars(ranges, negated=True).ranges, *MUST_ESCAPE], negated=True)
            codes = (code for low, high in MUST_ESCAPE for code in range(low, high + 1))
            escapes = [
                json.dumps(chr(c))[1:-1] for c in codes if any(a <= c <= z for a, z in ranges)
            ]
            stems = dict.fromkeys(escape[:-1] for escape in escapes)
            lasts = {s: "".join(e[-1] for e in escapes if e[:-1] == s) for s in stems}
            spelled = [seq(stem, chars(points(last))) for stem, last in lasts.items()]
            return alt(plain if plain.ranges else NOTHING, *spelled)
        case Seq(parts):
            return seq(*map(json_escaped, parts))
        case Alt(parts):
            return alt(*map(json_escaped, parts))
        case Repeat(part, low, high):
            return repeat(json_escaped(part), low, high)
        case Intersection(parts, without):
            return Intersection(tuple(map(json_escaped, parts)), tuple(map(json_escaped, without)))
    raise TypeError(expr)
