"""Gemma 4: `call:f{…}`, in a JSON whose keys are bare and whose strings are never escaped."""

import json
import re
from typing import Any

from . import tags
from .calls import BARE_NAME, Json, ToolFormat, last_user_index, with_object_arguments
from .parameter_types import ANY_TYPE, Types, json_string, scalar_json
from .reader import Parsing, Sink, TextReader
from .reply import CallWriter
from .tags import Tag
from .thinking import ThinkFormat

QUOTE = '<|"|>'

_KEY = re.compile(r'[^:,{}\[\]<"]*')
_WORD = re.compile(r"[^,}\]<]*")


class GemmaCalls(ToolFormat, frozen=True):
    needs_types = True

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.closing, QUOTE)

    def fit_history(self, messages: list[Json]) -> list[Json]:
        """Move the text beside this turn's calls into the thinking.

        The template would write it after their results, and then end the model's turn.
        """
        last_user = last_user_index(messages)
        return [
            _with_text_as_thinking(m)
            if i > last_user and m.get("tool_calls") and m["content"]
            else m
            for i, m in enumerate(map(with_object_arguments, messages))
        ]

    def write_call(self, name: str, arguments: Any) -> str:
        return f"call:{name}{_write(arguments)}"

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        return tags.enclosed(f"call:{name}", arguments)

    def notation(self, types: dict[str, Types]) -> Json:
        return {"type": "bare_keys", "quote": QUOTE}

    def read_call(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        """Stream the arguments as JSON. A stack, not recursion, keeps deep values cheap."""
        reader, emit = out.reader, out.add_arguments
        if not (yield from reader.accept("call:")):
            return False
        name = (yield from reader.read_while(BARE_NAME)).strip()
        if not (name and (yield from reader.accept("{"))):
            return False
        out.open_call(name)
        emit("{")
        brackets, first = ["}"], True
        while brackets:
            separated = first or (yield from reader.accept(","))
            if (yield from reader.accept(brackets[-1])):
                emit(brackets.pop())
                first = False
                continue
            key = (yield from _read_key(reader)) if separated and brackets[-1] == "}" else ""
            if key is None or not separated:
                return False
            emit(("" if first else ", ") + (f"{json_string(key)}: " if brackets[-1] == "}" else ""))
            first = False
            for opener, closer in ("{}", "[]"):
                if not first and (first := (yield from reader.accept(opener))):
                    emit(opener)
                    brackets.append(closer)
            if not first:
                # A grammar has already given each value its type.
                typed = len(brackets) == 1 and not out.constraint
                if not (
                    yield from _read_scalar(reader, emit, out.types_of(key) if typed else ANY_TYPE)
                ):
                    return False
        return True


def _with_text_as_thinking(message: Json) -> Json:
    thinking = "\n".join(filter(None, [message.get("reasoning"), message["content"]]))
    return message | {"content": "", "reasoning": thinking, "reasoning_content": thinking}


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def _read_quoted(reader: TextReader, sink: Sink) -> Parsing[bool]:
    """Read the rest of a string, from after its opening quote."""
    yield from reader.emit_until((QUOTE,), sink)
    return (yield from reader.accept(QUOTE))


def _read_key(reader: TextReader) -> Parsing[str | None]:
    key: str | None
    yield from reader.skip_space()
    start = reader.position
    if (yield from reader.accept(QUOTE)):
        pieces: list[str] = []
        yield from _read_quoted(reader, pieces.append)
        key = "".join(pieces)
    elif (yield from reader.peek('"')):
        key = yield from reader.read_string()
    else:
        key = yield from reader.read_while(_KEY)
    if key is not None and (yield from reader.accept(":")):
        return key
    reader.seek(start)
    return None


def _read_scalar(reader: TextReader, emit: Sink, types: Types) -> Parsing[bool]:
    """The schema's types mend a string that lacks its quotes, and a number that has some."""
    yield from reader.skip_space()
    if (yield from reader.peek('"')):
        return (yield from reader.emit_json(emit))
    if not (yield from reader.accept(QUOTE)):
        word = (yield from reader.read_while(_WORD)).strip()
        if word:
            emit(scalar_json(word, types if "string" in types else ANY_TYPE) or json_string(word))
        return bool(word)
    if "string" not in types:
        pieces: list[str] = []
        closed = yield from _read_quoted(reader, pieces.append)
        emit(scalar_json(text := "".join(pieces), types) or json_string(text))
        return closed
    emit('"')
    if closed := (yield from _read_quoted(reader, lambda text: emit(json_string(text)[1:-1]))):
        emit('"')
    return closed


GEMMA4 = GemmaCalls(
    name="gemma4",
    marker="<|tool_call>",
    closing="<tool_call|>",
    between_blocks="",
    thinking="gemma4",
)
GEMMA4_THINKING = ThinkFormat(
    name="gemma4", start="<|channel>", label="thought\n", pad="\n", end="<channel|>", always=True
)
