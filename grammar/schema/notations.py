"""Builds a schema's grammar in the notations that some models have for a tool's arguments.

In both, a string is written as it is, up to a closing marker. So it can't hold that marker.
"""

from typing import Annotated, Literal

import msgspec

from .. import syntax
from ..markers import Markers
from ..regexes import parse_regex
from ..syntax import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Expr,
    Intersection,
    LazyLexeme,
    Lexeme,
    Unenforceable,
    alt,
    chars,
    descendants,
    lexeme,
    optional,
    points,
    repeat,
    seq,
)
from .builder import SchemaGrammarBuilder
from .shapes import TYPES, Boolean, Null, Object, Shape, String, Term

MAX_INTERSECTED = 64  # the greatest `maxLength` that is enforced by an intersection alone

Marker = Annotated[str, msgspec.Meta(min_length=1)]
TypeName = Literal["string", "number", "integer", "boolean", "null", "object", "array"]


class XmlNotation(msgspec.Struct, tag="xml", frozen=True):
    """Each argument is `key_start`, its key, `key_end`, its value, `pad`, `value_end` and `gap`."""

    key_start: Marker
    key_end: Marker
    pad: str
    value_end: Marker
    gap: str
    python_words: bool
    # The types that the parser tries for each key's value, before it settles for a string. The
    # entry "" is for keys that are not listed.
    types: dict[str, tuple[TypeName, ...]]


class BareKeysNotation(msgspec.Struct, tag="bare_keys", frozen=True):
    """JSON without whitespace, whose keys have no quotes and whose strings have `quote`.

    Keys come in alphabetical order, as Gemma's template writes them and its model learnt them.
    """

    quote: Marker


Notation = XmlNotation | BareKeysNotation

# The strings that a parser would read as a value of each type.
_LOOKALIKES = {
    "null": "null|None",
    "boolean": "[tT]rue|[fF]alse",
    "integer": r"-?(0|[1-9]\d*)",
    "number": r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?",
    "object": r"(?s)\{.*",
    "array": r"(?s)\[.*",
}
_ANY_TYPE = ("string", "number", "boolean", "null", "object", "array")
_PYTHON_WORDS: dict[Shape, str] = {Null(): "None", Boolean(True): "True", Boolean(False): "False"}


class XmlGrammarBuilder(SchemaGrammarBuilder):
    """Builds only the outermost object. Its values other than strings come from `json`."""

    def __init__(self, json: SchemaGrammarBuilder, markers: Markers, notation: XmlNotation) -> None:
        super().__init__(json.rules, json.solver, compact=True, any_order=json.any_order)
        self._json, self._markers, self._notation = json, markers, notation
        self._punctuation = dict.fromkeys("{},", EMPTY)

    def _shape(self, shape: Shape, nested: bool = True) -> Expr:
        return super()._shape(shape) if isinstance(shape, Object) else NOTHING

    def _member(self, keys: String, term: Term) -> Expr:
        notation, marker = self._notation, self._markers.marker
        names = keys.values or ()
        if any(char in name for name in names for char in '\n<>"'):
            raise Unenforceable(f"the model's XML can't have the key {names[0][:80]!r}")
        groups = [keys]
        if not names:  # the parser's table may list keys that this case of the schema doesn't
            listed = tuple(key for key in notation.types if key and key in keys)
            others = keys.intersect(String(unless=listed))
            groups = [*(String((key,)) for key in listed), *filter(None, [others])]
        members = []
        for group in groups:
            types = notation.types.get((group.values or [""])[0]) or notation.types.get("")
            value = self._typed_value(term, types or _ANY_TYPE)
            key = _key(group, '\n<>"', "")
            members.append(seq(marker(notation.key_start), key, marker(notation.key_end), value))
        return seq(alt(*members), marker(notation.gap))

    def _typed_value(self, term: Term, types: tuple[str, ...]) -> Expr:
        """A value and its closing tag, such that a parser with these `types` reads it rightly."""
        notation, solver = self._notation, self.solver
        closing = self._markers, notation.pad, notation.value_end

        def build() -> Expr:
            allowed = [shape for name in types for shape in TYPES[name]]
            shapes = solver.intersect(solver.shapes(term), allowed)
            # A string may look like another type only if all values of that type are valid.
            others = [name for name in types if name != "string"]
            partial = [name for name in others if not set(TYPES[name]) <= set(shapes)]
            misread = String(without=tuple(parse_regex(_LOOKALIKES[name]) for name in partial))
            strings = solver.intersect(shapes, [misread])
            if String() in strings:  # free text then spells the other values too
                shapes = []
            texts = (_raw_string(s, *closing) for s in strings if isinstance(s, String))
            values = [self._json.shape(shape) for shape in shapes if not isinstance(shape, String)]
            if notation.python_words:
                values += [_word(shape) for shape in shapes if shape in _PYTHON_WORDS]
            return alt(*texts, *(_closed(value, *closing) for value in values))

        return self._deferred_rule((term, types), build, self._pointer)


class BareKeysGrammarBuilder(SchemaGrammarBuilder):
    def __init__(
        self, json: SchemaGrammarBuilder, markers: Markers, notation: BareKeysNotation
    ) -> None:
        super().__init__(json.rules, json.solver, compact=True, any_order=json.any_order)
        self._markers, self._quote = markers, notation.quote

    def _shape(self, shape: Shape, nested: bool = True) -> Expr:
        if isinstance(shape, String):
            quoted = _raw_string(shape, self._markers, "", self._quote)
            return self._shared(seq(self._markers.marker(self._quote), quoted))
        return alt(super()._shape(shape), _word(shape) if shape == Null() else NOTHING)

    def _object(self, shape: Object) -> Expr:
        ordered = sorted(shape.properties, key=lambda item: item[0].lower())
        return super()._object(msgspec.structs.replace(shape, properties=tuple(ordered)))

    def _member(self, keys: String, term: Term) -> Expr:
        if self.solver.is_empty(term):
            return NOTHING
        key = _key(keys, ':,{}[]<"', " \t\r\n")
        if key == NOTHING:
            key = self._shape(keys)
        return seq(key, self._punctuation[":"], self._value(term))


def _word(shape: Shape) -> Expr:
    return Lexeme(syntax.Literal(_PYTHON_WORDS[shape]))


def _raw_string(shape: String, markers: Markers, pad: str, end: str) -> Expr:
    """An unescaped string, and then `pad` and `end`."""
    if shape == String():
        return markers.text_until(pad + end, (end,))
    if shape.values is not None:
        body = alt(*(syntax.Literal(value) for value in shape.values if end not in value))
        return _closed(lexeme(body), markers, pad, end)
    body = _matching(shape, ANY_TEXT)
    if not all(may_hold(body, char) for char in end):
        return _closed(lexeme(body), markers, pad, end)
    body = _matching(shape, ANY_TEXT, seq(ANY_TEXT, end, ANY_TEXT))
    if (shape.high or 0) <= MAX_INTERSECTED:
        return _closed(lexeme(body), markers, pad, end)
    # llguidance would search that intersection to the depth of its count, and give up.
    if shape == String(low=shape.low, high=shape.high):
        spelled = _long_text(shape.low, shape.high or 0, pad, end)
    else:
        plain = repeat(chars(points(end[0]), negated=True))
        spelled = lexeme(seq(_matching(shape, plain), pad + end))
    return alt(spelled, _before_token(body, markers, pad, end))


def _long_text(low: int, high: int, pad: str, end: str) -> Expr:
    """A text of this length and its closing text, with an intersection only over its start."""
    head, size = EMPTY, 0
    if low:  # the closing text may not begin within this part
        size = min(low + len(pad + end), high)
        starts = [text[: n + 1] for text in (end, pad + end) for n in range(len(text))]
        unwanted = seq(ANY_TEXT, end, ANY_TEXT), seq(ANY_TEXT, alt(*map(syntax.Literal, starts)))
        head = Intersection((repeat(ANY_CHAR, low, size),), unwanted)
    return LazyLexeme(seq(head, repeat(ANY_CHAR, 0, high - size), optional(seq(pad)), end))


def _closed(value: Expr, markers: Markers, pad: str, end: str) -> Expr:
    """A value, `pad` and `end`. A lexeme is joined to them, or a greedy lexer could overrun it."""
    if not isinstance(value, Lexeme | syntax.Literal):
        return seq(value, markers.marker(pad + end))
    body = value.part if isinstance(value, Lexeme) else value
    return alt(lexeme(seq(body, pad + end)), _before_token(body, markers, pad, end))


def _before_token(body: Expr, markers: Markers, pad: str, end: str) -> Expr:
    """The same where `end` is a special token, which a lexeme can't hold."""
    closing = markers.marker(end)
    return NOTHING if closing == syntax.Literal(end) else seq(lexeme(seq(body, pad)), closing)


def _matching(shape: String, default: Expr, *unwanted: Expr) -> Expr:
    """The strings of a shape that lists no values, within `default` if it has no other bound."""
    wanted = list(shape.patterns)
    if shape.low or shape.high is not None:
        wanted.append(repeat(ANY_CHAR, shape.low, shape.high))
    if default != ANY_TEXT or not wanted:
        wanted.append(default)
    unless = [alt(*map(syntax.Literal, shape.unless))] if shape.unless else []
    without = (*shape.without, *unless, *unwanted)
    return Intersection(tuple(wanted), without) if without or len(wanted) > 1 else wanted[0]


def may_hold(expr: Expr, char: str) -> bool:
    return any(
        (isinstance(part, syntax.Literal) and char in part.text)
        or (isinstance(part, Chars) and any(a <= ord(char) <= z for a, z in part.ranges))
        for part in descendants(expr)
    )


def _key(keys: String, never: str, not_first: str) -> Expr:
    """A key without quotes, which lacks the characters of `never`."""
    if keys.values is not None:
        bare = [k for k in keys.values if k and k[0] not in not_first and not set(k) & set(never)]
        return Lexeme(alt(*map(syntax.Literal, bare))) if bare else NOTHING
    rest = repeat(chars(points(never), negated=True))
    if keys != String(unless=keys.unless):
        first = chars(points(never + not_first), negated=True)
        return Lexeme(_matching(keys, seq(first, rest)))

    def other_than(names: list[str], banned: str) -> Expr:
        """Leave the trie of the names at some character, since XGrammar can't negate."""
        firsts = sorted({name[0] for name in names if name} - set(banned))
        branches = [seq(chars(points(banned + "".join(firsts)), negated=True), rest)]
        for first in firsts:
            rests = [name[1:] for name in names if name[:1] == first]
            branches.append(seq(first, other_than(rests, never)))
        return alt(*branches, NOTHING if "" in names else EMPTY)

    return Lexeme(other_than(["", *keys.unless], never + not_first))
