"""What the Responses and Messages APIs share: a reply is a list of blocks, streamed as events."""

import itertools
from collections.abc import Collection
from typing import Any

import msgspec

from ....protocol.errors import RequestError
from ....protocol.sequences import Delta, Segment
from ..engine.generation import Generation
from ..request import ConversationMessage
from ..transport import json_body, json_reply

Json = dict[str, Any]


class BlockWriter:
    """Cuts one choice's output into blocks of text, thinking or one call, in the model's order.

    A subclass writes each block's start, pieces and end in its API's shape.
    """

    def __init__(self, generation: Generation, streamed: bool) -> None:
        self.generation = generation
        self.choice = generation.choices[0]
        self.streamed = streamed
        self.open_kind: str | None = None  # as in `Segment.kind`
        self._pieces: list[str] = []
        self._events: list[bytes] = []

    def start_block(self, first: Segment) -> None:
        raise NotImplementedError

    def write(self, segment: Segment) -> None:
        raise NotImplementedError

    def end_block(self, text: str, whole: bool) -> None:
        """`text` is all the block's text. A block that was cut off is not `whole`."""
        raise NotImplementedError

    def add_segments(self, delta: Delta) -> None:
        for segment in delta.ordered():
            if segment.name is not None or (segment.text and segment.kind != self.open_kind):
                self.open(segment)
            if segment.text:
                self._pieces.append(segment.text)
                self.write(segment)

    def open(self, first: Segment) -> None:
        self.close(whole=True)
        self.open_kind = first.kind
        self.start_block(first)

    def close(self, whole: bool) -> None:
        if self.open_kind:
            self.end_block("".join(self._pieces), whole)
            self.open_kind, self._pieces = None, []

    def emit(self, name: str, /, **fields: Any) -> None:
        if self.streamed:
            frame = b"event: %b\ndata: %%b\n\n" % name.encode()
            self._events += json_reply.pieces({"type": name, **fields}, frame)

    def take_events(self) -> list[bytes]:
        events, self._events = self._events, []
        return events


def arguments_object(text: str) -> msgspec.Raw | Json:
    """Return a call's arguments as an object. If they were cut off, it holds their text."""
    try:
        json_body.decode(data := text.encode() or b"{}")
    except RequestError:
        return {"arguments": text}
    return msgspec.Raw(data.replace(b"\n", b" ").replace(b"\r", b" "))  # an event has one line


def merged(
    messages: list[ConversationMessage], roles: Collection[str]
) -> list[ConversationMessage]:
    """Join consecutive messages that have the same one of these roles."""
    turns: list[ConversationMessage] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles:
            parts = [part for each in run for part in each.parts]
            calls = [call for each in run for call in each.tool_calls]
            reasoning = "\n".join(each.reasoning for each in run if each.reasoning)
            run = [ConversationMessage(role, parts, reasoning=reasoning or None, tool_calls=calls)]
        turns += run
    return turns


def omitted(kind: str, reads_images: bool) -> str:
    """Stands for an image or a file in a tool's result, which the client can't take back."""
    return f"[The {kind} is omitted: this model reads only text{' and images' * reads_images}.]"
