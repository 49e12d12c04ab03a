"""Reads a text that is still arriving.

A parser is a generator that yields when it needs more text. So what it reports depends only on the
text, never on how that was cut. No method looks at more than a marker's length of text twice, and
waiting costs the same however much has been read.
"""

import functools
import io
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_NO_STRUCTURE = re.compile(r'[^"{}\[\]<]*')
_JSON_SCALARS = re.compile(r"[ \t\r\n0-9,:+.Eeflnrstua-]*")


class TextReader:
    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # it was ended by a limit, and not by the model
        self.starved = False  # a method has wanted more text after the end
        self._whole = io.StringIO(newline="")  # for `seek`
        self._window = ""  # the text from `_offset` on
        self._offset = 0
        self._index = 0  # the position, within the window

    @property
    def position(self) -> int:
        return self._offset + self._index

    def append(self, text: str) -> None:
        self._whole.write(text)
        self._window = self._window[self._index :] + text
        self._offset, self._index = self._offset + self._index, 0

    def seek(self, position: int) -> None:
        if position < self._offset:
            self._offset = self._whole.seek(position)
            self._window = self._whole.read()
        self._index = position - self._offset

    def since(self, start: int) -> str:
        """Return the text from `start` to the position."""
        size = self.position - start
        self.seek(start)
        return self._take(size)

    def at_end(self) -> Parsing[bool]:
        while self._index == len(self._window):
            if not (yield from self._more()):
                return True
        return False

    def peek(self, literal: str) -> Parsing[bool]:
        """Return whether the literal comes next, without moving."""
        while True:
            ahead = self._window[self._index : self._index + len(literal)]
            if ahead == literal or not literal.startswith(ahead) or not (yield from self._more()):
                return ahead == literal

    def accept(self, *literals: str, after_space: bool = True) -> Parsing[bool]:
        """Move past the first of the literals that comes next, and return whether one did."""
        start = self.position
        if after_space:
            yield from self.skip_space()
        for literal in literals:
            if (yield from self.peek(literal)):
                self._index += len(literal)
                return True
        self.seek(start)
        return False

    def read_while(self, run: re.Pattern[str]) -> Parsing[str]:
        """Move past the characters of a pattern like `[a-z]*`, and return them."""
        pieces: list[str] = []
        yield from self._emit_while(run, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Parsing[bool]:
        """Move past whitespace, and return whether more text follows."""
        return self._emit_while(_SPACE, len)

    def emit_until(
        self, markers: tuple[str, ...], sink: Sink, drop_cut: bool = False
    ) -> Parsing[str | None]:
        """Emit the text up to the first marker, and return that. No marker may start another.

        With `drop_cut`, the start of a marker is not emitted if the text is truncated within it.
        """
        finder = _finder(markers, False)
        while True:  # this runs for nearly every token, so it calls little
            if self.ended and not (drop_cut and self.truncated):
                finder = _finder(markers, True)
            start, window = self._index, self._window
            found = finder.search(window, start)
            self._index = end = found.start() if found else len(window)
            if end > start:
                sink(window[start:end])
            if found and found[0] in markers:
                return found[0]
            if self.ended:
                self.starved = True
                return None
            yield

    def emit_json(self, sink: Sink, stop: str | None = None) -> Parsing[bool]:
        """Emit the JSON string or container that starts here, and return whether it was closed.

        By default, the first character that JSON can't have outside a string ends it. So a broken
        value can't make each later attempt scan the rest of the reply. With `stop`, only that
        marker ends it, unless it is empty.
        """
        depth, quoted = 0, False
        outside = _JSON_SCALARS if stop is None else _NO_STRUCTURE
        while (yield from self._emit_while(_IN_STRING if quoted else outside, sink)):
            mark = self._window[self._index]
            foreign = not quoted and mark not in '"{}[]'
            if foreign and (stop is None or (stop and (yield from self.peek(stop)))):
                return False
            sink(self._take(1))
            if mark == "\\" and not (yield from self.at_end()):
                sink(self._take(1))
            quoted ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if not quoted and depth <= 0:
                return True
        return False

    def read_json(self, opener: str) -> Parsing[str | None]:
        """Return the text of the JSON value here, if it starts with `opener` and is valid."""
        pieces: list[str] = []
        if (yield from self.peek(opener)) and (yield from self.emit_json(pieces.append)):
            return source if is_json(source := "".join(pieces)) else None
        return None

    def read_string(self) -> Parsing[str | None]:
        """Return the value of the JSON string that comes next."""
        yield from self.skip_space()
        source = yield from self.read_json('"')
        # A JSON escape may be half of a surrogate pair, which UTF-8 can't encode.
        return source and json.loads(source).encode(errors="replace").decode()

    def _emit_while(self, run: re.Pattern[str], sink: Sink) -> Parsing[bool]:
        while True:
            if text := run.match(self._window, self._index)[0]:  # type: ignore[index]
                self._index += len(text)
                sink(text)
            if self._index < len(self._window):
                return True
            if not (yield from self._more()):
                return False

    def _take(self, size: int) -> str:
        self._index += size
        return self._window[self._index - size : self._index]

    def _more(self) -> Parsing[bool]:
        """Wait for more text. Return False if none will come."""
        if self.ended:
            self.starved = True
            return False
        yield
        return True


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


@functools.cache
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Match a marker or, while more text may come, the start of one at the end of the text."""
    patterns = list(map(re.escape, markers))
    if not ended:
        starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
        patterns += [re.escape(start) + r"\Z" for start in sorted(starts)]
    return re.compile("|".join(patterns) or r"(?!)")
