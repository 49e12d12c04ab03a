"""Parses structural tags into the common grammar, in the old form (`structures`) and the new."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from ..protocol.errors import RequestError
from .markers import Markers
from .regexes import parse_regex
from .schema.notations import Marker, Notation
from .syntax import (
    EMPTY,
    NOTHING,
    Expr,
    FreeText,
    Rules,
    alt,
    lexeme,
    optional,
    repeat,
    seq,
)
from .tool_input import ToolInput

Count = Annotated[int, msgspec.Meta(ge=0, le=100_000)]
# A format that is validated only when it is reached, so that errors have its pointer.
Raw = dict[str, Any]
# The terminators of a part: one of these strings follows it, and is included in the part's
# expression. "" stands for the end of the output. None means that something else follows.
Terminators = tuple[str, ...] | None
END_OF_OUTPUT: Terminators = ("",)


class _TagFormat(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _Const(_TagFormat, tag="const_string"):
    value: str


class SchemaPart(_TagFormat, tag="json_schema"):
    json_schema: Raw | bool
    style: Annotated[str, msgspec.Meta(pattern="^json$")] = "json"
    # The rest is for the tags that the front builds from a request's tools.
    x_tool: str | None = None  # the tool whose parameters these are; "" for the response format
    x_lenient: bool = False  # leave out the keywords that can't be enforced
    x_notation: Notation | None = None  # how the arguments are written, unless as JSON
    x_input: ToolInput | None = None  # in place of the schema: the grammar of the argument `input`


class _Regex(_TagFormat, tag="regex"):
    pattern: str


class _GrammarFormat(_TagFormat, tag="grammar"):
    grammar: str


class _AnyText(_TagFormat, tag="any_text"):
    excludes: list[Marker] = []


class _SequenceFormat(_TagFormat, tag="sequence"):
    elements: list[Raw]


class _Or(_TagFormat, tag="or"):
    elements: list[Raw]


class _RepeatFormat(_TagFormat, tag="repeat"):
    content: Raw
    min: Count
    max: Annotated[int, msgspec.Meta(ge=-1, le=100_000)]  # -1 for no limit


class _Tag(_TagFormat, tag="tag"):
    begin: str
    content: Raw
    end: str | Annotated[list[str], msgspec.Meta(min_length=1)]


class _Tags(_TagFormat, kw_only=True):
    tags: Annotated[list[_Tag], msgspec.Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags, tag="triggered_tags"):
    triggers: list[Marker]
    excludes: list[Marker] = []


class _Separated(_Tags, tag="tags_with_separator"):
    separator: str


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    schema: Raw | bool
    end: str


class _Root(msgspec.Struct, tag_field="type", tag="structural_tag", forbid_unknown_fields=True):
    format: Raw | None = None
    structures: list[_Structure] = []
    triggers: list[str] = []
    at_least_one: bool = False


Format = (
    _Const
    | SchemaPart
    | _Regex
    | _GrammarFormat
    | _AnyText
    | _SequenceFormat
    | _Or
    | _RepeatFormat
    | _Tag
    | _Triggered
) | _Separated
COUNTS = {"optional": (0, 1), "star": (0, -1), "plus": (1, -1)}


def tool_pointer(name: str) -> str:
    """Locate the schema of a `SchemaPart` within the request."""
    return f'tools["{name[:128]}"].parameters#' if name else "#"


def _read(raw: Any, kind: Any, pointer: str) -> Any:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid or unsupported structural tag at {pointer}: {error}") from None


def _format(raw: Raw, pointer: str) -> Format:
    if counts := COUNTS.get(str(raw.get("type"))):
        raw = raw | {"type": "repeat", "min": counts[0], "max": counts[1]}
    found: Format = _read(raw, Format, pointer)
    return found


class TagReader:
    def __init__(
        self,
        rules: Rules,
        markers: Markers,
        schema: Callable[[SchemaPart, str], Expr],
        grammar: Callable[[str], Expr],
    ) -> None:
        self._rules = rules
        self._marker, self._text_until = markers.marker, markers.text_until
        self._schema = schema
        self._grammar = grammar
        self._old_form = False

    def structural_tag(self, raw: Any) -> Expr:
        root: _Root = _read(raw, _Root, "#")
        if (root.format is None) == (not root.structures):
            raise RequestError("a structural tag takes either 'format' or 'structures'")
        if root.format is not None:
            return self._part(root.format, "#/format", END_OF_OUTPUT)
        self._old_form = True
        tags = [
            {
                "begin": s.begin,
                "content": {"type": "json_schema", "json_schema": s.schema},
                "end": s.end,
            }
            for s in root.structures
        ]
        shared = {"triggers": root.triggers, "at_least_one": root.at_least_one}
        return self._part({"type": "triggered_tags", "tags": tags, **shared}, "#", END_OF_OUTPUT)

    def _ends(self, ends: Terminators) -> Expr:
        return EMPTY if ends is None else alt(*map(self._marker, ends))

    def _free_text(self, excludes: tuple[str, ...], ends: Terminators) -> Expr:
        if ends is None:
            return FreeText(excludes, delimited=False)
        return alt(
            *(self._text_until(end, excludes) if end else FreeText(excludes) for end in ends)
        )

    def _part(self, raw: Raw, at: str, ends: Terminators) -> Expr:
        match part := _format(raw, at):
            case _Const(value):
                body = self._marker(value)
            case SchemaPart():
                old = at.replace("/tags/", "/structures/").removesuffix("content") + "schema"
                pointer = old if self._old_form else f"{at}/json_schema"
                if part.x_tool is not None:
                    pointer = tool_pointer(part.x_tool)
                body = self._schema(part, pointer)
            case _GrammarFormat(source):
                body = self._grammar(source)
            case _Regex(pattern):
                # The regex and its terminator form one lexeme, or a greedy lexer would swallow the
                # terminator.
                body = parse_regex(pattern)
                joined = [lexeme(seq(body, end)) for end in ends or ()]
                return alt(*joined, seq(lexeme(body), self._ends(ends)))
            case _AnyText(excludes):
                return self._free_text((*excludes, *filter(None, ends or ())), ends)
            case _SequenceFormat(elements):
                return self._sequence(elements, at, ends)
            case _Or(elements):
                return alt(
                    *(self._part(e, f"{at}/elements/{i}", ends) for i, e in enumerate(elements))
                )
            case _RepeatFormat(content, low, high):
                inner = self._rules.add(self._part(content, f"{at}/content", None))
                body = repeat(inner, low, None if high < 0 else high)
            case _Tag():
                body = seq(self._marker(part.begin), self._after_begin(part, at, ends))
            case _Separated(separator):
                tags = zip(part.tags, self._tag_bodies(part, at), strict=True)
                one = self._rules.add(alt(*(seq(self._marker(t.begin), rest) for t, rest in tags)))
                more = EMPTY if part.stop_after_first else repeat(seq(self._marker(separator), one))
                body = seq(one, more) if part.at_least_one else optional(seq(one, more))
            case _Triggered():
                return self._triggered(part, at, ends)
        return seq(body, self._ends(ends))

    def _sequence(self, elements: list[Raw], at: str, ends: Terminators) -> Expr:
        """A fixed string after an element is its terminator, and so ends any free text in it."""
        parts: list[Expr] = []
        for index, raw in reversed(list(enumerate(elements))):
            place = f"{at}/elements/{index}"
            match element := _format(raw, place):
                case _Const(value):
                    parts.append(self._ends(ends) if value else EMPTY)
                    ends = (value,) if value else ends
                case _Tag(begin) if begin:
                    parts += [self._ends(ends), self._after_begin(element, place, ends)]
                    ends = (begin,)
                case _:
                    parts.append(self._part(raw, place, ends))
                    ends = None
        return seq(self._ends(ends), *reversed(parts))

    def _after_begin(self, tag: _Tag, at: str, outer: Terminators) -> Expr:
        ends = (tag.end,) if isinstance(tag.end, str) else tuple(tag.end)
        if "" not in ends or outer == END_OF_OUTPUT:
            return self._part(tag.content, f"{at}/content", ends)
        return seq(self._part(tag.content, f"{at}/content", None), self._ends(ends))

    def _tag_bodies(self, part: _Tags, at: str) -> list[Expr]:
        bodies = (self._after_begin(t, f"{at}/tags/{i}", None) for i, t in enumerate(part.tags))
        return [self._rules.add(body) for body in bodies]

    def _triggered(self, part: _Triggered, at: str, ends: Terminators) -> Expr:
        excludes = (*part.triggers, *part.excludes, *filter(None, ends or ()))
        at_once, after_text = [], []
        for tag, rest in zip(part.tags, self._tag_bodies(part, at), strict=True):
            triggers = [trigger for trigger in part.triggers if tag.begin.startswith(trigger)]
            if len(triggers) != 1:
                begin = tag.begin[:80]
                raise RequestError(f"invalid structural tag at {at}: {begin!r} needs one trigger")
            opening = self._text_until(triggers[0], excludes, tag.begin[len(triggers[0]) :])
            at_once.append(seq(self._marker(tag.begin), rest))
            after_text.append(seq(opening, rest))
        first = alt(*at_once) if part.at_least_one else EMPTY
        if part.stop_after_first:
            none = NOTHING if part.at_least_one else self._free_text(excludes, ends)
            one = first if part.at_least_one else alt(*after_text)
            return alt(none, seq(one, self._ends(ends)))
        return seq(first, repeat(alt(*after_text)), self._free_text(excludes, ends))
