"""All that the scheduler's loop asks about grammars."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.control import Message
from ...protocol.errors import Failure
from ...protocol.grammars import (
    CheckGrammar,
    Compile,
    GrammarChecked,
    Tried,
    TryGrammar,
    TryValidation,
    ValidateText,
)
from ...protocol.sequences import Answer, Call
from ...protocol.settings import Settings
from ..batcher import Batcher
from ..job import Job
from .compilers import CompilerPool, Mishap, Task
from .grammars import Claim, Grammar, GrammarCache, failure_of


class AdmissionDesk:
    def __init__(
        self,
        settings: Settings,
        batcher: Batcher,
        compilers: CompilerPool,
        propose: Callable[[Compile, float], None],
        answer: Callable[[Call, Message], None],
    ) -> None:
        self._timeout = settings.grammar_compile_timeout
        self._batcher = batcher
        self._answer = answer
        self._claims: dict[Job, Claim] = {}
        self.compilers = compilers
        self.cache = GrammarCache(
            settings,
            compilers,
            propose,
            batcher.seating.note_evicted,
            batcher.meter,
            time.monotonic,
        )

    def hold(self, job: Job) -> None:
        """The job joins the waiting queue, in its place by arrival, once its grammar is ready."""

        def settle(outcome: Grammar | Failure) -> None:
            arrived_at, job.queued_at = job.queued_at, time.monotonic()
            self._batcher.meter.observe("grammar_wait_seconds", job.queued_at - arrived_at)
            if isinstance(outcome, Failure):
                self._batcher.end(job, "error", outcome)
            else:
                job.grammar_id = outcome.id
                self._batcher.waiting.push(job)

        assert job.sequence.constraint
        claim = self._claims[job] = Claim(settle)
        self.cache.claim(job.sequence.constraint, claim)

    def release(self, job: Job) -> None:
        if claim := self._claims.pop(job, None):
            self.cache.release(claim)

    def check(self, call: CheckGrammar) -> None:
        cached = True

        def settle(outcome: Grammar | Failure) -> None:
            self.cache.release(claim)
            if isinstance(outcome, Failure):
                self._answer(call, Answer(call_id=call.call_id, failure=outcome))
                return
            checked = GrammarChecked(
                call_id=call.call_id,
                engine=outcome.engine,
                cached=cached,
                compile_seconds=outcome.compile_seconds,
                accepted=[],
            )
            if call.samples:
                self._try(call, TryGrammar(call.constraint, call.samples), checked)
            else:
                self._answer(call, checked)

        claim = Claim(settle)
        self.cache.claim(call.constraint, claim)
        cached = False  # unless it has been settled already

    def validate(self, call: ValidateText) -> None:
        self._try(call, TryValidation(call.constraint, call.text), Answer(call_id=call.call_id))

    def _try(self, call: Call, order: TryGrammar | TryValidation, success: Answer) -> None:
        def finish(_: Task, outcome: Tried | Mishap) -> None:
            if failure := failure_of(outcome, self._timeout):
                self._answer(call, Answer(call_id=call.call_id, failure=failure))
            elif isinstance(success, GrammarChecked) and isinstance(outcome, Tried):
                self._answer(call, replace(success, accepted=outcome.accepted))
            else:
                self._answer(call, success)

        self.compilers.submit(Task(order, finish))
