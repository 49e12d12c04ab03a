"""The worker's loop."""

import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.control import Assignment, Directory, Engine, Progress
from ..protocol.mailbox import Member
from ..protocol.options import LogprobOptions
from ..protocol.sequences import Drawn, Logprobs
from ..protocol.steps import Step, StepReport
from .grammar.constraints import Constraints
from .grammar.masks import Plan
from .runner import Runner
from .sampling.sampler import Draw, Sampler
from .startup import build
from .transfer import Fence

Incoming = Directory | Step
Scores = list[Callable[[], Logprobs]]  # the pieces of one chunk, still on their way to the host


@dataclass
class Launched:
    rows: np.ndarray
    plan: Plan | None
    draw: Draw | None  # None when the step samples no row
    scores: list[Scores]
    fence: Fence


class Worker:
    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        constraints: Constraints | None,
        report: Callable[[StepReport], None],
    ) -> None:
        self._runner = runner
        self._sampler = sampler
        self._constraints = constraints
        self._report = report
        self._logprob_options: dict[int, LogprobOptions | None] = {}  # by row
        self._launched: Launched | None = None

    def step(self, step: Step) -> None:
        """Launch this step's forward pass, settle the last step meanwhile, then sample."""
        self._reseat(step)
        if not step.runs or (self._launched and self._launched.fence.passed()):
            self._settle()  # nothing to overlap with, so the scheduler need not wait
        if not step.runs:
            return
        scores = self._forward(step)
        self._settle()
        rows = step.sampled_rows()
        plan = self._constraints.masks.make(rows) if self._constraints else None
        if plan:
            self._runner.decoder.ranks.share_flags(plan.masks.late)
        draw = self._sampler.draw(rows, plan.masks if plan else None) if len(rows) else None
        self._launched = Launched(rows, plan, draw, scores, Fence(self._runner.tables.device))

    def _reseat(self, step: Step) -> None:
        if step.vacated_rows:
            self._sampler.vacate(step.vacated_rows)
        if step.ended_ids:
            self._sampler.end(step.ended_ids)
        if step.seats:
            self._runner.tables.seat(step.seats)
            self._sampler.seat(step.seats)
            self._logprob_options |= {seat.row: seat.logprobs for seat in step.seats}
        if self._constraints:
            self._constraints.reseat(step)
        if step.new_pages.size:
            self._runner.tables.add_pages(step.new_pages)

    def _forward(self, step: Step) -> list[Scores]:
        scores: defaultdict[int, Scores] = defaultdict(list)

        def score(row: int, logits: torch.Tensor, targets: torch.Tensor) -> None:
            options = self._logprob_options[row]
            assert options
            scores[row].append(self._sampler.score(logits, targets, options))

        self._runner.run(step.decode_rows, step.chunks, score)
        return list(scores.values())

    def _settle(self) -> None:
        launched, self._launched = self._launched, None
        if launched is None:
            return
        launched.fence.wait()  # the step's only wait for the device
        scores = [Logprobs.join([piece() for piece in chunk]) for chunk in launched.scores]
        if launched.draw is None:
            nothing = np.empty(0, np.int32)
            self._report(StepReport(nothing, Drawn(nothing), scores))
            return
        settled = launched.draw.settle()
        counts, drawn, failures = settled.counts, settled.drawn, settled.failures
        if plan := launched.plan:
            drawn = replace(drawn, satisfied=np.repeat(plan.satisfied, counts))
            failures = failures | plan.failures
        self._report(StepReport(counts, drawn, scores, failures))
        if plan and self._constraints:
            self._constraints.masks.commit(np.repeat(launched.rows, counts), drawn.token_ids)


@torch.inference_mode()
def run(assignment: Assignment) -> None:
    mailbox = Member[Incoming](assignment, Incoming)
    settings, runner, sampler = build(
        assignment, lambda text: mailbox.tell_supervisor(Progress(text))
    )
    constraints = None
    if settings.grammar_backend != "none":
        constraints = Constraints(assignment, settings, f"{mailbox.address}-admission")
    gc.freeze()
    engine = Engine(settings, sampler.features, sampler.observers)
    mailbox.say_hello(engine, admission=constraints.store.address if constraints else "")
    directory, early = mailbox.await_directory()
    scheduler = directory.find("scheduler")[0].address
    worker = Worker(runner, sampler, constraints, lambda report: mailbox.send(scheduler, report))
    while True:
        message = early.pop(0) if early else mailbox.receive()
        if isinstance(message, Step):
            worker.step(message)
