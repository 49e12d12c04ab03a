"""The scheduler process: its message loop, around `Scheduler`."""

import gc
import itertools
import time
from collections import defaultdict

from torch.distributed import ProcessGroupGloo

from ..protocol.adapters import AdapterPart, FetchAdapter, WriteAdapter
from ..protocol.collectives import join_gloo
from ..protocol.control import Directory, Message, ProcessConfig, ReplicaHealthy
from ..protocol.errors import Failure
from ..protocol.grammars import CheckGrammar, MaskFailed, ValidateText, Verdicts
from ..protocol.mailbox import ProcessMailbox
from ..protocol.metrics import Meter, Poll, Samples
from ..protocol.pauses import MemorySet
from ..protocol.quarantine import EndIsolation, Isolate
from ..protocol.sequences import (
    AbortRequests,
    Answer,
    Call,
    Drop,
    Ending,
    FetchImage,
    FlushCaches,
    ImagePixels,
    Load,
    Ping,
    ReplyAddresses,
    Scheduled,
    Submit,
)
from ..protocol.sharing import with_repeats
from ..protocol.steps import Checksum, Step, StepReport, TransfersDone
from ..protocol.weights import LoadProgress, WeightsLoaded
from .admission.compilers import CompilerNews, CompilerPool
from .admission.manager import GrammarManager
from .admission.rounds import Rounds
from .beam_search import BeamSearch
from .isolation import Isolation, Work
from .maintenance import Maintenance
from .request import Request
from .scheduler import Scheduler
from .workers import Workers

FromFronts = Work | ImagePixels | FlushCaches | Ping | ValidateText | Isolate | EndIsolation
OfSteps = StepReport | Checksum | TransfersDone | MaskFailed
FromWorkers = OfSteps | LoadProgress | WeightsLoaded | MemorySet | Samples
Incoming = FromFronts | FromWorkers | CompilerNews | Verdicts | AdapterPart | Directory | Poll


class SchedulerProcess:
    def __init__(
        self,
        mailbox: ProcessMailbox[Incoming],
        directory: Directory,
        group: ProcessGroupGloo | None,
    ) -> None:
        self._mailbox, self._config = mailbox, mailbox.process_config
        self._settings = settings = directory.engine.settings
        self._meter = Meter(self._config.replica)
        self._workers = Workers(mailbox, directory)
        self._scheduler = Scheduler(
            settings, self._config.model, directory.engine.spec, self._meter, self._on_end
        )
        compilers = CompilerPool(
            settings.grammar_compile_timeout,
            mailbox.send,
            mailbox.address,
            self._config.supervisor,
            time.monotonic,
        )
        rounds = Rounds(group, [peer.admission for peer in self._workers.peers], mailbox.address)
        self._grammars = GrammarManager(
            settings, self._scheduler, compilers, rounds.propose, self._answer
        )
        self._requests: dict[int, Request] = {}  # by sequence id
        self._routes: dict[int, ReplyAddresses] = {}  # by front
        self._found_queue_full: dict[str, bool] = {}  # by front: at its last submission
        self._arrivals = itertools.count()
        self._report_withheld = False  # the workers need one more step before they report
        self._reported_healthy = False
        self._isolation = Isolation()
        self._maintenance = Maintenance(
            self._config.id, self._scheduler, self._workers, mailbox.tell_supervisor
        )
        self._isolated_from = 0  # the first arrival that may run
        self._follow_directory(directory)

    def serve(self) -> None:
        compilers = self._grammars.compilers
        self._mailbox.spin_through_brief_waits(self._settings)
        while True:
            self._dispatch()
            deadlines = [d for d in (compilers.next_deadline(), self._workers.next_deadline()) if d]
            self._mailbox.wait(max(min(deadlines) - time.monotonic(), 0) if deadlines else None)
            for message in self._mailbox.drain():
                self.handle(message)
            compilers.expire()
            self._workers.check_deadline()

    def handle(self, message: Incoming) -> None:
        if self._isolation.calls and isinstance(message, Work) and self._isolation.defers(message):
            return
        match message:
            case StepReport():
                self._commit(message)
            case Checksum(rank, value):
                self._workers.note_checksum(rank, value)
            case TransfersDone():
                self._scheduler.note_transfers(message)
            case Submit():
                self._accept(message)
            case ImagePixels(front, pixels):
                self._scheduler.pixels.receive(front, pixels)
            case Drop():
                self._abort(
                    [self._requests[i] for i in message.sequence_ids if i in self._requests]
                )
            case AbortRequests(prefix):
                requests = self._requests.values()
                self._abort(
                    [
                        request
                        for request in requests
                        if request.sequence.request_id.startswith(prefix)
                    ]
                )
            case FlushCaches():
                if message.prefixes:
                    self._scheduler.cache.pool.flush()
                if message.grammars:
                    self._grammars.cache.flush()
                self._answer(message, Answer(call_id=message.call_id))
            case Ping():
                self._answer(message, self._load(message.call_id))
            case CheckGrammar():
                self._grammars.check(message)
            case ValidateText():
                self._grammars.validate(message)
            case MaskFailed():
                if request := self._requests.get(message.sequence_id):
                    self._grammars.on_mask_failed(request, message)
            case Verdicts():
                self._grammars.cache.decide(message)
            case AdapterPart():
                self._pass_on(message)
            case Isolate():
                self._isolation.calls.append(message)
            case EndIsolation(front):
                self._end_isolation({front})
            case LoadProgress():
                self._workers.note_progress(message)
            case WeightsLoaded():
                self._workers.note_loaded(message)
                self._scheduler.cache.forget_prefixes()
            case MemorySet():
                self._workers.note_memory_set(message)
            case Poll(number):
                self._send_samples(number)
                self._workers.probe()
            case Samples():
                self._workers.note_awake()
            case Directory():
                self._follow_directory(message)
            case _:
                self._grammars.compilers.receive(message)

    def _commit(self, report: StepReport) -> None:
        now = time.monotonic()
        self._meter.observe("step_seconds", self._workers.note_report(now))
        self._workers.note_checksum(0, report.checksum)
        if report.mask_seconds:
            self._meter.observe("mask_seconds", report.mask_seconds)
        if report.shared_tokens:
            self._meter.add("shared_prefix_tokens_total", report.shared_tokens)
        self._scheduler.update(report, now)
        self._dispatch()

    def _dispatch(self) -> None:
        """Keep the workers one step ahead, then tell the detokenizers."""
        scheduler, workers = self._scheduler, self._workers
        isolation, directory = self._isolation, self._directory
        isolating = isolation.calls and not isolation.granted and not self._grammars.cache.busy
        if isolating:
            self._isolated_from = next(self._arrivals)
            scheduler.retract_all()
            scheduler.adapters.suspend()
        scheduler.waiting.hold_back(self._isolated_from)
        stopped = self._maintenance.stops_steps(directory)
        while len(scheduler.in_flight) < 2:
            step = scheduler.empty_step() if stopped else scheduler.schedule(time.monotonic())
            self._announce_new_requests(step)
            if step.runs or step.changes_rows or step.transfers or self._report_withheld:
                workers.run(step, int(scheduler.table.length[step.decode_rows].sum()))
            self._report_withheld = step.runs
            if not step.runs:
                break
        while scheduler.adapters.to_fetch:
            self._fetch(scheduler.adapters.to_fetch.pop(0), 0)
        while scheduler.pixels.to_fetch:
            front, digest = scheduler.pixels.to_fetch.popleft()
            self._mailbox.send(self._routes[front].front, FetchImage(self._mailbox.address, digest))
        for front, committed in scheduler.outbox.take(self._config.id):
            self._mailbox.send(self._routes[front].detokenizer, committed)
        if stopped and not scheduler.in_flight:
            self._maintenance.advance(directory)
        if isolating and not scheduler.in_flight:
            isolation.granted = True
            self._answer(isolation.calls[0], Answer(call_id=isolation.calls[0].call_id))

    def _fetch(self, serial: int, index: int) -> None:
        self._mailbox.tell_supervisor(FetchAdapter(self._mailbox.address, serial, index))

    def _pass_on(self, part: AdapterPart) -> None:
        """One part is under way at a time, so steps run between them."""
        adapters = self._scheduler.adapters
        if not part.count:
            for request in adapters.lost(part.serial):
                self._scheduler.end(request, "error", Failure(404, "The adapter was unloaded."))
            return
        slot = adapters.slots[part.serial]
        self._workers.write_adapter(WriteAdapter(slot, part.index == 0, part.matrices))
        if part.index + 1 < part.count:
            self._fetch(part.serial, part.index + 1)
        else:
            adapters.loaded(part.serial)

    def _end_isolation(self, fronts: set[str]) -> None:
        deferred = self._isolation.end(fronts)
        if not self._isolation.calls:
            self._isolated_from = 0
            self._scheduler.adapters.resume()
        for message in deferred:
            self.handle(message)

    def _announce_new_requests(self, step: Step) -> None:
        """Tell the fronts which requests have started, for weight updates and after a crash."""
        scheduled = defaultdict(list)
        for new_request in step.new_requests:
            sequence = self._requests[new_request.sequence_id].sequence
            scheduled[sequence.front].append(sequence.id)
        for front, sequence_ids in scheduled.items():
            self._mailbox.send(self._routes[front].front, Scheduled(sequence_ids))

    def _accept(self, submit: Submit) -> None:
        if submit.route.front in self._mailbox.gone:
            return
        limit = self._settings.max_queued_requests
        if not submit.continued:
            queued = len(self._requests) - self._settings.max_num_seqs
            self._found_queue_full[submit.route.front] = not submit.replayed and queued >= limit
        full = self._found_queue_full[submit.route.front]
        requests = [
            Request(sequence, next(self._arrivals), time.monotonic())
            for sequence in with_repeats(submit.sequences)
        ]
        self._requests |= {request.sequence.id: request for request in requests}
        for i, request in enumerate(requests):
            sequence = request.sequence
            self._routes[sequence.front] = submit.route
            if request.search:
                continue  # a later member of a beam search: it only receives a result
            if sequence.beam:
                BeamSearch(requests[i : i + sequence.beam.width], self._config.model.eos_ids)
            if full:
                self._scheduler.end(request, "error", Failure.queue_full(limit))
            elif sequence.constraint:
                self._grammars.hold(request, submit.replayed)
            else:
                self._scheduler.enqueue(request)

    def _abort(self, requests: list[Request]) -> None:
        for request in requests:
            self._scheduler.end(request, "abort")

    def _on_end(self, request: Request, ending: Ending) -> None:
        del self._requests[request.sequence.id]
        self._grammars.release(request)
        if (
            not self._reported_healthy
            and (len(request.token_ids) > request.prompt_len or ending.pooled)
            and ending.reason != "error"
        ):
            self._reported_healthy = True
            self._mailbox.tell_supervisor(ReplicaHealthy(self._config.replica or 0))

    def _load(self, call_id: int) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        unadmitted = (request for request in self._requests.values() if request.grammar_id is None)
        return Load(
            call_id=call_id,
            running=len(scheduler.table.requests),
            waiting=len(scheduler.waiting)
            + scheduler.adapters.num_waiting
            + scheduler.pixels.num_waiting,
            waiting_grammar=sum(
                bool(request.sequence.constraint)
                and (not request.search or request is request.search.lead)
                for request in unadmitted
            ),
            pages_in_use=pool.size - pool.available,
            generated_tokens=scheduler.output_processor.generated_tokens,
            preemptions=scheduler.preemptions,
        )

    def _send_samples(self, poll: int) -> None:
        load, meter = self._load(0), self._meter
        meter.add("replica_up")
        pause = self._directory.pause
        meter.add("replica_paused", bool(pause and pause.stopped))
        meter.add("replica_asleep", bool(pause and pause.released))
        meter.add("requests_running", load.running)
        meter.add("requests_waiting", load.waiting)
        meter.add("requests_waiting_grammar", load.waiting_grammar)
        meter.add("requests_waiting_adapter", self._scheduler.adapters.num_waiting)
        meter.add("kv_cache_usage_ratio", load.pages_in_use / self._scheduler.cache.pool.size)
        if host := self._scheduler.cache.host:
            meter.add("host_cache_usage_ratio", host.usage)
        self._mailbox.tell_supervisor(Samples(self._config.id, poll, meter.take()))

    def _answer(self, call: Call, answer: Message) -> None:
        self._mailbox.send(call.reply_to, answer)

    def _follow_directory(self, directory: Directory) -> None:
        self._directory = directory
        outbox, lengths = self._scheduler.outbox, self._scheduler.table.length
        if (version := directory.weights.version) != outbox.weight_version:
            outbox.weight_version = version
            for request in (each for each in self._requests.values() if each.opened):
                length = len(request.token_ids) if request.row is None else lengths[request.row]
                outbox.note_new_weights(request, int(length), version)
        gone = {peer.id for peer in self._mailbox.follow(directory)}
        self._abort(
            [request for request in self._requests.values() if request.sequence.front in gone]
        )
        self._end_isolation(self._mailbox.gone)
        compilers = directory.find("compiler", self._config.replica)
        self._grammars.compilers.meet([peer.address for peer in compilers])


def run(process_config: ProcessConfig) -> None:
    mailbox = ProcessMailbox[Incoming](process_config, Incoming)
    group = None
    if process_config.settings.grammar_backend != "none":
        ranks = process_config.settings.tensor_parallel_size
        group = join_gloo(process_config, "admission", member=ranks, size=ranks + 1)
    mailbox.say_hello()
    directory, early = mailbox.await_directory()
    scheduler = SchedulerProcess(mailbox, directory, group)
    gc.freeze()
    for message in early:
        scheduler.handle(message)
    scheduler.serve()
