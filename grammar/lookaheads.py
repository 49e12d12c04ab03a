"""Replaces a regex's lookaheads by intersections, which llguidance can enforce.

`a(?=b)c` matches `a`, and then a text that matches `c` and starts with `b`. So everything after a
lookahead, up to the end of the text, goes into its intersection.
"""

import math

from .syntax import (
    EMPTY,
    Alt,
    Expr,
    Intersection,
    Repeat,
    Seq,
    Unenforceable,
    alt,
    descendants,
    seq,
)

# What follows an optional lookahead is written twice, so a series of them grows exponentially.
MAX_COPIES = 256


class Lookahead(Expr, frozen=True):
    """The rest of the text must match `condition` or, if `negated`, must not."""

    condition: Expr
    negated: bool


def has_lookahead(expr: Expr) -> bool:
    return any(isinstance(part, Lookahead) for part in descendants(expr))


def without_lookaheads(expr: Expr) -> Expr:
    """`expr` must stand for the whole text."""
    if not has_lookahead(expr):
        return expr
    if _copies(expr) > MAX_COPIES:
        raise Unenforceable("has a lookahead in a long repeat, or in too many alternatives")
    return _followed_by(expr, EMPTY)


def _followed_by(expr: Expr, rest: Expr) -> Expr:
    match expr:
        case Lookahead(condition, negated):
            wanted, unwanted = ((), (condition,)) if negated else ((condition,), ())
            if isinstance(rest, Intersection):
                return Intersection(rest.parts + wanted, rest.without + unwanted)
            return Intersection((rest, *wanted), unwanted)
        case _ if not has_lookahead(expr):
            return seq(expr, rest)
        case Seq(parts):
            for part in reversed(parts):
                rest = _followed_by(part, rest)
        case Alt(parts):
            plain = alt(*(part for part in parts if not has_lookahead(part)))
            others = (_followed_by(part, rest) for part in parts if has_lookahead(part))
            return alt(seq(plain, rest), *others)
        case Repeat(part, low, int(high)):
            after = rest
            for _ in range(high - low):
                rest = alt(after, _followed_by(part, rest))
            for _ in range(low):
                rest = _followed_by(part, rest)
    return rest


def _copies(expr: Expr) -> float:
    """An upper bound on how often `_followed_by` writes what follows `expr`."""
    match expr:
        case _ if not has_lookahead(expr):
            return 1
        case Seq(parts):
            return math.prod(map(_copies, parts))
        case Alt(parts):
            return 1 + sum(_copies(part) for part in parts if has_lookahead(part))
        case Repeat(part, _, high):
            copies = min(_copies(part), MAX_COPIES + 1)
            return math.inf if high is None or high > 64 else (high + 1) * copies**high
    return 1
