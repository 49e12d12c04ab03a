"""The streaming reasoning and tool-call parser: it splits text into thinking, calls and content.

The parser is a generator that yields when it needs more text. What it has emitted depends only on
the text so far, never on how that text was split into deltas. Text that turns out not to be a call
is emitted unchanged, as content.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ...protocol.sequences import Delta, Sequence, ToolCallDelta
from ..formats import THINK_FORMATS, TOOL_FORMATS, ThinkFormat, ToolFormat

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


class TextBuffer:
    """Text that has arrived and has not been emitted, with the parser's position in it."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def take(self) -> str:
        """Remove and return the text before the position."""
        taken, self.text, self.position = self.text[: self.position], self.text[self.position :], 0
        return taken

    def peek(self, literal: str) -> Parsing[bool]:
        """Return whether the literal comes next, without moving."""
        while True:
            ahead = self.text[self.position : self.position + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def skip_space(self) -> Parsing[None]:
        while True:
            self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.text) or self.ended:
                return
            yield

    def accept(self, literal: str, after_space: bool = True) -> Parsing[bool]:
        """Move past the literal if it comes next, and return whether it did."""
        start = self.position
        if after_space:
            yield from self.skip_space()
        found = yield from self.peek(literal)
        self.position = self.position + len(literal) if found else start
        return found

    def emit_until(self, marker: str | None, sink: Sink) -> Parsing[bool]:
        """Emit the text before the marker. Return False if the reply ends first."""
        while True:
            found = self.text.find(marker, self.position) if marker else -1
            self.position = len(self.text) if found < 0 else found
            if marker and found < 0 and not self.ended:
                # Hold back an ending that may be the start of the marker.
                sizes = range(len(marker) - 1, 0, -1) if marker[0] in self.text else ()
                self.position -= next((n for n in sizes if self.text.endswith(marker[:n])), 0)
            sink(self.take())
            if found >= 0 or self.ended:
                return found >= 0
            yield

    def skip_json(self, sink: Sink | None = None) -> Parsing[bool]:
        """Move past the JSON string or object that starts here, and emit it to `sink` if given."""
        depth, quoted = 0, False
        while True:
            resume, closed = len(self.text), False
            for mark in _JSON_STRUCTURE.finditer(self.text, self.position):
                if mark[0] == "\\" and not self.ended:  # the escaped character has yet to arrive
                    resume = mark.start()
                elif mark[0] == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += (mark[0] == "{") - (mark[0] == "}")
                if closed := depth == 0 and not quoted:
                    resume = mark.end()
                    break
            self.position = resume
            if sink:
                sink(self.take())
            if closed or self.ended:
                return closed
            yield

    def read_json(self, opener: str) -> Parsing[str | None]:
        """Return the text of the next JSON value, if it starts with `opener` and is valid."""
        yield from self.skip_space()
        start = self.position
        if not ((yield from self.peek(opener)) and (yield from self.skip_json())):
            return None
        try:
            json.loads(source := self.text[start : self.position])
        except (ValueError, RecursionError):
            return None
        return source

    def read_string(self) -> Parsing[str | None]:
        source = yield from self.read_json('"')
        # A JSON escape may be half of a surrogate pair, which UTF-8 can't encode.
        return source and json.loads(source).encode(errors="replace").decode()


class OutputParser:
    def __init__(self, sequence: Sequence) -> None:
        options = sequence.text
        self._think = THINK_FORMATS[options.reasoning_format] if options.reasoning_format else None
        self._tools = TOOL_FORMATS[options.tool_format] if options.tool_format else None
        self._starts_thinking = options.starts_thinking
        self._constraint = sequence.constraint
        self._reader = TextBuffer()
        self._delta = Delta(sequence.id)
        self._calls = 0
        self._steps = self._reply()

    @property
    def markers(self) -> str:
        """The markers, joined. Special tokens that occur in them must not be skipped."""
        think = self._think.start + self._think.end if self._think else ""
        return think + (self._tools.marker + self._tools.closing if self._tools else "")

    def feed(self, text: str, last: bool, delta: Delta) -> None:
        """Parse more text, and add to `delta` whatever can now be emitted."""
        self._delta = delta
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)

    def _reply(self) -> Parsing[None]:
        if self._think:
            yield from self._thinking(self._think)
        if self._tools:
            yield from self._text_and_calls(self._tools)
        yield from self._reader.emit_until(None, self._add_text)

    def _thinking(self, think: ThinkFormat) -> Parsing[None]:
        reader = self._reader
        # Under a grammar, leading whitespace is part of the answer, so no thinking can follow it.
        after_space = not self._constraint
        if not self._starts_thinking and not (yield from reader.accept(think.start, after_space)):
            return
        reader.take()
        yield from reader.emit_until(think.end, self._add_reasoning)
        yield from reader.accept(think.end)
        if self._constraint and not self._tools:  # the grammar matched any whitespace after the gap
            yield from reader.accept(self._constraint.think_gap, after_space=False)
        else:
            yield from reader.skip_space()
        reader.take()

    def _text_and_calls(self, tools: ToolFormat) -> Parsing[None]:
        reader, bare = self._reader, tools.bare
        while True:
            calls = self._calls
            if (yield from reader.accept(tools.marker)) or bare:
                after_marker = reader.position
                yield from self._block(tools, marked=after_marker > 0)
                if self._calls == calls:
                    reader.position = after_marker  # not a call, but one may start further on
            bare = False
            if self._calls > calls:
                yield from reader.skip_space()
                if reader.position == len(reader.text):
                    reader.take()  # whitespace after the last call is not content
                reader.position = 0
            elif tools.leading or not (yield from reader.emit_until(tools.marker, self._add_text)):
                return

    def _block(self, tools: ToolFormat, marked: bool) -> Parsing[None]:
        reader, calls = self._reader, self._calls
        yield from reader.accept(tools.opening.strip())
        while (yield from self._call(marked)):
            reader.take()
            if not (tools.separator and (yield from reader.accept(tools.separator.strip()))):
                break
        reader.position = 0
        if self._calls > calls and tools.closing:
            yield from reader.accept(tools.closing.strip())
            reader.take()

    def _call(self, marked: bool) -> Parsing[bool]:
        """Read one call's object. Its arguments are streamed if its name came first."""
        reader = self._reader
        name = arguments = None
        streamed = False
        more = yield from reader.accept("{")
        while more:
            key = yield from reader.read_string()
            if key not in _CALL_KEYS or not (yield from reader.accept(":")):
                return False
            yield from reader.skip_space()
            if key not in _ARGUMENT_KEYS or not (yield from reader.peek("{")):
                if (value := (yield from reader.read_string())) is None:
                    return False
                name = value if key == "name" else name
                arguments = value if key in _ARGUMENT_KEYS else arguments
            elif name and not streamed:
                streamed = True
                reader.take()
                self._open_call(name, "")
                yield from reader.skip_json(self._add_arguments)
            elif streamed or (arguments := (yield from reader.read_json("{"))) is None:
                return False
            more = yield from reader.accept(",")
        if not name or not (yield from reader.accept("}")):
            return False
        if not streamed:
            if arguments is None and not marked:
                return False  # ordinary JSON that happens to have a "name"
            self._open_call(name, arguments or "{}")
        return True

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _open_call(self, name: str, arguments: str) -> None:
        self._delta.tool_calls.append(ToolCallDelta(self._calls, name, arguments))
        self._calls += 1

    def _add_arguments(self, text: str) -> None:
        calls = self._delta.tool_calls
        if calls:  # extend this call's entry, since a delta has only one for each call
            calls[-1] = ToolCallDelta(calls[-1].index, calls[-1].name, calls[-1].arguments + text)
        elif text:
            calls.append(ToolCallDelta(self._calls - 1, None, text))
