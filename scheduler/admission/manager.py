"""The scheduler's entry point to admission: it holds requests until their grammars are ready."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.control import Message
from ...protocol.errors import Failure
from ...protocol.grammars import (
    CheckGrammar,
    Compile,
    CompilerResult,
    GrammarChecked,
    MaskFailed,
    TryGrammar,
    TryValidation,
    ValidateText,
)
from ...protocol.sequences import Answer, Call
from ...protocol.settings import EngineConfig
from ..request import Request
from ..scheduler import Scheduler
from .compilers import CompileError, CompilerPool, Task
from .grammars import Claim, GrammarCache, GrammarEntry, failure_of


class GrammarManager:
    def __init__(
        self,
        settings: EngineConfig,
        scheduler: Scheduler,
        compilers: CompilerPool,
        propose: Callable[[Compile, float], None],
        answer: Callable[[Call, Message], None],
    ) -> None:
        self._timeout = settings.grammar_compile_timeout
        self._scheduler = scheduler
        self._answer = answer
        self._claims: dict[Request, Claim] = {}
        self.compilers = compilers
        self.cache = GrammarCache(
            settings,
            compilers,
            propose,
            scheduler.running.changes.evict_grammar,
            scheduler.meter,
            time.monotonic,
        )

    def hold(self, request: Request, replayed: bool) -> None:
        """Once its grammar is ready, the request joins the waiting queue, in order of arrival."""

        def resolve(outcome: GrammarEntry | Failure) -> None:
            arrived_at, request.queued_at = request.queued_at, time.monotonic()
            self._scheduler.meter.observe("grammar_wait_seconds", request.queued_at - arrived_at)
            if isinstance(outcome, Failure):
                self._scheduler.end(request, "error", outcome)
            elif (max_tokens := request.sequence.sampling.max_tokens) < outcome.fewest_tokens:
                message = (
                    f"No valid reply fits: the shortest takes {outcome.fewest_tokens} tokens with "
                    f"its EOS, and the limit is {max_tokens}."
                )
                self._scheduler.end(
                    request, "error", Failure(400, message, "complete_within_budget")
                )
            else:
                request.grammar_id, request.unenforced = outcome.id, outcome.unenforced
                if outcome.skips_space:
                    for each in request.search.members if request.search else [request]:
                        text = replace(each.sequence.text, skips_space=True)
                        each.sequence = replace(each.sequence, text=text)
                self._scheduler.enqueue(request)

        assert request.sequence.constraint
        claim = self._claims[request] = Claim(resolve, owed=replayed)
        self.cache.claim(request.sequence.constraint, claim)

    def release(self, request: Request) -> None:
        if claim := self._claims.pop(request, None):
            self.cache.release(claim)

    def on_mask_failed(self, request: Request, message: MaskFailed) -> None:
        if message.stuck and (grammar := self._claims[request].grammar):
            self.cache.note_stuck_mask(grammar)
        self._scheduler.end(request, "error", message.failure)

    def check(self, call: CheckGrammar) -> None:
        cached = True

        def resolve(outcome: GrammarEntry | Failure) -> None:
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

        claim = Claim(resolve)
        self.cache.claim(call.constraint, claim)
        cached = False  # if the grammar was cached, `resolve` has already run

    def validate(self, call: ValidateText) -> None:
        self._try(call, TryValidation(call.constraint, call.text), Answer(call_id=call.call_id))

    def _try(self, call: Call, order: TryGrammar | TryValidation, success: Answer) -> None:
        def finish(_: Task, outcome: CompilerResult | CompileError) -> None:
            if failure := failure_of(outcome, self._timeout):
                self._answer(call, Answer(call_id=call.call_id, failure=failure))
            elif isinstance(success, GrammarChecked) and isinstance(outcome, CompilerResult):
                self._answer(call, replace(success, accepted=outcome.accepted))
            else:
                self._answer(call, success)

        # A text to validate is the reply of a request that has already run.
        self.compilers.submit(Task(order, finish, owed=lambda: isinstance(order, TryValidation)))
