"""Submits sequences to the schedulers, and passes their output on to each `Generation`.

The client keeps every live sequence with the tokens delivered so far. If a replica or the
detokenizer dies, it submits the sequence again, and generation resumes after those tokens.
"""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....protocol.control import Directory, Peer, ReplicaHealthy
from ....protocol.errors import Failure, RequestError
from ....protocol.grammars import ValidateText
from ....protocol.logs import event
from ....protocol.mailbox import ProcessMailbox
from ....protocol.metrics import Meter, Samples
from ....protocol.sequences import (
    AbortRequests,
    Call,
    Delta,
    Drop,
    Finish,
    ReplyAddresses,
    Resumed,
    Sequence,
    Submit,
    join_segments,
)
from ....protocol.sharing import without_repeats
from .generation import Choice, Generation
from .router import Router
from .rpc import RpcClient

# A sequence that was running in this many crashes in a row is resubmitted to run alone. If the
# replica crashes then too, the request fails.
CRASHES_BEFORE_QUARANTINE = 3


class EngineClient:
    def __init__(self, mailbox: ProcessMailbox[Any], directory: Directory) -> None:
        self.loop = asyncio.get_running_loop()
        self.rank = mailbox.process_config.rank
        self.rpc = RpcClient(mailbox)
        self.shutdown_failure: Failure | None = None  # set once the server is stopping
        self._on_idle: Callable[[], object] = lambda: None
        self._mailbox = mailbox
        # Sequence ids start at a random number, so that other and earlier fronts use other ids.
        self._ids = itertools.count(secrets.randbits(62))
        self._generations: set[Generation] = set()
        self._live: dict[int, Choice] = {}  # unfinished choices, by sequence id
        # Live choices that wait for a replica or the detokenizer to come up, in order.
        self._unsent: dict[Choice, None] = {}
        self._router = Router()
        replicas = [None, *range(directory.engine.settings.data_parallel_size)]
        self.meters = {replica: Meter(replica) for replica in replicas}
        self._validations: set[asyncio.Task[None]] = set()
        self._directory_changed = asyncio.Event()
        self.update_directory(directory)

    def submit(self, groups: list[list[Sequence]]) -> Generation:
        """Start one request. `groups` has the sequences of each of its prompts."""
        if self.shutdown_failure:
            raise RequestError.of(self.shutdown_failure)
        settings = self.directory.engine.settings
        if len(self._unsent) >= settings.max_queued_requests + settings.max_num_seqs:
            raise RequestError.of(Failure.queue_full(settings.max_queued_requests))
        generation = Generation(groups, self.abort, self._release)
        self._generations.add(generation)
        self._send(generation.choices, replayed=False)
        return generation

    def abort(self, choices: list[Choice]) -> None:
        """End these choices with the reason "abort", even if their replica dies meanwhile."""
        live = [choice for choice in choices if choice.sequence.id in self._live]
        self._drop(live)
        for choice in live:
            choice.aborted = True
            if choice in self._unsent:
                self._finish_locally(choice, Finish("abort"))

    def abort_requests(self, prefix: str) -> None:
        """Abort all requests whose id starts with `prefix`, including those of other fronts."""
        self.abort([c for c in self._live.values() if c.sequence.request_id.startswith(prefix)])
        for scheduler in self.schedulers:
            self._mailbox.send(scheduler.address, AbortRequests(prefix))

    async def ask_each(self, question: type[Call], **fields: Any) -> list[Any]:
        """Ask every replica that is up. One that dies before it answers is left out."""
        asked = (self.rpc.ask(peer.address, question, fields) for peer in self.schedulers)
        return [answer for answer in await asyncio.gather(*asked) if answer]

    async def ask_any(self, question: type[Call], each: bool = False, **fields: Any) -> Any:
        """Return one replica's answer, waiting for a restart if needed. `each` asks them all."""
        while True:
            if self.shutdown_failure and not self._generations:
                raise RequestError.of(self.shutdown_failure)
            if not self.schedulers:
                await self._directory_changed.wait()
            elif each:
                if answers := await self.ask_each(question, **fields):
                    return answers[0]
            elif answer := await self.rpc.ask(self.schedulers[0].address, question, fields):
                return answer

    async def ask_supervisor(self, question: type[Call], **fields: Any) -> Any:
        return await self.rpc.ask(self._mailbox.process_config.supervisor, question, fields)

    def on_scheduled(self, sequence_ids: list[int]) -> None:
        """Record that these sequences run, which makes them suspects if their replica crashes."""
        for sequence_id in sequence_ids:
            if choice := self._live.get(sequence_id):
                # A quarantined sequence is reported again once it has run alone without a crash.
                # That doesn't hold for a beam search, which is reported once for each beam.
                if choice.scheduled and choice.sequence.quarantined and not choice.sequence.beam:
                    choice.crashes = 0
                choice.scheduled = True

    def on_deltas(self, deltas: list[Delta]) -> None:
        live = self._live
        for delta in deltas:
            if (choice := live.get(delta.sequence_id)) is None:
                continue
            if choice.to_validate is not None:
                choice.to_validate += delta.ordered()
            if delta.finish:
                self._finish(choice, delta, delta.finish)
            else:
                choice.generation.add(choice, delta)

    def on_poll(self, number: int) -> None:
        """Answer the supervisor's poll for metrics, which is also its liveness check."""
        for generation in self._generations:
            self._count_tokens(generation)
        series = [each for meter in self.meters.values() for each in meter.take()]
        self._mailbox.tell_supervisor(Samples(self._mailbox.process_config.id, number, series))

    def update_directory(self, directory: Directory) -> None:
        """Take the new list of processes. Resubmit the sequences of dead ones, and any unsent."""
        gone = self._mailbox.follow(directory)
        self.directory = directory
        self.schedulers = directory.find("scheduler")
        mine = (peer for peer in directory.find("detokenizer") if peer.rank == self.rank)
        self.detokenizer = next(mine, None)
        self.rpc.abandon({peer.address for peer in gone})
        self._directory_changed.set()
        self._directory_changed.clear()

        lost_detokenizer = any(p.role == "detokenizer" and p.rank == self.rank for p in gone)
        for choice in list(self._live.values()):
            if choice.sequence.id not in self._live or choice.scheduler is None:
                continue
            if choice.scheduler in gone:
                self._recover(choice, crashed=choice.scheduled)
            elif lost_detokenizer:
                self._drop([choice])
                self._recover(choice, crashed=False)
        self._send(list(self._unsent), replayed=True)

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Call `callback` as soon as no request is open."""
        self._on_idle = callback
        if not self._generations:
            callback()

    def close(self, reason: str) -> None:
        """Fail all open requests and calls, and refuse new ones."""
        self.shutdown_failure = Failure(503, reason)
        for generation in list(self._generations):
            self._fail(generation, self.shutdown_failure)
        self.rpc.fail_all(self.shutdown_failure)

    def _send(self, choices: list[Choice], replayed: bool) -> None:
        """Send each choice under a new sequence id, so that output for an older id is ignored."""
        batches: defaultdict[Peer, list[Sequence]] = defaultdict(list)
        for choice in choices:
            self._unregister(choice)
            choice.sequence = replace(
                choice.sequence, id=next(self._ids), front=self._mailbox.process_config.id
            )
            self._live[choice.sequence.id] = choice
            if self.schedulers and self.detokenizer:
                choice.scheduler = self._router.choose(choice.sequence, self.schedulers)
                choice.replica = choice.scheduler.replica
                self._router.load[choice.scheduler.id] += 1
                batches[choice.scheduler].append(choice.sequence)
            else:
                self._unsent[choice] = None
        for scheduler, sequences in batches.items():
            assert self.detokenizer
            route = ReplyAddresses(self._mailbox.address, self.detokenizer.address)
            submit = Submit(without_repeats(sequences), route, replayed)
            self._mailbox.send(scheduler.address, submit)

    def _unregister(self, choice: Choice) -> None:
        self._live.pop(choice.sequence.id, None)
        self._unsent.pop(choice, None)
        if choice.scheduler:
            self._router.load[choice.scheduler.id] -= 1
        choice.scheduler = None

    def _recover(self, choice: Choice, crashed: bool) -> None:
        """Queue a choice to resume after its delivered tokens, or end it if it must not resume.

        `crashed` says that it was running when its replica died.
        """
        delivered = len(choice.token_ids)
        if delivered > choice.tokens_at_last_crash:
            choice.crashes = 0
        choice.crashes, choice.tokens_at_last_crash = choice.crashes + crashed, delivered
        choice.scheduled = False
        if choice.aborted:
            self._finish_locally(choice, Finish("abort"))
        elif choice.crashes > CRASHES_BEFORE_QUARANTINE:
            # This request is to blame, so its crashes must not count against the replica.
            self._mailbox.tell_supervisor(ReplicaHealthy(choice.replica or 0))
            failure = Failure(500, "This request crashes the engine, also when it runs alone.")
            self._finish_locally(choice, Finish("error", failure=failure))
        else:
            self.meters[choice.replica].add("resumed_requests_total")
            resumed = Resumed(np.array(choice.token_ids, np.int32), choice.cumulative_logprob)
            quarantined = choice.crashes == CRASHES_BEFORE_QUARANTINE
            choice.sequence = replace(
                choice.sequence, resumed=resumed if delivered else None, quarantined=quarantined
            )
            self._unregister(choice)
            self._live[choice.sequence.id] = choice
            self._unsent[choice] = None

    def _drop(self, choices: list[Choice]) -> None:
        """Tell the schedulers to stop generating these choices."""
        by_scheduler = defaultdict(list)
        for choice in choices:
            if choice.scheduler:
                by_scheduler[choice.scheduler.address].append(choice.sequence.id)
        for address, sequence_ids in by_scheduler.items():
            self._mailbox.send(address, Drop(sequence_ids))

    def _finish_locally(self, choice: Choice, finish: Finish) -> None:
        self._finish(choice, Delta(choice.sequence.id, finish=finish), finish)

    def _finish(self, choice: Choice, last: Delta, finish: Finish) -> None:
        self._unregister(choice)
        if finish.reason == "error":
            failure = finish.failure or Failure(500, "The engine failed this request.")
            self._fail(choice.generation, failure)
        elif finish.reason == "stop" and choice.to_validate is not None:
            task = self.loop.create_task(self._validate(choice, last))
            self._validations.add(task)
            task.add_done_callback(self._validations.discard)
        else:
            choice.generation.add(choice, last)

    async def _validate(self, choice: Choice, last: Delta) -> None:
        """Check the text against a partly enforced schema, before the last delta goes out."""
        segments = join_segments(choice.to_validate or [])
        text = "".join([each.text for each in segments if each.kind == "text"])
        if choice.sequence.text.tool_format:
            calls = [(each.name, each.text) for each in segments if each.name]
            text = json.dumps(calls or [("", text)])
        try:
            await self.ask_any(ValidateText, constraint=choice.sequence.constraint, text=text)
            choice.generation.add(choice, last)
        except RequestError as error:
            self._fail(choice.generation, error.failure)

    def _fail(self, generation: Generation, failure: Failure) -> None:
        generation.fail(failure)
        self._drop_and_unregister(generation)

    def _drop_and_unregister(self, generation: Generation) -> None:
        self._drop(generation.choices)
        for choice in generation.choices:
            self._unregister(choice)

    def _count_tokens(self, generation: Generation) -> None:
        """Update the token counters. This runs at polls and at the end, never for each token."""
        for choice in generation.choices:
            if gained := len(choice.token_ids) - choice.counted_tokens:
                self.meters[choice.replica].add("generation_tokens_total", gained)
                choice.counted_tokens += gained
            if choice.uncounted_prompt_tokens and choice.weight_version is not None:  # it has run
                self.meters[choice.replica].add(
                    "prompt_tokens_total", choice.uncounted_prompt_tokens
                )
                choice.uncounted_prompt_tokens = 0

    def _release(self, generation: Generation) -> None:
        """Free a request, and record its metrics and log line. Every request ends here."""
        self._drop_and_unregister(generation)
        self._count_tokens(generation)
        self._generations.remove(generation)
        if not self._generations:
            self._on_idle()
        now, reasons = time.monotonic(), set()
        for choice in generation.choices:
            reason = choice.outcome or ("error" if generation.failure else "abort")
            reasons.add(reason)
            meter = self.meters[choice.replica or 0]
            meter.add("requests_total", 1, reason)
            meter.observe("request_seconds", (choice.finished_at or now) - generation.started_at)
        event(
            logging.INFO,
            "Request ended",
            request_id=generation.request_id,
            finish_reason=",".join(sorted(reasons)),
            prompt_tokens=generation.prompt_tokens,
            completion_tokens=generation.completion_tokens,
            seconds=round(now - generation.started_at, 3),
        )
