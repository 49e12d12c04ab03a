"""A running request: its choices, and the output that has arrived for each."""

import asyncio
import functools
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from msgspec.structs import replace

from ....protocol.control import Peer
from ....protocol.errors import Failure, RequestError
from ....protocol.sdk import VersionSpan
from ....protocol.sequences import Delta, Segment, Sequence

MAX_HELD_BYTES = 2**30  # of one request's text and logprobs, while they wait to be sent

_TOO_LARGE = Failure(
    400,
    f"More than {MAX_HELD_BYTES} bytes of the reply are waiting to be sent. Ask for fewer "
    "logprobs or choices, or stream the reply and read it as it comes.",
)


class Choice:
    """One of a request's sequences: its output so far, and what is needed to resume it."""

    def __init__(self, generation: "Generation", index: int, sequence: Sequence) -> None:
        self.generation = generation
        self.index = index  # within its request
        self.sequence = sequence
        self.token_ids: list[int] = []  # all output tokens that have reached the front
        self.unread: Delta | None = None  # not yet taken by the request's handler
        self.ahead: Delta | None = None  # see `Delta.ahead`
        self.routed_experts = bytearray()  # sent whole, at the end
        self.cached_tokens = 0
        self.cumulative_logprob = 0.0
        self.calls_tools = False
        self.steered = False  # it outlives a crash, after which the workers don't know
        # The output under a partly enforced schema is kept, to be validated at the end.
        lenient = sequence.constraint is not None and sequence.constraint.lenient
        self.to_validate: list[Segment] | None = [] if lenient else None
        self.weight_version: str | None = None  # of its latest token
        self._versions: list[tuple[int, str]] = []  # each with the first token that it draws
        self.counted_tokens = 0  # output tokens already added to the metrics
        self.uncounted_prompt_tokens = 0  # only a prompt's first choice counts it, as in `usage`
        self.outcome: str | None = None  # its finish reason
        self.finished_at: float | None = None

        self.scheduler: Peer | None = None  # the one that holds the sequence now
        self.replica: int | None = None  # the last one that held it
        self.scheduled = False  # it has started to run since it was last submitted
        self.aborted = False

    @property
    def returns_routed_experts(self) -> bool:
        return self.sequence.sampling.routed_experts_start is not None

    @property
    def weight_versions(self) -> list[VersionSpan]:
        """Which weights drew which of its tokens so far."""
        count = len(self.token_ids)
        starts = [each for each in self._versions if each[0] < count]
        pairs = itertools.pairwise([*starts, (count, "")])
        return [VersionSpan(version, start, end) for (start, version), (end, _) in pairs]

    def note_versions(self, delta: Delta) -> None:
        """Call it once `token_ids` has the delta's. A resumption undoes the changes after it."""
        changes = [(each.start, each.version) for each in delta.version_changes]
        if delta.weight_version is not None:
            changes.insert(0, (len(self.token_ids) - len(delta.token_ids), delta.weight_version))
        for start, version in changes:
            self._versions = [each for each in self._versions if each[0] < start]
            if not self._versions or self._versions[-1][1] != version:
                self._versions.append((start, version))
        drawn = [version for start, version in self._versions if start < len(self.token_ids)]
        self.weight_version = drawn[-1] if drawn else self._versions[0][1]

    @property
    def spans_versions(self) -> bool:
        return len(self._versions) > 1

    def finish_reason(self, delta: Delta) -> str | None:
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self.calls_tools else reason

    def named_in(self, failure: Failure) -> Failure:
        """Name its prompt, if the request has several. A full queue is no prompt's fault."""
        groups = self.generation.groups
        if len(groups) < 2 or failure.status == 429:
            return failure
        return failure.of_prompt(next(i for i, group in enumerate(groups) if self in group))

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
        self.reasoning_tokens = 0
        # The pointers of the keywords that its grammar leaves out, known with the first delta.
        self.unenforced: dict[str, None] = {}
        self.weight_version: str | None = None  # from the choice that started or changed last
        self.mixes_versions = False  # the weights have changed while it ran
        self.running = len(self.choices)
        self.failure: Failure | None = None
        self.started_at = time.monotonic()
        for first, *_ in self.groups:
            first.uncounted_prompt_tokens = len(first.sequence.prompt_ids)
        self._abort, self._release = abort, release
        self._streamed = groups[0][0].text.stream
        self._updated: list[Choice] = []  # the choices that have unread deltas
        self._held_bytes = 0
        self._routed_bytes = 0  # held until the end, even in a stream
        self._waiter: asyncio.Future[None] | None = None

    @functools.cached_property
    def nonce(self) -> str:
        """For the ids within a reply. The request id won't do, since a caller may reuse it."""
        return secrets.token_hex(12)

    @property
    def cached_tokens(self) -> int:
        """Counts each prompt once, as `prompt_tokens` does."""
        return sum(group[0].cached_tokens for group in self.groups)

    async def updates(
        self, kept: bool = False, idle_seconds: float | None = None
    ) -> AsyncIterator[list[tuple[Choice, Delta]]]:
        """Yield the output that has arrived since the last yield, as one delta for each choice.

        A failure before the first yield is raised at once. A later one is raised after the
        output that preceded it. `kept` says that the caller keeps all the output in memory.
        After `idle_seconds` without output, an empty list is yielded.
        """
        started = False
        while self.running or self._updated or self.failure:
            if not self._updated and not self.failure:
                waiter = self._sleep()
                timer = idle_seconds and waiter.get_loop().call_later(idle_seconds, self._wake)
                await waiter
                if timer:
                    timer.cancel()
            if self.failure and not (started and self._updated):
                raise RequestError.of(self.failure)
            updated, self._updated, started = self._updated, [], True
            if not kept:
                self._held_bytes = 0
            yield [(choice, _take_unread(choice)) for choice in updated]

    async def results(self) -> list[tuple[Choice, Delta]]:
        """Wait until all choices have finished, and return each one's whole output as a delta."""
        while self.running and not self.failure:
            await self._sleep()
        if self.failure:
            raise RequestError.of(self.failure)
        # A constraint may allow fewer outputs than a search has beams. Leave out the empty ones.
        spare = {
            c for c in self.choices if c.sequence.beam and c.sequence.beam.rank and not c.token_ids
        }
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
        self._held_bytes += len(delta.text)
        if delta.logprobs:
            self._held_bytes += sum(len(p) for parts in delta.logprobs.values() for p in parts)
        if delta.sampling_masks:
            self._held_bytes += sum(map(len, delta.sampling_masks))
        if delta.routed_experts:
            self._routed_bytes += len(delta.routed_experts)
            choice.routed_experts += delta.routed_experts
        if self._held_bytes + self._routed_bytes > MAX_HELD_BYTES:
            return self.fail(_TOO_LARGE)
        if delta.logprobs and not _join_logprobs_sent_ahead(choice, delta):
            return
        choice.steered |= delta.steered
        if choice.steered and delta.finish and delta.finish.reason == "stop":
            delta.finish = replace(delta.finish, steered=True)
        if choice.unread is None:
            choice.unread = delta
            self._updated.append(choice)
        else:
            extend(choice.unread, delta)
        choice.token_ids += delta.token_ids
        if delta.cached_tokens:
            choice.cached_tokens = delta.cached_tokens
        if delta.weight_version is not None or delta.version_changes or choice.spans_versions:
            choice.note_versions(delta)
            earlier, self.weight_version = self.weight_version, choice.weight_version
            self.mixes_versions |= choice.spans_versions or earlier not in (
                None,
                self.weight_version,
            )
        if delta.cumulative_logprob is not None:
            choice.cumulative_logprob = delta.cumulative_logprob
        if delta.segments:
            self.reasoning_tokens += delta.reasoning_tokens
            choice.calls_tools |= any(segment.name for segment in delta.segments)
        if delta.unenforced:
            self.unenforced.update(dict.fromkeys(delta.unenforced))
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
    delta, choice.unread = choice.unread, None
    assert delta
    return delta


def _join_logprobs_sent_ahead(choice: Choice, delta: Delta) -> bool:
    """Return whether the delta is whole. Parts from before a crash have an old id."""
    if choice.ahead and choice.ahead.sequence_id == delta.sequence_id:
        extend(choice.ahead, delta)
        delta.logprobs = choice.ahead.logprobs
    choice.ahead = delta if delta.ahead else None
    return not delta.ahead


def extend(delta: Delta, later: Delta) -> None:
    """Add to a sequence's delta the output of its next one."""
    delta.token_ids += later.token_ids
    if delta.segments or later.segments:
        delta.segments = delta.segments or delta.ordered()
        delta.segments += later.ordered()
    delta.text += later.text
    if later.sampling_masks:
        delta.sampling_masks += later.sampling_masks
    delta.finish = later.finish
    for name, parts in later.logprobs.items():
        delta.logprobs.setdefault(name, []).extend(parts)
    for name, values in later.observations.items():
        delta.observations.setdefault(name, []).extend(values)
