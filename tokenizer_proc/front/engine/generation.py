"""A running request: its choices, and what has come back for each."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from msgspec.structs import replace

from ....protocol.control import Peer
from ....protocol.errors import Failure, RequestError
from ....protocol.sequences import Delta, Sequence, ToolCallDelta


class Choice:
    """A live sequence, and what has come back for it."""

    def __init__(self, generation: "Generation", index: int, sequence: Sequence) -> None:
        self.generation = generation
        self.index = index  # within its request
        self.sequence = sequence
        self.token_ids: list[int] = []  # all that were delivered
        self.unread: list[Delta] = []
        self.cached_tokens = 0
        self.cumulative_logprob = 0.0
        self.calls_tools = False
        lenient = sequence.constraint is not None and sequence.constraint.lenient
        self.text_to_validate: list[str] | None = [] if lenient else None
        self.weight_version: str | None = None
        self.counted_tokens = 0
        self.uncounted_prompt_tokens = 0  # like `usage`, the metrics count a prompt once
        self.outcome: str | None = None  # its finish reason
        self.finished_at: float | None = None

        self.scheduler: Peer | None = None  # which has it now
        self.replica: int | None = None  # which had it last
        self.scheduled = False  # it has run since it was last sent
        self.aborted = False
        self.crashes = 0  # in a row, with no token between them
        self.tokens_at_last_crash = 0

    def finish_reason(self, delta: Delta) -> str | None:
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self.calls_tools else reason

    def observations(self, delta: Delta) -> dict[str, list[Any]]:
        return {name: delta.observations.get(name, []) for name in self.sequence.observers}


class Generation:
    """One request's choices. Use it in a `with`, whose end drops those that still run.

    If one choice fails, the request does: reading raises `RequestError`.
    """

    def __init__(
        self,
        groups: list[list[Sequence]],
        abort: Callable[[list[Choice]], None],
        release: Callable[["Generation"], None],
    ) -> None:
        """`groups` has the sequences of each prompt."""
        numbers = itertools.count()
        self.groups = [[Choice(self, next(numbers), each) for each in group] for group in groups]
        self.choices = [choice for group in self.groups for choice in group]
        self.request_id = groups[0][0].request_id
        self.prompt_tokens = sum(len(group[0].prompt_ids) for group in groups)
        self.completion_tokens = 0
        self.weight_version: str | None = None  # of the choice that started, or resumed, last
        self.running = len(self.choices)
        self.failure: Failure | None = None
        self.started_at = time.monotonic()
        for first, *_ in self.groups:
            first.uncounted_prompt_tokens = len(first.sequence.prompt_ids)
        self._abort, self._release = abort, release
        self._streamed = groups[0][0].text.stream
        self._updated: list[Choice] = []  # those with unread deltas
        self._waiter: asyncio.Future[None] | None = None

    @property
    def cached_tokens(self) -> int:
        """Like `prompt_tokens`, counted once a prompt."""
        return sum(group[0].cached_tokens for group in self.groups)

    async def updates(self) -> AsyncIterator[list[tuple[Choice, Delta]]]:
        """Yield all that has arrived since the last time, merged into one delta a choice."""
        started = False
        while self.running or self._updated or self.failure:
            if not self._updated and not self.failure:
                await self._sleep()
            if self.failure and not (started and self._updated):
                raise RequestError.of(self.failure)
            updated, self._updated, started = self._updated, [], True
            yield [(choice, _take_unread(choice)) for choice in updated]

    async def results(self) -> list[tuple[Choice, Delta]]:
        """Wait for the end. Each choice's delta is its whole reply."""
        while self.running and not self.failure:
            await self._sleep()
        if self.failure:
            raise RequestError.of(self.failure)
        # A constraint may allow fewer outputs than a search has beams.
        spare = [
            c for c in self.choices if c.sequence.beam and c.sequence.beam.rank and not c.token_ids
        ]
        return [(choice, _take_unread(choice)) for choice in self.choices if choice not in spare]

    def abort(self) -> None:
        """End each choice early, with the reason "abort"."""
        self._abort(self.choices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release(self)
        self.choices, self.groups, self._updated = [], [], []  # cycles would wait for the collector

    def add(self, choice: Choice, delta: Delta) -> None:
        if not choice.unread:
            self._updated.append(choice)
        choice.unread.append(delta)
        choice.token_ids += delta.token_ids
        if delta.cached_tokens:
            choice.cached_tokens = delta.cached_tokens
        if delta.weight_version is not None:
            choice.weight_version = self.weight_version = delta.weight_version
        if delta.cumulative_logprob is not None:
            choice.cumulative_logprob = delta.cumulative_logprob
        if delta.tool_calls:
            choice.calls_tools = True
        self.completion_tokens += len(delta.token_ids)
        if delta.finish:
            self.running -= 1
            choice.outcome, choice.finished_at = choice.finish_reason(delta), time.monotonic()
        if self._streamed or not self.running:
            self._wake()

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._wake()

    def _sleep(self) -> asyncio.Future[None]:
        self._waiter = asyncio.Future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _take_unread(choice: Choice) -> Delta:
    deltas, choice.unread = choice.unread, []
    return merge(deltas)


def merge(deltas: list[Delta]) -> Delta:
    """One delta that says what these say."""
    if len(deltas) == 1:
        return deltas[0]
    merged = Delta(
        deltas[0].sequence_id,
        text="".join([delta.text for delta in deltas]),
        reasoning="".join([delta.reasoning for delta in deltas]),
        finish=deltas[-1].finish,
    )
    columns: dict[str, list[bytes]] = {}
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        merged.token_ids += delta.token_ids
        for name, fragment in delta.logprobs.items():
            columns.setdefault(name, []).append(fragment)
        for name, values in delta.observations.items():
            merged.observations.setdefault(name, []).extend(values)
        for call in delta.tool_calls:
            calls.setdefault(call.index, []).append(call)
    merged.logprobs = {name: b",".join(filter(None, parts)) for name, parts in columns.items()}
    merged.tool_calls = [
        replace(pieces[0], arguments="".join(piece.arguments for piece in pieces))
        for pieces in calls.values()
    ]
    return merged
