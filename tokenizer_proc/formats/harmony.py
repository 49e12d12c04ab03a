"""Harmony, the format of gpt-oss: a reply is a series of messages, each with a header.

A header names a channel: `analysis` is thinking, and `commentary` and `final` are text. A message
with a recipient is a call. `<|call|>` is an EOS token, so a reply has one call at most.
"""

import json
import re
from typing import Any

from . import tags
from .calls import Json, ToolFormat
from .reader import Parsing, Sink, TextReader
from .reply import ReplyWriter
from .tags import Tag
from .thinking import ThinkFormat

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END = "<|end|>"
ENDS = (END, "<|call|>", "<|return|>")
MARKUP = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)
NEXT_MESSAGE = f"{START}assistant"
FINAL = f"{CHANNEL}final{MESSAGE}"
CHANNELS = ("analysis", "commentary", "final")
MAX_HEADER_WORDS = 12

_WORD = re.compile(r"[^\s<]*")


class HarmonyCalls(ToolFormat, frozen=True):
    """`HarmonyThinking` parses the calls, since they are messages like the thinking."""

    name_characters = _WORD

    def fit_history(self, messages: list[Json]) -> list[Json]:
        """The template writes one system message, and one call before each result."""
        system = [message["content"] for message in messages if message["role"] == "system"]
        fitted = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        unanswered: dict[Any, Json] = {}  # a message's calls by id, each as a message of its own
        thinking: Json = {}  # that message's thinking and text, which precede its first call

        def add_call(key: Any) -> None:
            fitted.append({"role": "assistant", "content": "", **thinking} | unanswered.pop(key))
            thinking.clear()

        for message in [*messages, {"role": "system"}]:
            if message["role"] == "tool" and unanswered:
                key = message.get("tool_call_id")
                add_call(key if key in unanswered else next(iter(unanswered)))
            elif message["role"] != "tool":
                for key in list(unanswered):
                    add_call(key)
            for i, call in enumerate(message.get("tool_calls", ())):
                key = call.get("id")
                unanswered[i if key in unanswered else key] = {"tool_calls": [call]}
            if message.get("tool_calls"):  # the template has no place for text beside a call
                said = "\n".join(filter(None, [message.get("reasoning"), message["content"]]))
                thinking |= {"thinking": said} if said else {}
            elif message["role"] != "system":
                fitted.append(message)
        return fitted

    def write_call(self, name: str, arguments: Any) -> str:
        header = f"commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}"
        return header + json.dumps(arguments, ensure_ascii=False)

    def call_tag(self, name: str, arguments: Tag) -> Tag:
        recipient, channel = f" to=functions.{name}", f"{CHANNEL}commentary"
        kinds = (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", "")
        header = tags.sequence(
            tags.either(tags.const(channel + recipient), tags.const(recipient + channel)),
            tags.either(*(tags.const(kind + MESSAGE) for kind in kinds)),
        )
        return tags.enclosed("", tags.sequence(header, arguments))

    def reply_tag(self, calls: list[Tag], forced: bool, parallel: bool, answer: Tag | None) -> Tag:
        call = tags.either(*calls)
        if forced:
            return call
        if answer:
            return tags.either(call, tags.enclosed(FINAL, answer))
        text = tags.any_text(*MARKUP)
        preamble = tags.enclosed(f"{CHANNEL}commentary{MESSAGE}", text, END)
        announced = tags.sequence(preamble, tags.const(NEXT_MESSAGE))
        return tags.either(
            tags.sequence(tags.optional(announced), call), tags.enclosed(FINAL, text)
        )


class HarmonyThinking(ThinkFormat, frozen=True):
    @property
    def markers(self) -> str:
        return "".join(MARKUP)

    def read_reply(self, reply: ReplyWriter, tools: ToolFormat | None) -> Parsing[None]:
        reader, in_thinking = reply.reader, reply.options.starts_thinking
        while not (yield from reader.at_end()):
            reply.expect_answer(True)
            channel, recipient = (
                ("analysis", "") if in_thinking else (yield from _read_header(reader))
            )
            in_thinking = False
            sink: Sink = reply.add_text
            if recipient and tools:
                reply.start_answer()
                reply.open_call(recipient.removeprefix("functions."))
                sink = reply.add_arguments
            elif channel == "analysis":
                reply.expect_answer(False)
                sink = reply.add_reasoning
            else:
                reply.start_answer()
            ends: tuple[str, ...] = MARKUP
            if reply.constraint:  # any other markup is text that the grammar has matched
                ends = () if recipient or channel == "final" else (END,)
            while (end := (yield from reader.emit_until(ends, sink))) in (CONSTRAIN, MESSAGE):
                yield from reader.accept(end)
            yield from reader.accept(*ENDS)


def _read_header(reader: TextReader) -> Parsing[tuple[str, str]]:
    """Return the channel and the recipient. Text without a header counts as the final message."""
    channel, recipient = "final", ""
    body = reader.position  # where the message starts, if the header turns out to lack its end
    opened = yield from reader.accept(START, CHANNEL, " to=", after_space=False)
    reader.seek(body)
    reader.starved = False
    for _ in range(MAX_HEADER_WORDS if opened else 0):
        if (yield from reader.accept(MESSAGE)):
            return channel, recipient
        if not (yield from reader.accept(START, CHANNEL, CONSTRAIN)):
            yield from reader.skip_space()
            word = yield from reader.read_while(_WORD)
            if word in CHANNELS:
                channel = word
            elif word.startswith("to="):
                recipient = word.removeprefix("to=")
            elif word not in ("assistant", "json"):
                continue
        body = reader.position
    if reader.starved and reader.truncated:
        yield from reader.emit_until((), len)  # the header was cut off
        return "analysis", ""
    reader.seek(body)
    return channel, recipient


HARMONY = HarmonyCalls(name="harmony", marker=CHANNEL, thinking="harmony")
HARMONY_THINKING = HarmonyThinking(
    name="harmony",
    start=f"{CHANNEL}analysis{MESSAGE}",
    end=END,
    gap=NEXT_MESSAGE,
    answer_start=FINAL,
    always=True,
)
