"""Submits sequences to the schedulers, and passes their output on to each `Generation`.

The client keeps every live sequence with the tokens delivered so far. If a replica or the
detokenizer dies, it submits the sequence again, and generation resumes after those tokens. It
holds sequences back during a pause, while the weights change, and while suspects are tried.
"""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....protocol.control import Directory, Peer, ReplicaHealthy
from ....protocol.errors import Failure, RequestError
from ....protocol.grammars import ValidateText
from ....protocol.logs import event
from ....protocol.mailbox import ProcessMailbox
from ....protocol.metrics import Meter, Samples
from ....protocol.pauses import PauseConfirmed
from ....protocol.quarantine import EndIsolation, Isolate
from ....protocol.recoveries import recovered
from ....protocol.sequences import (
    AbortRequests,
    Call,
    Delta,
    Drop,
    FetchImage,
    Finish,
    ImagePixels,
    ReplyAddresses,
    Resumed,
    Sequence,
    Submit,
    join_segments,
)
from ....protocol.sharing import PART_SEQUENCES, in_parts, without_repeats
from ....protocol.vision import Pixels
from ....protocol.weights import Drained
from .adapters import AdapterTable
from .generation import Choice, Generation
from .images import OpenImages
from .router import ReplicaRouter
from .rpc import RpcClient
from .suspects import Suspects

_WATCH_SECONDS = 0.01  # between two looks at a trial or a drain, which are rare
_MAX_CALLS = 4  # of one question, if the replica dies each time


class EngineClient:
    def __init__(self, mailbox: ProcessMailbox[Any], directory: Directory) -> None:
        self.loop = asyncio.get_running_loop()
        self.process_config = mailbox.process_config
        self.rank = mailbox.process_config.rank
        self.rpc = RpcClient(mailbox)
        self.adapters = AdapterTable(mailbox.process_config.id, mailbox.tell_supervisor)
        self.images = OpenImages()
        self.shutdown_failure: Failure | None = None  # set once the server is stopping
        self._on_idle: Callable[[], object] = lambda: None
        self._mailbox = mailbox
        # Sequence ids start at a random number, so that other and earlier fronts use other ids.
        self._ids = itertools.count(secrets.randbits(62))
        self._generations: set[Generation] = set()
        self._live: dict[int, Choice] = {}  # unfinished choices, by sequence id
        # Live choices that are held back, or wait for a replica or the detokenizer, in order.
        self._unsent: dict[Choice, None] = {}
        self._router = ReplicaRouter()
        replicas = [None, *range(directory.engine.settings.data_parallel_size)]
        self.meters = {replica: Meter(replica) for replica in replicas}
        self._tasks: set[asyncio.Task[None]] = set()
        self._suspects = Suspects()
        self._trying_suspects = False
        # During a pause or a weight update, the only requests that schedulers may hold.
        self._draining: set[Generation] | None = None
        self._aborts = 0  # see `Pause.aborts`
        self._directory_changed = asyncio.Event()
        self.update_directory(directory)

    @property
    def can_serve(self) -> bool:
        return bool(self.schedulers and self.detokenizer)

    def submit(self, groups: list[list[Sequence]], images: dict[bytes, Pixels]) -> Generation:
        """Start one request. `groups` has the sequences of each of its prompts."""
        if self.shutdown_failure:
            raise RequestError.of(self.shutdown_failure)
        settings = self.directory.engine.settings
        if len(self._unsent) >= settings.max_queued_requests + settings.max_num_seqs:
            raise RequestError.of(Failure.queue_full(settings.max_queued_requests))
        if settings.enable_lora:
            groups = [[*map(self.adapters.pin, group)] for group in groups]
        generation = Generation(groups, self.abort, self._release)
        self._generations.add(generation)
        if images:
            self.images.hold(generation, images)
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
        for front in self.directory.find("front"):
            if front.rank != self.rank:
                self._mailbox.send(front.address, AbortRequests(prefix))

    def abort_unsent(self, prefix: str) -> None:
        """For another front's `abort_requests`: no scheduler knows of these."""
        self.abort([c for c in self._unsent if c.sequence.request_id.startswith(prefix)])

    async def ask_each(self, question: type[Call], **fields: Any) -> list[Any]:
        """Ask every replica that is up. One that dies before it answers is left out."""
        asked = (self.rpc.ask(peer.address, question, fields) for peer in self.schedulers)
        return [answer for answer in await asyncio.gather(*asked) if answer]

    async def ask_any(self, question: type[Call], each: bool = False, **fields: Any) -> Any:
        """Return one replica's answer, waiting for a restart if needed. `each` asks them all."""
        for _ in range(_MAX_CALLS):
            while not self.schedulers or (self.shutdown_failure and not self._generations):
                if self.shutdown_failure and not self._generations:
                    raise RequestError.of(self.shutdown_failure)
                await self._directory_changed.wait()
            peers = self.schedulers if each else self.schedulers[:1]
            asked = (self.rpc.ask(peer.address, question, fields) for peer in peers)
            if answer := next(filter(None, await asyncio.gather(*asked)), None):
                return answer
            self._excuse(peers)
        recovered("crashing_request", f"The replica died at each {question.__name__}")
        raise RequestError("The engine died each time that it was given this.", status=503)

    async def ask_supervisor(self, question: type[Call], **fields: Any) -> Any:
        return await self.rpc.ask(self._mailbox.process_config.supervisor, question, fields)

    def on_scheduled(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if choice := self._live.get(sequence_id):
                choice.scheduled = True

    def on_fetch_image(self, fetch: FetchImage) -> None:
        if pixels := self.images.by_digest.get(fetch.digest):
            self._mailbox.send(fetch.reply_to, ImagePixels(self.process_config.id, pixels))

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
        self.adapters.follow(self.directory.adapters, self._live.values())
        series = [each for meter in self.meters.values() for each in meter.take()]
        self._mailbox.tell_supervisor(Samples(self._mailbox.process_config.id, number, series))

    def update_directory(self, directory: Directory) -> None:
        """Take the new list of processes. Resubmit the sequences of dead ones, and any unsent."""
        gone = self._mailbox.follow(directory)
        self.directory = directory
        self.adapters.follow(directory.adapters, self._live.values())
        self.schedulers = directory.find("scheduler")
        mine = (peer for peer in directory.find("detokenizer") if peer.rank == self.rank)
        self.detokenizer = next(mine, None)
        self.rpc.abandon({peer.address for peer in gone})
        self._directory_changed.set()
        self._directory_changed.clear()

        if gone:
            self._recover(gone)
        if directory.next_weights or directory.pause:
            self._hold_back(directory)
        else:
            self._draining = None
        if not self._trying_suspects and self._suspects_to_try():
            self._trying_suspects = True
            self._spawn(self._try_suspects())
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

    def _send(self, choices: list[Choice], replayed: bool, isolated: Peer | None = None) -> None:
        """Send each choice, or hold it back.

        Either way it gets a new sequence id, so that output for an older id is ignored.
        """
        schedulers = [isolated] if isolated else self.schedulers
        may_send = self.can_serve and (isolated or not self._trying_suspects)
        batches: defaultdict[Peer, list[Sequence]] = defaultdict(list)
        for choice in choices:
            self._unregister(choice)
            choice.sequence = replace(
                choice.sequence, id=next(self._ids), front=self._mailbox.process_config.id
            )
            self._live[choice.sequence.id] = choice
            if may_send and (self._draining is None or choice.generation in self._draining):
                choice.scheduler = self._router.choose(choice.sequence, schedulers, len(choices))
                choice.replica = choice.scheduler.replica
                self._router.load[choice.scheduler.id] += 1
                batches[choice.scheduler].append(choice.sequence)
            else:
                self._unsent[choice] = None
        for scheduler, sequences in batches.items():
            assert self.detokenizer
            route = ReplyAddresses(self._mailbox.address, self.detokenizer.address)
            for i, part in enumerate(in_parts(sequences)):
                submit = Submit(without_repeats(part), route, replayed, continued=i > 0)
                self._mailbox.send(scheduler.address, submit)

    def _unregister(self, choice: Choice) -> None:
        self._live.pop(choice.sequence.id, None)
        self._unsent.pop(choice, None)
        if choice.scheduler:
            self._router.load[choice.scheduler.id] -= 1
        choice.scheduler = None

    def _recover(self, gone: set[Peer]) -> None:
        """Take back the choices that the dead processes held."""
        all_lost = any(peer.role == "detokenizer" and peer.rank == self.rank for peer in gone)
        lost = [c for c in self._live.values() if c.scheduler and (all_lost or c.scheduler in gone)]
        self._excuse([*{c.scheduler for c in lost if c.scheduler and c.scheduler in gone}])
        trial = self._suspects.trial
        ends_trial = trial is not None and (all_lost or trial.scheduler in gone)
        if culprit := self._suspects.note_crash(lost, ends_trial):
            message = "This request crashes the engine, also when it runs alone."
            recovered("crashing_request", message, request_id=culprit.request_id)
            self._fail(culprit, Failure(500, message))
            lost = [choice for choice in lost if choice.generation is not culprit]
        for choice in lost:
            self.meters[choice.replica].add("resumed_requests_total", not choice.aborted)
        self._take_back(lost)

    def _excuse(self, schedulers: list[Peer]) -> None:
        """A request may be to blame for their deaths, and must not be able to end the server."""
        for scheduler in schedulers:
            self._mailbox.tell_supervisor(ReplicaHealthy(scheduler.replica or 0))

    def _take_back(self, choices: list[Choice]) -> None:
        """Queue the choices to resume after their delivered tokens, ahead of those held back."""
        self._drop([choice for choice in choices if choice.scheduler in self.schedulers])
        held, self._unsent = self._unsent, {}
        for choice in choices:
            if choice.aborted:
                self._finish_locally(choice, Finish("abort"))
                continue
            resumed = Resumed(np.array(choice.token_ids, np.int32), choice.cumulative_logprob)
            choice.sequence = replace(
                choice.sequence, resumed=resumed if choice.token_ids else None
            )
            self._unregister(choice)
            self._live[choice.sequence.id], choice.scheduled = choice, False
            self._unsent[choice] = None
        self._unsent |= held

    def _suspects_to_try(self) -> list[Generation]:
        return [g for g in self._suspects.ranked() if self._draining is None or g in self._draining]

    async def _try_suspects(self) -> None:
        """Nothing else is sent meanwhile, since it might crash the detokenizer."""
        while self._suspects_to_try():
            if not self.can_serve:
                await self._directory_changed.wait()
                continue
            scheduler = self.schedulers[0]
            try:
                granted = await self.rpc.ask(scheduler.address, Isolate, {})
            except RequestError:  # the server is stopping
                return
            if granted and scheduler in self.schedulers and self.can_serve:
                tried = self._suspects.begin_trial(scheduler, self._suspects_to_try()).generations
                recovered("quarantine", "Trying requests apart from all others", count=len(tried))
                self._send([c for c in self._unsent if c.generation in tried], True, scheduler)
                while self._suspects.trial_goes_on():
                    await asyncio.sleep(_WATCH_SECONDS)
            self._mailbox.send(scheduler.address, EndIsolation(self._mailbox.address))
        self._trying_suspects = False
        self._suspects.end_trials()
        self._send(list(self._unsent), replayed=True)

    def _hold_back(self, directory: Directory) -> None:
        """A request that has started ends, with all its choices, unless a pause keeps it."""
        pause, trial = directory.pause, self._suspects.trial
        if pause and pause.aborts != self._aborts:
            self._aborts = pause.aborts
            self.abort(list(self._live.values()))
        if self._draining is None:
            self._draining = {
                each
                for each in self._generations
                if each.weight_version is not None or any(c.scheduled for c in each.choices)
            } | (trial.generations if trial else set())
        keeps = pause is not None and pause.running != "finish"
        if pause and keeps:
            # A beam search starts again, since its scores from two versions can't be compared.
            frozen = self._draining & self._generations if pause.running == "freeze" else set()
            self._draining = {each for each in frozen if not each.choices[0].sequence.beam}
            if trial:
                self._draining, self._suspects.trial = set(), None
        sent = (choice for choice in self._live.values() if choice.scheduler)
        self._take_back([choice for choice in sent if choice.generation not in self._draining])
        self._spawn(self._confirm(directory, [] if keeps else list(self._draining)))

    async def _confirm(self, directory: Directory, awaited: list[Generation]) -> None:
        for generation in awaited:
            while generation.running and not generation.failure and generation in self._generations:
                await asyncio.sleep(_WATCH_SECONDS)
                if directory is not self.directory:
                    return
        me = self.process_config.id
        if directory.next_weights:
            self._mailbox.tell_supervisor(Drained(me, directory.next_weights.serial))
        if directory.pause:
            self._mailbox.tell_supervisor(PauseConfirmed(me, directory.pause.serial))

    def _drop(self, choices: list[Choice]) -> None:
        """Tell the schedulers to stop generating these choices.

        Many go in parts, between which a step can run. Those that wait go before those that run.
        """
        by_scheduler = defaultdict(list)
        for choice in choices:
            if choice.scheduler:
                by_scheduler[choice.scheduler.address].append(choice.sequence.id)
        for address, sequence_ids in by_scheduler.items():
            for start in reversed(range(0, len(sequence_ids), PART_SEQUENCES)):
                self._mailbox.send(address, Drop(sequence_ids[start : start + PART_SEQUENCES]))

    def _finish_locally(self, choice: Choice, finish: Finish) -> None:
        self._finish(choice, Delta(choice.sequence.id, finish=finish), finish)

    def _finish(self, choice: Choice, last: Delta, finish: Finish) -> None:
        self._unregister(choice)
        if finish.reason == "error":
            failure = finish.failure or Failure(500, "The engine failed this request.")
            self._fail(choice.generation, choice.named_in(failure))
        elif finish.reason == "stop" and choice.to_validate is not None:
            self._spawn(self._validate(choice, last))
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
            self._fail(choice.generation, choice.named_in(error.failure))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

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
        self.images.release(generation)
        self._suspects.forget(generation)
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
