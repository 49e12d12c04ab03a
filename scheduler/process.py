"""The scheduler's loop."""

import gc
import itertools
import time

from torch.distributed import ProcessGroupGloo

from ..protocol.collectives import join_gloo
from ..protocol.control import Assignment, Directory, Message
from ..protocol.grammars import CheckGrammar, Tried, ValidateText, Verdicts
from ..protocol.mailbox import Member
from ..protocol.sequences import (
    AbortRequests,
    Answer,
    Call,
    Drop,
    FlushCaches,
    Load,
    Ping,
    Sequence,
    Submit,
)
from ..protocol.steps import StepReport
from .admission.compilers import CompilerPool
from .admission.desk import AdmissionDesk
from .admission.rounds import Rounds
from .batcher import Batcher
from .job import Job

FromFronts = Submit | Drop | AbortRequests | FlushCaches | Ping | CheckGrammar | ValidateText
Incoming = FromFronts | StepReport | Tried | Verdicts | Directory


class Scheduler:
    def __init__(
        self, mailbox: Member[Incoming], directory: Directory, group: ProcessGroupGloo | None
    ) -> None:
        settings, assignment = directory.engine.settings, mailbox.assignment
        self._mailbox = mailbox
        self._batcher = Batcher(settings, assignment.model, self._forget)
        compilers = CompilerPool(
            settings.grammar_compile_timeout, mailbox.send, assignment.supervisor, time.monotonic
        )
        rounds = Rounds(
            group, [peer.admission for peer in directory.find("worker")], mailbox.address
        )
        self._desk = AdmissionDesk(settings, self._batcher, compilers, rounds.propose, self._answer)
        self._jobs: dict[int, Job] = {}  # by sequence id
        self._arrivals = itertools.count()
        self._report_withheld = False  # the workers need one more step before they report
        self._directory = directory
        self._meet(directory)

    def serve(self) -> None:
        compilers = self._desk.compilers
        while True:
            self._dispatch()
            deadline = compilers.next_deadline()
            self._mailbox.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
            for message in self._mailbox.drain():
                self.handle(message)
            compilers.expire()

    def handle(self, message: Incoming) -> None:
        match message:
            case StepReport():
                self._batcher.commit(message, time.monotonic())
                self._dispatch()
            case Submit():
                for sequence in message.sequences:
                    self._accept(sequence)
            case Drop():
                self._abort([self._jobs[i] for i in message.sequence_ids if i in self._jobs])
            case AbortRequests(prefix):
                jobs = self._jobs.values()
                self._abort([job for job in jobs if job.sequence.request_id.startswith(prefix)])
            case FlushCaches():
                if message.prefixes:
                    self._batcher.seating.pool.flush()
                if message.grammars:
                    self._desk.cache.flush()
                self._answer(message, Answer(call_id=message.call_id))
            case Ping():
                self._answer(message, self._load(message.call_id))
            case CheckGrammar():
                self._desk.check(message)
            case ValidateText():
                self._desk.validate(message)
            case Tried():
                self._desk.compilers.receive(message)
            case Verdicts():
                self._desk.cache.decide(message)
            case Directory():
                self._meet(message)

    def _dispatch(self) -> None:
        """Keep the workers one step ahead, then tell the detokenizers."""
        while len(self._batcher.flights) < 2:
            step = self._batcher.plan()
            if step.runs or step.frees or self._report_withheld:
                for worker in self._workers:
                    self._mailbox.send(worker, step)
            self._report_withheld = step.runs
            if not step.runs:
                break
        for front, committed in self._batcher.outbox.take().items():
            self._mailbox.send(self._detokenizers[front], committed)

    def _accept(self, sequence: Sequence) -> None:
        job = self._jobs[sequence.id] = Job(sequence, next(self._arrivals))
        if sequence.constraint:
            self._desk.hold(job)
        else:
            self._batcher.waiting.push(job)

    def _abort(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._batcher.end(job, "abort")

    def _forget(self, job: Job) -> None:
        del self._jobs[job.sequence.id]
        self._desk.release(job)

    def _load(self, call_id: int) -> Load:
        batcher, pool = self._batcher, self._batcher.seating.pool
        running, waiting = len(batcher.seating.jobs), len(batcher.waiting)
        return Load(
            call_id=call_id,
            running=running,
            waiting=waiting,
            waiting_grammar=len(self._jobs) - running - waiting,
            pages_in_use=pool.size - pool.available,
            generated_tokens=batcher.generated_tokens,
            preemptions=batcher.preemptions,
        )

    def _answer(self, call: Call, answer: Message) -> None:
        self._mailbox.send(self._fronts[call.front], answer)

    def _meet(self, directory: Directory) -> None:
        for gone in set(self._directory.peers) - set(directory.peers):
            self._mailbox.disconnect(gone.address)
        self._directory = directory
        self._workers = [peer.address for peer in directory.find("worker")]
        self._fronts = [peer.address for peer in directory.find("front")]
        self._detokenizers = [peer.address for peer in directory.find("detokenizer")]
        self._desk.compilers.meet([peer.address for peer in directory.find("compiler")])


def run(assignment: Assignment) -> None:
    mailbox = Member[Incoming](assignment, Incoming)
    group = None
    if assignment.settings.grammar_backend != "none":
        ranks = assignment.settings.tensor_parallel_size
        group = join_gloo(assignment, "admission", member=ranks, size=ranks + 1)
    mailbox.say_hello()
    directory, early = mailbox.await_directory()
    scheduler = Scheduler(mailbox, directory, group)
    gc.freeze()
    for message in early:
        scheduler.handle(message)
    scheduler.serve()
