"""The streaming parser of one reply: it splits the text into thinking, calls and content."""

from ...protocol.options import Constraint, TextOptions
from ...protocol.sequences import Delta, join_segments
from . import THINK_FORMATS, TOOL_FORMATS
from .reply import ReplyWriter
from .thinking import read_answer


class OutputParser:
    def __init__(self, options: TextOptions, constraint: Constraint | None = None) -> None:
        think = THINK_FORMATS[options.reasoning_format] if options.reasoning_format else None
        tools = TOOL_FORMATS[options.tool_format] if options.tool_format else None
        self.reply = reply = ReplyWriter(options, constraint)
        # The markers, joined. Special tokens that occur in them must not be skipped.
        self.markers = (think.markers if think else "") + (tools.markers if tools else "")
        self._steps = think.read_reply(reply, tools) if think else read_answer(reply, tools)
        self._counts_tokens = think is not None or options.locates_text
        self._size = len(options.prefill)
        reply.reader.append(options.prefill)

    def feed(self, texts: list[str], delta: Delta) -> None:
        """Parse the texts of more tokens, and add to `delta` whatever can now be sent."""
        reply, reader = self.reply, self.reply.reader
        if self._counts_tokens:
            for text in texts:
                reply.token_starts.append(self._size)
                self._size += len(text)
        reader.append("".join(texts))
        if finish := delta.finish:
            reader.ended = True
            reader.truncated = finish.reason != "stop" or isinstance(finish.matched, str)
        next(self._steps, None)
        segments, reply.segments = reply.segments, []
        if len(segments) == 1 and segments[0].kind == "text" and not segments[0].tokens:
            delta.text += segments[0].text
        elif segments:
            delta.segments = join_segments(segments)
            for segment in delta.segments:
                if segment.kind == "text":
                    delta.text += segment.text
            delta.reasoning_tokens, reply.reasoning_tokens = reply.reasoning_tokens, 0
