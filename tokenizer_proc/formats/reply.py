"""Collects what a format's parser finds in a reply, as ordered segments."""

from bisect import bisect_left, bisect_right

from ...protocol.options import Constraint, TextOptions
from ...protocol.sequences import Segment
from .parameter_types import ANY_TYPE, OTHER_KEYS, Types, unpack_types
from .reader import TextReader


class CallWriter:
    """Where a format's parser reads calls from, and where it reports them."""

    def __init__(self, options: TextOptions, constraint: Constraint | None) -> None:
        self.reader = TextReader()
        self.options = options
        self.constraint = constraint
        self.calls: list[tuple[str, list[str]]] = []  # each name, and the pieces of its arguments

    def open_call(self, name: str) -> None:
        self.calls.append((name, []))

    def add_arguments(self, text: str) -> None:
        """Add to the JSON text of the last call's arguments."""
        self.calls[-1][1].append(text)

    def types_of(self, key: str) -> Types:
        """Return the JSON types that the schema allows for an argument of the last call."""
        types = unpack_types(self.options.parameter_types).get(self.calls[-1][0], {})
        return types.get(key) or types.get(OTHER_KEYS) or ANY_TYPE


class ReplyWriter(CallWriter):
    def __init__(self, options: TextOptions, constraint: Constraint | None) -> None:
        super().__init__(options, constraint)
        self.token_starts: list[int] = []  # each token's position in the text
        self.reasoning_tokens = 0
        # Where the answer starts or, until `answering`, may still turn out to start. It is None
        # while the text so far can only be thinking.
        self.answer_from: int | None = 0
        self.answering = False
        self.has_text = False
        self._counted_tokens = 0
        self.segments: list[Segment] = []  # since the last delta

    def expect_answer(self, possible: bool) -> None:
        """Say whether the text from here on may turn out to be the answer."""
        if not self.answering:
            self.answer_from = self.reader.position if possible else None

    def start_answer(self) -> None:
        self.expect_answer(True)
        self.answering = True

    def add_text(self, text: str) -> None:
        """Add the text that ends at the reader's position. The client already has its prefill."""
        if prefill := self.options.prefill:
            text = text[max(len(prefill) - self.reader.position + len(text), 0) :]
        if text:
            self.has_text = True
            tokens = self._tokens_of(text) if self.options.locates_text else None
            self.segments.append(Segment("text", text, tokens=tokens))

    def _tokens_of(self, text: str) -> tuple[int, int]:
        """Return the range of the tokens that have a part in the text that was just read."""
        starts, end = self.token_starts, self.reader.position
        first = bisect_left(starts, starts[bisect_right(starts, end - len(text)) - 1])
        return first, bisect_left(starts, end)

    def add_reasoning(self, text: str, end: int | None = None) -> None:
        """Add the thinking that ends at `end`, or else at the reader's position."""
        if not text:
            return
        self.segments.append(Segment("reasoning", text))
        end, starts = self.reader.position if end is None else end, self.token_starts
        first, last = self._counted_tokens, bisect_left(starts, end, self._counted_tokens)
        if last - first > 1 and starts[first] < end - len(text):  # it follows some markup
            # Tokens that share one character's bytes have the same start.
            first = max(
                first, bisect_left(starts, starts[bisect_right(starts, end - len(text)) - 1])
            )
        self.reasoning_tokens += last - first
        self._counted_tokens = last

    def open_call(self, name: str) -> None:
        self.segments.append(Segment("tool_call", "", len(self.calls), name))
        super().open_call(name)

    def add_arguments(self, text: str) -> None:
        self.segments.append(Segment("tool_call", text, len(self.calls) - 1))
