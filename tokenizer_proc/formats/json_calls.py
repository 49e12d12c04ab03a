"""Formats whose call is a JSON object with a name and arguments."""

import json
from typing import Any

from . import tags
from .calls import ToolFormat
from .reader import Parsing
from .reply import CallWriter
from .tags import Tag

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


class JsonCalls(ToolFormat, frozen=True, kw_only=True):
    arguments_key: str = "arguments"

    name_characters = None

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.closing.strip(),) if "<" in self.closing else ()

    def write_call(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        return tags.enclosed(self.write_call(name, 0).removesuffix("0}"), arguments, "}")

    def read_call(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        """The arguments are streamed if the name came first."""
        reader = out.reader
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
                out.open_call(name)
                yield from reader.emit_json(out.add_arguments, "".join(self.closers))
            elif streamed or (arguments := (yield from reader.read_json("{"))) is None:
                return False
            more = yield from reader.accept(",")
        if not name or not (yield from reader.accept("}")):
            return False
        if not streamed:
            if arguments is None and not marked:
                return False  # ordinary JSON that happens to have a "name"
            out.open_call(name)
            out.add_arguments(arguments or "{}")
        return True
