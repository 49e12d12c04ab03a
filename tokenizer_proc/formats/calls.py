"""The interface of a tool-call format, and what most formats share."""

import re
from typing import Any, ClassVar

import msgspec

from . import tags
from .parameter_types import Types
from .reader import Parsing
from .reply import CallWriter
from .tags import Tag

Json = dict[str, Any]

# The characters of a function's name, in formats that don't quote it.
BARE_NAME = re.compile(r'[^\r\n<>"{\[]*')


class ToolFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How a model writes calls. They come in blocks: `marker`, `opening`, calls and `closing`.

    A subclass writes, enforces and parses one call.
    """

    name: str
    marker: str
    other_markers: tuple[str, ...] = ()  # parsed like `marker`, but never asked for
    opening: str = ""
    separator: str = ""  # between a block's calls; empty when each call has its own block
    closing: str = ""
    between_blocks: str = "\n"
    lead: str = ""  # what the template writes between text and a block; it is not content
    always_leads: bool = False  # it writes `lead` also where there is no text
    bare: bool = False  # the marker is optional before a block that starts the reply
    hints: tuple[str, ...] = ()  # a prompt that has all of these asks for this format
    thinking: str | None = None  # the name of the same models' thinking format
    short_ids: bool = False  # the template insists on call ids of nine letters or digits

    name_characters: ClassVar[re.Pattern[str] | None] = BARE_NAME  # None allows any name
    needs_types: ClassVar[bool] = False  # its parser asks for `CallWriter.types_of`

    def write_call(self, name: str, arguments: Any) -> str:
        raise NotImplementedError

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        """Match one call, with a tag from `tags.enclosed`. `arguments` matches its arguments."""
        raise NotImplementedError

    def notation(self, types: dict[str, Types]) -> Json | None:
        """Describe to the compiler how arguments are written, unless that is JSON."""
        return None

    def read_call(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        """Read one call, and return whether it was whole. `marked`: its block has the marker."""
        raise NotImplementedError

    def fit_history(self, messages: list[Json]) -> list[Json]:
        """Rewrite earlier messages into the shape that this format's templates need."""
        return messages

    @property
    def closers(self) -> tuple[str, ...]:
        """The closing tags. Those that a malformed call leaves behind are not content."""
        return ()

    @property
    def markers(self) -> str:
        """All the markup, joined, so that the special tokens in it reach the parser."""
        return "".join(self.other_markers) + self.marker + self.write([("f", {"k": "v"})])

    def write(self, calls: list[tuple[str, Any]]) -> str:
        written = [self.write_call(*call) for call in calls]
        blocks = [self.separator.join(written)] if self.separator else written
        start = ("" if self.bare else self.marker) + self.opening
        return self.between_blocks.join(start + block + self.closing for block in blocks)

    def reply_tag(self, calls: list[Tag], forced: bool, parallel: bool, answer: Tag | None) -> Tag:
        """Match what follows the thinking.

        That is only calls if `forced`, or else calls or `answer`. Without an `answer`, any text
        may stand around the calls, or in their place.
        """
        separator, closing = self.separator, self.closing
        if separator and closing.startswith(separator):  # a greedy lexer couldn't tell them apart
            calls = [call | {"end": call["end"] + separator} for call in calls]
            separator, closing = "", closing.removeprefix(separator)
        content = tags.separated(calls, separator, parallel and bool(self.separator))
        if self.opening:
            opening = tags.const(self.opening)
            if self.opening.strip():  # SentencePiece models may write a space after the marker
                opening = tags.either(opening, tags.const(" " + self.opening))
            content = tags.sequence(opening, content)
        block = tags.enclosed(self.marker, content, closing)
        one_block = not parallel or bool(self.separator)
        only_calls = tags.separated([block], self.between_blocks, not one_block)
        if self.always_leads:
            only_calls = tags.sequence(tags.optional(tags.const(self.lead)), only_calls)
        if answer:  # calls need their marker here, so that the answer is never mistaken for one
            return tags.either(only_calls, answer)
        if self.bare:
            only_calls = tags.either(only_calls, content)
        if forced:
            return only_calls
        with_text = {
            "type": "triggered_tags",
            "triggers": [self.marker],
            "tags": [block],
            "excludes": self.other_markers,
            "stop_after_first": one_block,
        }
        if self.bare:  # free text must not start like a call without its marker
            return tags.either(only_calls, tags.sequence(tags.regex(r"[^\s{<]|<[^|]"), with_text))
        return with_text

    def read_block(self, out: CallWriter, marked: bool) -> Parsing[bool]:
        """Read a block from after its marker. If it has no call, return False without moving."""
        reader, before = out.reader, len(out.calls)
        end = reader.position
        reader.starved = False
        yield from reader.accept(self.opening.strip(), after_space=bool(self.opening))
        while True:
            calls = len(out.calls)
            whole = yield from self.read_call(out, marked)
            if len(out.calls) > calls:
                end = reader.position
            if not (
                whole and self.separator and (yield from reader.accept(self.separator.strip()))
            ):
                break
        reader.seek(end)
        if len(out.calls) > before and self.closing:
            yield from reader.accept(self.closing.strip())
        return len(out.calls) > before

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts that start a block, with the line breaks before it."""
        leads = (self.lead[size:] for size in range(len(self.lead) + 1))
        return tuple(lead + m for lead in leads for m in (self.marker, *self.other_markers))


def last_user_index(messages: list[Json]) -> int:
    """Return where this turn starts. Templates keep the thinking only from there on."""
    return next((i for i in reversed(range(len(messages))) if messages[i]["role"] == "user"), -1)


def with_object_arguments(message: Json) -> Json:
    """Wrap arguments that are no JSON object, as those of a call that hit `max_tokens` are."""
    if "tool_calls" not in message:
        return message
    calls = [
        call
        if isinstance(arguments := call["function"]["arguments"], dict)
        else call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
