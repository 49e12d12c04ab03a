"""Formats that put each argument in XML tags: a string as it is, and any other value as JSON."""

import json
import re
from typing import Any

from . import tags
from .calls import BARE_NAME, Json, ToolFormat, with_object_arguments
from .parameter_types import ANY_TYPE, Types, json_string, scalar_json
from .reader import Parsing
from .reply import CallWriter
from .tags import Tag

_KEY = re.compile(r'[^\n<>"]*')
_WORD = re.compile(r"[A-Za-z0-9.+-]*")


class XmlCalls(ToolFormat, frozen=True, kw_only=True):
    call_start: str = ""  # before the function's name
    name_end: str = ""
    key_start: str
    key_end: str
    value_start: str = ""
    value_end: str
    call_end: str
    gap: str = "\n"  # between tags
    pad: str = ""  # around a value
    python_words: bool = False  # the template writes True, False and None

    needs_types = True

    @property
    def closers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.value_end, self.call_end, self.closing.strip())))

    @property
    def _after_key(self) -> str:
        return self.key_end + (self.gap + self.value_start if self.value_start else "") + self.pad

    def fit_history(self, messages: list[Json]) -> list[Json]:
        return list(map(with_object_arguments, messages))

    def write_call(self, name: str, arguments: Any) -> str:
        lines = [self.call_start + name + self.name_end]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines.append(self.key_start + key + self._after_key + text + self.pad + self.value_end)
        return self.gap.join([*lines, self.call_end])

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        begin = self.call_start + name + self.name_end + self.gap
        return tags.enclosed(begin, arguments, self.call_end)

    def notation(self, types: dict[str, Types]) -> Json:
        return {
            "type": "xml",
            "key_start": self.key_start,
            "key_end": self._after_key,
            "pad": self.pad,
            "value_end": self.value_end,
            "gap": self.gap,
            "python_words": self.python_words,
            "types": types,
        }

    def read_call(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        reader = out.reader
        if self.call_start and not (yield from reader.accept(self.call_start)):
            return False
        name = yield from reader.read_while(BARE_NAME)
        if self.name_end:
            named = yield from reader.accept(self.name_end)
        else:  # only what follows tells a name from a text about the marker
            named = not name.startswith(" ") and (yield from self._tag_follows(out))
        if not (named and name.strip()) or reader.starved:
            return False
        out.open_call(name.strip())
        out.add_arguments("{")
        comma = ""
        while (key := (yield from self._read_key(out))) is not None:
            out.add_arguments(f"{comma}{json_string(key)}: ")
            comma = ", "
            if not (yield from self._read_value(out, out.types_of(key))):
                return False
        whole = yield from reader.accept(self.call_end)
        if not (reader.truncated and reader.starved):  # or more arguments might have come
            out.add_arguments("}")
        return whole

    def _read_key(self, out: CallWriter) -> Parsing[str | None]:
        reader, start = out.reader, out.reader.position
        if (yield from reader.accept(self.key_start)):
            key = yield from reader.read_while(_KEY)
            if (yield from reader.accept(self.key_end)) and (
                not self.value_start or (yield from reader.accept(self.value_start))
            ):
                yield from reader.accept(self.pad, after_space=False)
                return key
        reader.seek(start)
        return None

    def _read_value(self, out: CallWriter, types: Types) -> Parsing[bool]:
        """Read a value and its closing tag. A string is streamed, and anything else sent whole."""
        reader, start = out.reader, out.reader.position
        if types != ("string",):
            if source := (yield from self._read_other_value(out, types)):
                out.add_arguments(source)
                return True
            if reader.truncated and reader.starved:
                return False
            reader.seek(start)

        def add_string(text: str) -> None:
            out.add_arguments(json_string(text)[1:-1])

        out.add_arguments('"')
        ends = (self.pad + self.value_end, self.value_end)
        while end := (yield from reader.emit_until(ends, add_string, drop_cut=True)):
            yield from reader.accept(end, after_space=False)
            if (yield from self._tag_follows(out)):
                out.add_arguments('"')
                return True
            add_string(end)  # nothing is escaped, so a string may hold the closing tag
        return False

    def _read_other_value(self, out: CallWriter, types: Types) -> Parsing[str | None]:
        """Return the JSON of a value that is no string, if the text here is exactly that."""
        reader = out.reader
        if only := "string" not in types:  # whitespace means nothing, and no type is a string
            types = ANY_TYPE
            yield from reader.skip_space()
        if "object" in types and (yield from reader.peek("{")):
            source = yield from reader.read_json("{")
        elif "array" in types and (yield from reader.peek("[")):
            source = yield from reader.read_json("[")
        else:
            source = scalar_json((yield from reader.read_while(_WORD)), types)
        ends = (self.pad + self.value_end, self.value_end)
        return source if source and (yield from reader.accept(*ends, after_space=only)) else None

    def _tag_follows(self, out: CallWriter) -> Parsing[bool]:
        """Return whether the next argument, the call's end or the reply's end comes next."""
        reader, start = out.reader, out.reader.position
        reader.starved = False
        found = yield from reader.accept(self.key_start, *self.closers[1:])
        reader.seek(start)
        return found or reader.starved
