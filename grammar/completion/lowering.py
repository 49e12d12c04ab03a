"""Lowers the common grammar to nodes over bytes, and measures it. A compiler process does this."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

import msgspec

from ...protocol.errors import RequestError
from ...protocol.grammars import CompletionSource
from ..regexes import parse_regex
from ..schema.numbers import number_grammar
from ..schema.shapes import Bound, Number
from ..syntax import (
    ANY_CHAR,
    ANY_TEXT,
    MAX_INDENT,
    Alt,
    AnyOrder,
    Chars,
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
    alt,
    repeat,
    seq,
)
from ..vocabulary import Vocabulary
from .automaton import Automaton
from .costs import CompletionCosts, run
from .nodes import (
    MAX_TEXT_BYTES,
    AltNode,
    AnyNode,
    AnyOrderNode,
    ChoiceNode,
    ClassNode,
    IntersectionNode,
    MultipleNode,
    Nodes,
    RepeatNode,
    SeqNode,
    TextNode,
)

Ranges = tuple[tuple[int, int], ...]

_PLAIN, _HEX = r'[^"\\\x00-\x1f]', "[0-9a-fA-F]"
_CHAR = parse_regex(
    rf'{_PLAIN}|\\(["\\/bfnrt]|u(([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
_KEY_CHAR = parse_regex(rf'{_PLAIN}|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])')
_MINUS_ZERO = parse_regex(r"-0(\.0+)?")  # llguidance has none in a range
_SPACE = parse_regex(rf"( |\n[ \t]{{0,{MAX_INDENT}}})?")
# For each length of a UTF-8 character: its code points, and the high bits of its first byte.
_UTF8 = ((0, 0x7F, 0), (0x80, 0x7FF, 0xC0), (0x800, 0xFFFF, 0xE0), (0x10000, 0x10FFFF, 0xF0))


class _AnyBytes(Expr, frozen=True):
    """Any bytes, valid UTF-8 or not, as in XGrammar's free text."""


def completion_source(
    rules: dict[int, Expr], vocabulary: Vocabulary, engine: str, prefill: str
) -> CompletionSource:
    """The first of `rules` is the start rule. They are as `engine` was given them."""
    nodes = _Lowering(rules, vocabulary, engine).nodes
    order, automaton, changed = _children_first(nodes), Automaton(nodes), True
    while changed:  # once, and again as long as a recursive rule gets shorter
        changed = False
        for index in order:
            text = automaton.item_completion((index, 0), afresh=True)
            changed |= text != nodes[index].shortest
            nodes[index].shortest = text
    packed = msgspec.msgpack.encode(nodes)
    costs = CompletionCosts(packed, vocabulary)
    tokens = run(costs.tokens_to_end(costs.automaton.follow(costs.start, prefill.encode())))
    if tokens > MAX_TEXT_BYTES:
        raise RequestError(
            f"`complete_within_budget` found no valid reply of up to {MAX_TEXT_BYTES} bytes",
            "complete_within_budget",
        )
    return CompletionSource(packed, prefill.encode(), tokens + 1, *_reserves(nodes, order))


def _children_first(nodes: Nodes) -> list[int]:
    """The nodes in depth-first post-order. Only a recursive reference points forward."""
    order, seen, path = [], {0}, [(0, iter(nodes[0].children()))]
    while path:
        child = next((child for child in path[-1][1] if child not in seen), None)
        if child is None:
            order.append(path.pop()[0])
        else:
            seen.add(child)
            path.append((child, iter(nodes[child].children())))
    return order


def _reserves(nodes: Nodes, order: list[int]) -> tuple[int, int]:
    """How long a completion can get without recursion, and how much each recursion can add."""
    lengths = [len(node.shortest or b"") for node in nodes]
    reserves: dict[int, int] = {}
    recursive: set[int] = set()
    for index in order:
        node, children = nodes[index], nodes[index].children()
        recursive.update(child for child in children if child not in reserves)
        reserves[index] = node.reserve(
            [lengths[child] for child in children],
            [reserves.get(child, lengths[child]) for child in children],
        )
    return min(reserves[0], 2**31), min(max(map(reserves.__getitem__, recursive), default=0), 2**31)


class _Lowering:
    def __init__(self, rules: dict[int, Expr], vocabulary: Vocabulary, engine: str) -> None:
        self._vocabulary = vocabulary
        self._for_xgrammar = engine == "xgrammar"
        self._rules = {rule: index for index, rule in enumerate(rules)}
        self._lower = functools.cache(self._lower_uncached)
        self._utf8 = functools.cache(self._utf8_uncached)
        self.nodes: Nodes = [AltNode([]) for _ in rules]
        for index, body in enumerate(rules.values()):
            self.nodes[index] = AltNode([self._lower(body)])

    def _add(self, node: AnyNode) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _lower_uncached(self, expr: Expr) -> int:
        lower, add = self._lower, self._add
        match expr:
            case Literal(text):
                return add(TextNode(text.encode()) if text else SeqNode([]))
            case Token(token_id):  # wherever a grammar allows one, it also allows its name
                return add(TextNode(self._vocabulary.spelled[token_id]))
            case Chars(ranges):
                parts_by_length = [
                    self._utf8(some, tail, lead)
                    for tail, (low, high, lead) in enumerate(_UTF8)
                    if (some := _clipped(ranges, low, high))
                ]
                return add(AltNode(parts_by_length))
            case _AnyBytes():
                return add(RepeatNode(add(ClassNode(bytes(range(256)))), 0, None))
            case Ref(rule):
                return self._rules[rule]
            case Seq(parts):
                return add(SeqNode(list(map(lower, parts))))
            case Alt(parts):
                texts = sorted({part.text.encode() for part in parts if isinstance(part, Literal)})
                rest = [lower(part) for part in parts if not isinstance(part, Literal)]
                return add(AltNode([*rest, add(ChoiceNode(texts))] if texts else rest))
            case Repeat(part, low, high):
                return add(RepeatNode(lower(part), low, high) if high != 0 else SeqNode([]))
            case Intersection(parts, without):
                return add(IntersectionNode(list(map(lower, parts)), list(map(lower, without))))
            case AnyOrder(members, required, extra, separator, low, high, in_order):
                listed, others = list(map(lower, members)), (lower(extra), lower(separator))
                return add(AnyOrderNode(listed, required, *others, low, high, in_order))
            case JsonMultiple(schema):
                return self._multiple(json.loads(schema, parse_float=Fraction, parse_int=Fraction))
        return lower(self._expanded(expr))

    def _expanded(self, expr: Expr) -> Expr:
        """Spell out what the engines have shorthands for."""
        match expr:
            case Lexeme(part):
                return part
            case LazyLexeme(part):
                return Intersection((part,), (seq(part, ANY_CHAR, ANY_TEXT),))
            case JsonString(unless=names) if names:
                return seq('"', self._other_key(names), '"')
            case JsonString(low, high):
                return seq('"', repeat(_CHAR, low, high), '"')
            case JsonPunctuation(":"):
                return parse_regex(": ?")
            case JsonPunctuation(mark):
                return seq(_SPACE, mark) if mark in "]}" else seq(mark, _SPACE)
            case FreeText(excludes, tail):
                unwanted = seq(_AnyBytes(), alt(*map(Literal, excludes)), _AnyBytes())
                text = _AnyBytes() if self._for_xgrammar else ANY_TEXT
                return seq(Intersection((text,), (unwanted,)), tail)
        raise TypeError(expr)

    def _other_key(self, names: tuple[str, ...]) -> Expr:
        """XGrammar allows any escape once a key has parted from all the names."""

        def none_of(texts: Iterable[str]) -> Expr:
            spelled = (Literal(json.dumps(text, ensure_ascii=False)[1:-1]) for text in texts)
            return Intersection((repeat(_KEY_CHAR),), (alt(*spelled),))

        if not self._for_xgrammar:
            return none_of(names)
        parted = none_of(name[:size] for name in names for size in range(len(name) + 1))
        return alt(none_of(names), seq(parted, repeat(_CHAR)))

    def _multiple(self, schema: dict[str, Fraction]) -> int:
        step, places = schema["multipleOf"], 0
        while (step * 10**places).denominator > 1:
            places += 1
        low, high = (
            Bound(schema[key]) if key in schema else None for key in ("minimum", "maximum")
        )
        syntax = number_grammar(Number(low, high, None if places else Fraction(1)))
        multiple = self._add(MultipleNode(int(step * 10**places), places))
        without = [self._lower(_MINUS_ZERO)] if low or high else []
        return self._add(IntersectionNode([self._lower(syntax), multiple], without))

    def _utf8_uncached(self, ranges: Ranges, tail: int, lead: int) -> int:
        """A byte with the high bits of `lead`, and `tail` more, that spell one of `ranges`."""
        size = 64**tail
        by_rest = defaultdict[Ranges, bytearray](bytearray)
        for digit in range(ranges[0][0] // size, ranges[-1][1] // size + 1):
            first = digit * size
            if some := _clipped(ranges, first, first + size - 1):
                by_rest[tuple((a - first, z - first) for a, z in some)].append(lead | digit)
        parts = []
        for rest, members in by_rest.items():
            byte = self._add(ClassNode(bytes(members)))
            parts.append(
                self._add(SeqNode([byte, self._utf8(rest, tail - 1, 0x80)])) if tail else byte
            )
        return parts[0] if len(parts) == 1 else self._add(AltNode(parts))


def _clipped(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(a, low), min(z, high)) for a, z in ranges if a <= high and z >= low)
