"""The front's side of the engine: every live sequence, and every question to the scheduler."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from msgspec.structs import replace

from ...protocol.control import Directory, Message
from ...protocol.errors import Failure, RequestError
from ...protocol.grammars import ValidateText
from ...protocol.mailbox import Member
from ...protocol.sequences import (
    AbortRequests,
    Answer,
    Call,
    Delta,
    Drop,
    Finish,
    Sequence,
    Submit,
    ToolCallDelta,
)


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

    def finish_reason(self, delta: Delta) -> str | None:
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self.calls_tools else reason

    def observations(self, delta: Delta) -> dict[str, list[Any]]:
        return {name: delta.observations.get(name, []) for name in self.sequence.observers}


class Generation:
    """One request's choices. Use it in a `with`, whose end drops those that still run.

    If one choice fails, the request does: reading raises `RequestError`.
    """

    def __init__(self, link: "EngineLink", groups: list[list[Sequence]]) -> None:
        """`groups` has the sequences of each prompt."""
        numbers = itertools.count()
        self.groups = [[Choice(self, next(numbers), each) for each in group] for group in groups]
        self.choices = [choice for group in self.groups for choice in group]
        self.request_id = groups[0][0].request_id
        self.prompt_tokens = sum(len(group[0].prompt_ids) for group in groups)
        self.completion_tokens = 0
        self.running = len(self.choices)
        self.failure: Failure | None = None
        self._link = link
        self._streamed = groups[0][0].text.stream
        self._fresh: list[Choice] = []  # those with unread deltas
        self._waiter: asyncio.Future[None] | None = None

    @property
    def cached_tokens(self) -> int:
        """Like `prompt_tokens`, counted once a prompt."""
        return sum(group[0].cached_tokens for group in self.groups)

    async def updates(self) -> AsyncIterator[list[tuple[Choice, Delta]]]:
        """Yield all that has arrived since the last time, merged into one delta a choice."""
        started = False
        while self.running or self._fresh or self.failure:
            if not self._fresh and not self.failure:
                await self._sleep()
            if self.failure and not (started and self._fresh):
                raise _error(self.failure)
            fresh, self._fresh, started = self._fresh, [], True
            yield [(choice, _take_unread(choice)) for choice in fresh]

    async def results(self) -> list[tuple[Choice, Delta]]:
        """Wait for the end. Each choice's delta is its whole reply."""
        while self.running and not self.failure:
            await self._sleep()
        if self.failure:
            raise _error(self.failure)
        return [(choice, _take_unread(choice)) for choice in self.choices]

    def abort(self) -> None:
        """End each choice early, with the reason "abort"."""
        self._link.abort(self.choices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.forget(self.choices)
        self.choices, self.groups, self._fresh = [], [], []  # cycles would wait for the collector

    def add(self, choice: Choice, delta: Delta) -> None:
        if not choice.unread:
            self._fresh.append(choice)
        choice.unread.append(delta)
        choice.token_ids += delta.token_ids
        if delta.cached_tokens:
            choice.cached_tokens = delta.cached_tokens
        if delta.cumulative_logprob is not None:
            choice.cumulative_logprob = delta.cumulative_logprob
        if delta.tool_calls:
            choice.calls_tools = True
        self.completion_tokens += len(delta.token_ids)
        if delta.finish:
            self.running -= 1
        if self._streamed or not self.running:
            self._wake()

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._link.forget(self.choices)
        self._wake()

    def _sleep(self) -> asyncio.Future[None]:
        self._waiter = self._link.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class EngineLink:
    def __init__(self, mailbox: Member[Any], directory: Directory) -> None:
        self.directory = directory
        self.loop = asyncio.get_running_loop()
        self._mailbox = mailbox
        self.front = mailbox.assignment.rank
        # A random start keeps ids apart from those of other fronts, past and present.
        self._ids = itertools.count(secrets.randbits(62))
        self._live: dict[int, Choice] = {}
        self._calls: dict[int, Callable[[Answer], None]] = {}
        self._closed: Failure | None = None

    def start(self, groups: list[list[Sequence]]) -> Generation:
        """Give the sequences their ids, and submit them."""
        self._check_open()
        generation = Generation(
            self,
            [
                [replace(sequence, id=next(self._ids), front=self.front) for sequence in group]
                for group in groups
            ],
        )
        self._send(Submit([choice.sequence for choice in generation.choices]))
        self._live.update((choice.sequence.id, choice) for choice in generation.choices)
        return generation

    def abort(self, choices: list[Choice]) -> None:
        if live := [choice.sequence.id for choice in choices if choice.sequence.id in self._live]:
            self._send(Drop(live))

    def forget(self, choices: list[Choice]) -> None:
        self.abort(choices)
        for choice in choices:
            self._live.pop(choice.sequence.id, None)

    def abort_requests(self, prefix: str) -> None:
        self._send(AbortRequests(prefix))

    async def ask(self, question: type[Call], **fields: Any) -> Any:
        """Return the scheduler's answer, or raise its failure."""
        self._check_open()
        answers: asyncio.Queue[Answer] = asyncio.Queue()
        self._call(question, fields, answers.put_nowait)
        answer = await answers.get()
        if answer.failure:
            raise _error(answer.failure)
        return answer

    def on_answer(self, answer: Answer) -> None:
        if then := self._calls.pop(answer.call_id, None):
            then(answer)

    def on_deltas(self, deltas: list[Delta]) -> None:
        live = self._live
        for delta in deltas:
            if (choice := live.get(delta.sequence_id)) is None:
                continue
            if choice.text_to_validate is not None:
                choice.text_to_validate.append(delta.text)
            if delta.finish:
                del live[delta.sequence_id]
                self._finish(choice, delta, delta.finish)
            else:
                choice.generation.add(choice, delta)

    def close(self, reason: str) -> None:
        """Fail all that is open, and all that comes later."""
        self._closed = Failure(503, reason)
        for generation in {choice.generation for choice in self._live.values()}:
            generation.fail(self._closed)
        for call_id in list(self._calls):
            self.on_answer(Answer(call_id=call_id, failure=self._closed))

    def _finish(self, choice: Choice, last: Delta, finish: Finish) -> None:
        def settle(failure: Failure | None) -> None:
            if failure:
                choice.generation.fail(failure)
            else:
                choice.generation.add(choice, last)

        if finish.reason == "error":
            settle(finish.failure or Failure(500, "The engine failed this request."))
        elif finish.reason == "stop" and choice.text_to_validate is not None:
            fields = {
                "constraint": choice.sequence.constraint,
                "text": "".join(choice.text_to_validate),
            }
            self._call(ValidateText, fields, lambda answer: settle(answer.failure))
        else:
            settle(None)

    def _call(
        self, question: type[Call], fields: dict[str, Any], then: Callable[[Answer], None]
    ) -> None:
        call_id = next(self._ids)
        self._calls[call_id] = then
        self._send(question(front=self.front, call_id=call_id, **fields))

    def _send(self, message: Message) -> None:
        if not self._closed:
            self._mailbox.send(self.directory.find("scheduler")[0].address, message)

    def _check_open(self) -> None:
        if self._closed:
            raise _error(self._closed)


def _error(failure: Failure) -> RequestError:
    return RequestError(failure.message, failure.param, failure.status)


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
