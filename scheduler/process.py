"""The scheduler's loop."""

import itertools
import time

from ..protocol.control import Assignment, Directory, Message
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
from .batcher import Batcher
from .job import Job

Incoming = Directory | Submit | Drop | AbortRequests | FlushCaches | Ping | StepReport


class Scheduler:
    def __init__(self, mailbox: Member[Incoming], directory: Directory) -> None:
        self._mailbox = mailbox
        self._batcher = Batcher(directory.engine.settings, mailbox.assignment.model, self._forget)
        self._jobs: dict[int, Job] = {}  # by sequence id
        self._arrivals = itertools.count()
        self._report_withheld = False  # the workers need one more step before they report
        self._meet(directory)

    def handle(self, message: Incoming) -> None:
        match message:
            case StepReport():
                self._batcher.commit(message, time.monotonic())
                self.dispatch()
            case Submit():
                for sequence in message.sequences:
                    self._accept(sequence)
            case Drop():
                self._abort([self._jobs[i] for i in set(message.sequence_ids) if i in self._jobs])
            case AbortRequests(prefix):
                self._abort(
                    [
                        job
                        for job in self._jobs.values()
                        if job.sequence.request_id.startswith(prefix)
                    ]
                )
            case FlushCaches():
                if message.prefixes:
                    self._batcher.seating.pool.flush()
                self._answer(message, Answer(call_id=message.call_id))
            case Ping():
                self._answer(message, self._load(message.call_id))
            case Directory():
                self._meet(message)

    def dispatch(self) -> None:
        """Keep the workers one step ahead, then tell the detokenizers."""
        while len(self._batcher.flights) < 2:
            step = self._batcher.plan()
            if step.runs or self._report_withheld or step.vacated_rows or step.ended_ids:
                for worker in self._workers:
                    self._mailbox.send(worker, step)
            self._report_withheld = step.runs
            if not step.runs:
                break
        for front, committed in self._batcher.outbox.take().items():
            self._mailbox.send(self._detokenizers[front], committed)

    def _accept(self, sequence: Sequence) -> None:
        job = self._jobs[sequence.id] = Job(sequence, next(self._arrivals))
        self._batcher.waiting.push(job)

    def _abort(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._batcher.end(job, "abort")

    def _forget(self, job: Job) -> None:
        del self._jobs[job.sequence.id]

    def _load(self, call_id: int) -> Load:
        batcher, pool = self._batcher, self._batcher.seating.pool
        return Load(
            call_id=call_id,
            running=len(batcher.seating.jobs),
            waiting=len(batcher.waiting),
            waiting_grammar=0,
            pages_in_use=pool.size - pool.available,
            generated_tokens=batcher.generated_tokens,
            preemptions=batcher.preemptions,
        )

    def _answer(self, call: Call, answer: Message) -> None:
        self._mailbox.send(self._fronts[call.front], answer)

    def _meet(self, directory: Directory) -> None:
        self._workers = [peer.address for peer in directory.find("worker")]
        self._fronts = [peer.address for peer in directory.find("front")]
        self._detokenizers = [peer.address for peer in directory.find("detokenizer")]


def run(assignment: Assignment) -> None:
    mailbox = Member[Incoming](assignment, Incoming)
    mailbox.say_hello()
    directory, early = mailbox.await_directory()
    scheduler = Scheduler(mailbox, directory)
    for message in early:
        scheduler.handle(message)
    while True:
        scheduler.dispatch()
        mailbox.wait(None)
        for message in mailbox.drain():
            scheduler.handle(message)
