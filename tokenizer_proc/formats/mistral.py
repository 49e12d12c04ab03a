"""Mistral: a JSON list after `[TOOL_CALLS]` or, in newer models, `[TOOL_CALLS]f[ARGS]{…}`."""

import json
import re
from typing import Any

from . import tags
from .calls import BARE_NAME, ToolFormat
from .json_calls import JsonCalls
from .reader import Parsing
from .reply import CallWriter
from .tags import Tag
from .thinking import ThinkFormat

_ID = re.compile(r"[A-Za-z0-9]*")


class MistralCalls(ToolFormat, frozen=True):
    """Some models write an id of their own. It is dropped, since they may repeat one."""

    @property
    def markers(self) -> str:
        return super().markers + "[CALL_ID]"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        with_id = tags.enclosed("[CALL_ID]", tags.regex("[A-Za-z0-9]{9}"), "[ARGS]")
        return tags.enclosed(
            name, tags.sequence(tags.either(tags.const("[ARGS]"), with_id), arguments)
        )

    def read_call(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        reader = out.reader
        name = (yield from reader.read_while(BARE_NAME)).strip()
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.read_while(_ID)
        yield from reader.accept("[ARGS]")
        yield from reader.skip_space()
        if not (name and (yield from reader.peek("{"))):
            return False
        out.open_call(name)
        return (yield from reader.emit_json(out.add_arguments, stop=""))


MISTRAL = JsonCalls(
    name="mistral",
    marker="[TOOL_CALLS]",
    opening="[",
    separator=", ",
    closing="]",
    thinking="mistral",
    short_ids=True,
)
MISTRAL_ARGS = MistralCalls(
    name="mistral_args",
    marker="[TOOL_CALLS]",
    between_blocks="",
    thinking="mistral",
    short_ids=True,
)
MISTRAL_THINKING = ThinkFormat(name="mistral", start="[THINK]", end="[/THINK]")
