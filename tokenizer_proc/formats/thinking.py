"""The interface of a thinking format, and the reading of a reply: its thinking, then its answer."""

import msgspec

from .calls import ToolFormat
from .reader import Parsing, TextReader, is_json
from .reply import CallWriter, ReplyWriter

MAX_SPACE_BEFORE = 16  # characters of whitespace that may precede the opening marker

Call = tuple[str, str]  # a name, and the JSON of its arguments


class ThinkFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A model writes `lead`, `start`, `label`, its thinking, `pad`, `end`, `gap` and its answer."""

    name: str
    lead: str = ""
    start: str
    label: str = ""
    pad: str = ""
    end: str
    gap: str = ""
    answer_start: str = ""  # the answer's own header, which it has also without any thinking
    # The markers are special tokens among plain words, and would leave those in the content. So
    # they are parsed anywhere in a reply, and also without --reasoning-parser.
    always: bool = False

    @property
    def markers(self) -> str:
        """All the markup, joined, so that the special tokens in it reach the parser."""
        return self.start + self.end

    def write(self, reasoning: str) -> str:
        return self.lead + self.start + self.label + reasoning + self.pad + self.end + self.gap

    def read_reply(self, reply: ReplyWriter, tools: ToolFormat | None) -> Parsing[None]:
        reader, drafts = reply.reader, list[Call]()
        options = reply.options
        if options.starts_thinking or (
            not options.prefill and (yield from self._accept_start(reply, tools))
        ):
            drafts = yield from self._read_thinking(reply, tools)
        stops = (self.start, self.end) if self.always and not reply.constraint else ()
        while marker := (yield from read_answer(reply, tools, stops)):
            yield from reader.accept(marker)
            if marker == self.start:
                yield from self._skip_label(reader)
                drafts += yield from self._read_thinking(reply, tools)
        if not (reply.calls or reply.has_text or reader.truncated):
            _report(reply, drafts)  # the model has no other answer than these

    def _accept_start(self, reply: ReplyWriter, tools: ToolFormat | None) -> Parsing[bool]:
        reader = reply.reader
        if reply.constraint and not tools:  # whitespace that the grammar didn't put here is answer
            start = reply.constraint.think_start
            return bool(start) and (yield from reader.accept(start, after_space=False))
        for _ in range(MAX_SPACE_BEFORE):
            if not (yield from reader.accept(*" \t\r\n", after_space=False)):
                break
        if not (yield from reader.accept(self.start, after_space=False)):
            reader.seek(0)
            return False
        reply.expect_answer(False)
        yield from self._skip_label(reader)
        return True

    def _skip_label(self, reader: TextReader) -> Parsing[None]:
        reader.starved = False
        yield from reader.accept(self.label, after_space=False)
        if reader.truncated and reader.starved:
            yield from reader.emit_until((), len)

    def _read_thinking(self, reply: ReplyWriter, tools: ToolFormat | None) -> Parsing[list[Call]]:
        """Read up to the answer. Return the calls that were left in the thinking, as drafts."""
        reader, calls = reply.reader, _CallsInThinking(reply, tools) if tools else None
        reply.expect_answer(False)
        ends = (self.pad + self.end, self.end)
        end = yield from reader.emit_until(ends, calls.feed if calls else reply.add_reasoning)
        if calls:
            calls.close(truncated=reader.truncated and not end)
        yield from reader.accept(self.end)
        if reply.constraint and not tools:
            reply.expect_answer(True)
            yield from reader.accept(self.gap, after_space=False)
        else:
            while (yield from reader.skip_space()):
                reply.expect_answer(True)
                if not (yield from reader.accept(self.end)):  # SmolLM3 may write it twice
                    break
                reply.expect_answer(False)
        reply.start_answer()
        if calls and tools and calls.last:
            calls.settle(rehearsed=(yield from reader.peek(tools.marker)))
        return calls.drafts if calls else []


class _CallsInThinking:
    """Finds the calls in the thinking, and passes on the rest of it.

    Some models call a tool without closing their thinking first. Others only draft a call there,
    and then think on or write it again. So calls are held until it is known what follows them.
    """

    def __init__(self, reply: ReplyWriter, tools: ToolFormat) -> None:
        self.drafts: list[Call] = []
        self.last: list[Call] = []  # those that nothing but whitespace has followed
        self._reply, self._tools = reply, tools
        self._out = CallWriter(reply.options, reply.constraint)
        self._offset = reply.reader.position
        self._held_from = 0
        self._steps = self._read()

    def feed(self, text: str) -> None:
        self._out.reader.append(text)
        next(self._steps, None)

    def close(self, truncated: bool) -> None:
        self._out.reader.ended, self._out.reader.truncated = True, truncated
        next(self._steps, None)

    def settle(self, rehearsed: bool) -> None:
        """Report the calls that end the thinking, unless they only rehearsed those that follow."""
        if rehearsed:
            self._release()
        else:
            _report(self._reply, self.last)

    def _read(self) -> Parsing[None]:
        out, reader, tools = self._out, self._out.reader, self._tools
        while (yield from reader.emit_until(tools.starts, self._add_reasoning)):
            self._held_from = reader.position
            while (yield from reader.accept(tools.marker, *tools.other_markers)):
                out.calls.clear()
                yield from tools.read_block(out, marked=True)
                if reader.truncated and reader.starved:  # a call that was cut off is not shown
                    return
                calls = [(name, "".join(pieces)) for name, pieces in out.calls]
                if not (calls and all(is_json(arguments) for _, arguments in calls)):
                    break
                self.last += calls
                if not (yield from reader.skip_space()):
                    return
            self._release()

    def _release(self) -> None:
        self.drafts += self.last
        self.last = []
        self._add_reasoning(self._out.reader.since(self._held_from))

    def _add_reasoning(self, text: str) -> None:
        self._reply.add_reasoning(text, self._offset + self._out.reader.position)


def _report(reply: ReplyWriter, calls: list[Call]) -> None:
    for name, arguments in calls:
        reply.open_call(name)
        reply.add_arguments(arguments)


def read_answer(
    reply: ReplyWriter, tools: ToolFormat | None, stops: tuple[str, ...] = ()
) -> Parsing[str | None]:
    """Read text and calls up to one of `stops`, and return it. What is no call stays text."""
    reader, only_leading = reply.reader, reply.options.calls_or_json
    reply.start_answer()
    if not tools:
        return (yield from reader.emit_until(stops, reply.add_text))
    bare = tools.bare and not only_leading
    while True:
        start = reader.position
        marked = yield from reader.accept(tools.marker, *tools.other_markers)
        called = (marked or bare) and (yield from tools.read_block(reply, marked))
        bare = False
        if (marked or called) and reader.truncated and reader.starved:
            return None  # what is left is markup that was cut off
        if called:
            start = reader.position
            if not (yield from reader.skip_space()):
                return None  # whitespace after the last call is not content
            reader.seek(start)
        elif marked:
            reply.add_text(reader.since(start))
        else:
            closers = tools.closers if reply.calls else ()
            ends = () if only_leading else tools.starts + closers + stops
            found = yield from reader.emit_until(ends, reply.add_text)
            if found is None or found in stops:
                return found
            if found in closers:
                yield from reader.accept(found)


THINK = ThinkFormat(name="qwen3", start="<think>", end="</think>", gap="\n\n")
