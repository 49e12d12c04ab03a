"""A running request: its choices, and the output that has arrived for each."""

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
    """One of a request's sequences: its output so far, and what is needed to resume it."""

    def __init__(self, generation: "Generation", index: int, sequence: Sequence) -> None:
        self.generation = generation
        self.index = index  # within its request
        self.sequence = sequence
        self.token_ids: list[int] = []  # all output tokens that have reached the front
        self.unread: list[Delta] = []  # not yet taken by the request's handler
        self.cached_tokens = 0
        self.cumulative_logprob = 0.0
        self.calls_tools = False
        # The text of a partly enforced schema is kept, to be validated at the end.
        lenient = sequence.constraint is not None and sequence.constraint.lenient
        self.text_to_validate: list[str] | None = [] if lenient else None
        self.weight_version: str | None = None
        self.counted_tokens = 0  # output tokens already added to the metrics
        self.uncounted_prompt_tokens = 0  # only a prompt's first choice counts it, as in `usage`
        self.outcome: str | None = None  # its finish reason
        self.finished_at: float | None = None

        self.scheduler: Peer | None = None  # the one that holds the sequence now
        self.replica: int | None = None  # the last one that held it
        self.scheduled = False  # it has started to run since it was last submitted
        self.aborted = False
        self.crashes = 0  # replica crashes while it ran, since its last new token
        self.tokens_at_last_crash = 0

    def finish_reason(self, delta: Delta) -> str | None:
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self.calls_tools else reason

    def observations(self, delta: Delta) -> dict[str, list[Any]]:
        return {name: delta.observations.get(name, []) for name in self.sequence.observers}


class Generation:
    """One request's choices. Use it in a `with` block, whose exit drops the unfinished ones.

    If one choice fails, the whole request fails, and reading its output raises `RequestError`.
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
        self.weight_version: str | None = None  # from the choice that started or resumed last
        self.running = len(self.choices)
        self.failure: Failure | None = None
        self.started_at = time.monotonic()
        for first, *_ in self.groups:
            first.uncounted_prompt_tokens = len(first.sequence.prompt_ids)
        self._abort, self._release = abort, release
        self._streamed = groups[0][0].text.stream
        self._updated: list[Choice] = []  # the choices that have unread deltas
        self._waiter: asyncio.Future[None] | None = None

    @property
    def cached_tokens(self) -> int:
        """Counts each prompt once, as `prompt_tokens` does."""
        return sum(group[0].cached_tokens for group in self.groups)

    async def updates(self) -> AsyncIterator[list[tuple[Choice, Delta]]]:
        """Yield the output that has arrived since the last yield, as one delta for each choice.

        A failure before the first yield is raised at once. A later one is raised after the
        output that preceded it.
        """
        started = False
        while self.running or self._updated or self.failure:
            if not self._updated and not self.failure:
                await self._sleep()
            if self.failure and not (started and self._updated):
                raise RequestError.of(self.failure)
            updated, self._updated, started = self._updated, [], True
            yield [(choice, _take_unread(choice)) for choice in updated]

    async def results(self) -> list[tuple[Choice, Delta]]:
        """Wait until all choices have finished, and return each one's whole output as a delta."""
        while self.running and not self.failure:
            await self._sleep()
        if self.failure:
            raise RequestError.of(self.failure)
        # A constraint may allow fewer outputs than a search has beams. Leave out the empty ones.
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
        self.choices, self.groups, self._updated = [], [], []  # break the reference cycles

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
    """Join consecutive deltas of one sequence into one."""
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
