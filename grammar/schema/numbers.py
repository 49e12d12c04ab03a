"""Builds the grammar of the JSON numbers in a `Number` shape."""

import json
import math
from decimal import Decimal, localcontext
from fractions import Fraction

from ..regexes import parse_regex
from ..syntax import (
    EMPTY,
    NOTHING,
    Chars,
    Expr,
    Intersection,
    JsonMultiple,
    Lexeme,
    Literal,
    alt,
    optional,
    repeat,
    seq,
)
from .document import refusal
from .shapes import Bound, Number
from .solver import TooComplex

PLACES = 40  # bounds are rounded inwards to this many digits on each side of the point
MAX_LISTED = 200  # up to this many multiples are listed as alternatives
MAX_DIVISOR = 20_000  # llguidance's compile time grows with it
DIGIT = Chars(((0x30, 0x39),))
DIGITS = repeat(DIGIT)
ANY_NUMBER = parse_regex(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?[0-2]?\d?\d)?")
# Few enough digits that no parser rounds it to a whole number.
NOT_WHOLE = parse_regex(r"-?\d{1,9}\.\d{0,4}[1-9]\d*")
ROUNDS_UP = parse_regex(r"-?\d*\.9{6}\d*")
TINY = parse_regex(r"[1-9](\.\d+)?[eE]-(0?[1-9]|[1-9]\d)")  # above 0 and below 1
SCIENTIFIC = parse_regex(r"[1-9](\.\d+)?[eE][+-]?\d?\d")


def number_grammar(shape: Number) -> Expr:
    low, high, step = shape.low, shape.high, shape.step
    whole = step is not None and step.denominator == 1
    if low and high and low.value == high.value:
        return Lexeme(_constant(low.value, whole))
    if step in (None, 1):
        grammar = ANY_NUMBER if shape == Number() else _between(shape, whole)
        if shape.fractional:
            grammar = Intersection((grammar, NOT_WHOLE), (ROUNDS_UP,))
        return NOTHING if grammar == NOTHING else Lexeme(grammar)
    assert step is not None
    if (values := listed_numbers(shape, MAX_LISTED)) is not None:
        return Lexeme(alt(*(_constant(value, whole) for value in values)))
    if step.numerator == 1 and (decimals := _decimals_of(step, shape.fractional)) is not None:
        grammar = seq(optional(Literal("-")), _integers(0, None), decimals)
        return Lexeme(Intersection((grammar, _between(shape, False))) if low or high else grammar)
    digits = _decimal(step).replace(".", "")
    if int(digits) > MAX_DIVISOR or len(digits) > 9 or shape.fractional:
        raise refusal(
            shape.step_at, f"it has too many multiples, and digits beyond {MAX_DIVISOR:,}"
        )
    number = int if whole else float
    schema = {"type": "integer" if whole else "number", "multipleOf": number(step)}
    schema |= {
        k: number(bound.value) for k, bound in (("minimum", low), ("maximum", high)) if bound
    }
    return JsonMultiple(json.dumps(schema))


def _decimals_of(step: Fraction, fractional: bool) -> Expr | None:
    """The fractional digits of the multiples of `step`, which divides 1. None if too many."""
    if step.denominator <= MAX_LISTED:
        multiples = (index * step for index in range(1, step.denominator))
        digits = alt(*(Literal(_decimal(value)[2:]) for value in multiples))
        return seq(".", digits) if fractional else optional(seq(".", alt(digits, Literal("0"))))
    if str(step.denominator).rstrip("0") == "1" and not fractional:
        return optional(seq(".", repeat(DIGIT, 1, len(str(step.denominator)) - 1)))
    return None


def listed_numbers(shape: Number, most: int) -> list[Fraction] | None:
    """All the shape's values, unless there are more than `most`."""
    if not (shape.low and shape.high):
        return None
    first, span = shape.low.value, shape.high.value - shape.low.value
    if not span:
        return [first]
    if not shape.step or span / shape.step >= most:
        return None
    values = (first + index * shape.step for index in range(int(span / shape.step) + 1))
    return [value for value in values if value.denominator > 1 or not shape.fractional]


def _constant(value: Fraction, whole: bool) -> Expr:
    plain = Literal(_decimal(value))
    return plain if whole or abs(value) > 2**53 else alt(plain, Literal(repr(float(value))))


def _decimal(value: Fraction) -> str:
    with localcontext(prec=1000):
        return format(Decimal(value.numerator) / value.denominator, "f")


def _between(shape: Number, whole: bool) -> Expr:
    low, high = _closed(shape.low, 1), _closed(shape.high, -1)
    sides = []
    for sign, start, end in (("", low, high), ("-", high and -high, low and -low)):
        least = max(start or Fraction(0), Fraction(1 if whole and sign else 0))
        if end is not None and end < least:
            continue
        forms = [_magnitudes(least, end, whole)]
        near = shape.high if sign else shape.low
        if not whole and (near is None or (-near.value if sign else near.value) <= 0):
            forms.append(SCIENTIFIC if end is None else TINY if end >= 1 else NOTHING)
        sides.append(seq(sign, alt(*forms)))
    return alt(*sides)


def _closed(bound: Bound | None, inward: int) -> Fraction | None:
    """Make a bound inclusive. An exclusive one moves to the next float, since parsers round."""
    if bound is None:
        return None
    scale = 10**PLACES
    if bound.value * inward >= scale:
        raise TooComplex
    value = Fraction(min(max(bound.value, -scale), scale))
    if bound.open:
        value = Fraction(repr(math.nextafter(float(value), inward * math.inf)))
    return Fraction(inward * math.ceil(inward * value * scale), scale)


def _magnitudes(low: Fraction, high: Fraction | None, whole: bool) -> Expr:
    first, last = int(low), None if high is None else int(high)
    if whole:
        return _integers(first, last)
    low_digits = _decimal(low).partition(".")[2]
    high_digits = None if high is None else _decimal(high).partition(".")[2]
    if first == last:
        return seq(str(first), _fraction(low_digits, high_digits))
    inner = _integers(first + bool(low_digits), None if last is None else last - 1)
    return alt(
        seq(str(first), _fraction(low_digits, None)) if low_digits else NOTHING,
        seq(inner, _fraction("", None)),
        NOTHING if last is None else seq(str(last), _fraction("", high_digits)),
    )


def _integers(low: int, high: int | None) -> Expr:
    widths = []
    for width in range(len(str(low)), len(str(low if high is None else high)) + 1):
        first = max(low, 10 ** (width - 1) if width > 1 else 0)
        last = 10**width - 1 if high is None else min(high, 10**width - 1)
        widths.append(_same_width(str(first), str(last)) if first <= last else NOTHING)
    longer = seq(_digit(1, 9), repeat(DIGIT, len(str(low)))) if high is None else NOTHING
    return alt(*widths, longer)


def _same_width(low: str, high: str) -> Expr:
    first, last, width = int(low[0]), int(high[0]), len(low) - 1
    if low[1:] == "0" * width and high[1:] == "9" * width:
        return seq(_digit(first, last), repeat(DIGIT, width, width))
    if first == last:
        return seq(low[0], _same_width(low[1:], high[1:]))
    return alt(
        seq(low[0], _same_width(low[1:], "9" * width)),
        seq(_digit(first + 1, last - 1), repeat(DIGIT, width, width)),
        seq(high[0], _same_width("0" * width, high[1:])),
    )


def _fraction(low: str, high: str | None) -> Expr:
    """A point and the digits from 0.`low` to 0.`high`. It is optional if the range includes 0."""
    return alt(NOTHING if low else EMPTY, seq(".", _decimals(low, high)))


def _decimals(low: str, high: str | None) -> Expr:
    def rest(low: str, high: str | None) -> Expr:
        return _decimals(low, high) if low else optional(_decimals(low, high))

    if not low and not high:
        return repeat(DIGIT if high is None else Literal("0"), 1)
    first, last = int(low[:1] or 0), 10 if high is None else int(high[:1] or 0)
    if high is not None and first == last:
        return seq(str(first), rest(low[1:], high[1:]))
    return alt(
        seq(str(first), rest(low[1:], None)),
        seq(_digit(first + 1, last - 1), DIGITS),
        NOTHING if high is None else seq(str(last), rest("", high[1:])),
    )


def _digit(low: int, high: int) -> Expr:
    return Chars(((0x30 + low, 0x30 + high),)) if low <= high else NOTHING
