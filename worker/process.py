"""The worker's loop."""

import gc

import torch

from ..protocol.control import Assignment, Directory, Engine, Progress
from ..protocol.errors import StartError
<<<<<<< HEAD
from ..protocol.mailbox import Member, inbox_address
from ..protocol.metrics import Poll, Samples
from ..protocol.options import LogprobOptions
from ..protocol.sequences import Drawn, Logprobs
=======
from ..protocol.mailbox import Member
>>>>>>> ffe277a (Add speculative decoding and beam search)
from ..protocol.steps import Checksum, Step, StepReport
from ..protocol.weights import CheckWeights, LoadWeights, WeightsChecked, WeightsLoaded
from .grammar.constraints import Constraints
from .runner import Runner
from .startup import build, build_drafter
from .stepper import Stepper

<<<<<<< HEAD
Incoming = Directory | Step | CheckWeights | LoadWeights | Poll
Scores = list[Callable[[], Logprobs]]  # the pieces of one chunk, still on their way to the host


@dataclass
class Launched:
    rows: np.ndarray
    plan: Plan | None
    draw: Draw | None  # None when the step samples no row
    scores: list[Scores]
    mask_seconds: float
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
        started = time.monotonic()
        plan = self._constraints.masks.make(rows) if self._constraints else None
        mask_seconds = time.monotonic() - started if plan else 0.0
        if plan:
            self._runner.decoder.ranks.share_flags(plan.masks.late)
        draw = self._sampler.draw(rows, plan.masks if plan else None) if len(rows) else None
        self._launched = Launched(
            rows, plan, draw, scores, mask_seconds, Fence(self._runner.tables.device)
        )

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
        checksum = zlib.crc32(launched.draw.token_ids[launched.draw.wanted])
        settled = launched.draw.settle()
        counts, drawn, failures = settled.counts, settled.drawn, settled.failures
        if plan := launched.plan:
            drawn = replace(drawn, satisfied=np.repeat(plan.satisfied, counts))
            failures = failures | plan.failures
        self._report(StepReport(counts, drawn, scores, failures, checksum, launched.mask_seconds))
        if plan and self._constraints:
            self._constraints.masks.commit(np.repeat(launched.rows, counts), drawn.token_ids)
=======
Incoming = Directory | Step | CheckWeights | LoadWeights
>>>>>>> ffe277a (Add speculative decoding and beam search)


def _check_weights(runner: Runner, folder: str) -> str | None:
    try:
        runner.decoder.weights.check(folder)
    except StartError as error:
        return str(error)
    return None


@torch.inference_mode()
def run(assignment: Assignment) -> None:
    mailbox = Member[Incoming](assignment, Incoming)

    def say(text: str) -> None:
        if assignment.rank == 0:
            mailbox.tell_supervisor(Progress(text))

    settings, runners, sampler = build(assignment, say)
    runner = runners[0]
    constraints = None
    if settings.grammar_backend != "none":
<<<<<<< HEAD
        address = inbox_address(assignment.network, assignment.folder, f"{assignment.id}-admission")
        constraints = Constraints(assignment, settings, address)
=======
        constraints = Constraints(assignment, settings, f"{mailbox.address}-admission")
    drafter = build_drafter(settings, assignment.model, runners, sampler, constraints)
>>>>>>> ffe277a (Add speculative decoding and beam search)
    gc.freeze()
    engine = Engine(settings, sampler.features, sampler.observers)
    mailbox.say_hello(engine, admission=constraints.store.address if constraints else "")
    directory, early = mailbox.await_directory()
    scheduler = directory.find("scheduler", assignment.replica)[0].address

    def report(message: StepReport) -> None:
        rank = assignment.rank
        mailbox.send(scheduler, Checksum(rank, message.checksum) if rank else message)

    stepper = Stepper(runner, sampler, constraints, drafter, report)
    while True:
        match early.pop(0) if early else mailbox.receive():
            case Step() as step:
<<<<<<< HEAD
                worker.step(step)
            case Poll(number):
                mailbox.send(scheduler, Samples(assignment.id, number, []))
=======
                stepper.step(step)
>>>>>>> ffe277a (Add speculative decoding and beam search)
            case CheckWeights(weights):
                problem = _check_weights(runner, weights.folder)
                mailbox.tell_supervisor(WeightsChecked(assignment.id, weights.serial, problem))
            case LoadWeights(weights):
                runner.decoder.weights.load(weights.folder)
                mailbox.send(scheduler, WeightsLoaded(assignment.id, weights.serial))
