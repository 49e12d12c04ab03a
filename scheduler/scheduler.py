"""Continuous batching: `schedule` a step, and `update` from its report. No sockets, no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from ..protocol.errors import Failure
from ..protocol.metrics import Meter
from ..protocol.model import ModelInfo, ModelSpec
from ..protocol.sequences import Ending
from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk, Step, StepReport, TransfersDone
from ..protocol.vision import ImageSpan
from .adapters import AdapterSlots
from .beam_search import advance_beam
from .images import EncoderCache, PixelStore
from .outbox import Outbox
from .output_processor import OutputProcessor
from .prefill import PrefillScheduler
from .request import Request, WaitingQueue
from .running import RunningBatch
from .speculation import DraftPlan
from .step_builder import StepBuilder

Reason = Literal["stop", "length", "abort", "error"]


@dataclass
class InFlightStep:
    """A step that has been sent and not yet reported."""

    step: Step
    generations: np.ndarray  # `RequestTable.generation` when it was scheduled
    rows: np.ndarray  # those that it samples
    max_tokens: np.ndarray  # that each of them may commit
    scheduled_at: float


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelInfo,
        spec: ModelSpec,
        meter: Meter,
        on_end: Callable[[Request, Ending], None],
    ) -> None:
        self.waiting = WaitingQueue()
        self.adapters = AdapterSlots(config.max_loras or 0, self.waiting, meter)
        self.running = RunningBatch(config, model, spec, StepBuilder(self.adapters.slots), meter)
        self.table, self.cache = self.running.table, self.running.cache
        self.pixels = PixelStore(self._enqueue_with_pixels)
        vision = model.vision
        self.encoder = EncoderCache(config, vision, self.pixels, meter) if vision else None
        self._last_uncached: tuple[tuple[ImageSpan, ...], list[ImageSpan]] = (), []
        self.outbox = Outbox()
        self.output_processor = OutputProcessor(self.table, self.outbox, meter)
        self.in_flight: deque[InFlightStep] = deque()
        self.meter = meter
        self.preemptions = 0
        self._on_end = on_end
        self._last_report_at = 0.0
        self._prefill = PrefillScheduler(
            config,
            model,
            spec,
            self.running,
            self.waiting,
            self.outbox,
            meter,
            self._preempt,
            self.encoder,
        )
        # The host's proposers keep drafts within `max_tokens`, but know no other bound. A model's
        # drafts start before the workers know a row's length.
        self._bounds_drafts = bool(spec.rope_switch_length or config.speculator)

    def enqueue(self, request: Request) -> None:
        """Take a new request, whose grammar is ready if it has one."""
        if not (self.encoder and (images := request.sequence.images)):
            return self._enqueue_with_pixels(request)
        if images is not self._last_uncached[0]:  # a prompt's choices share that object
            prefix = self.cache.find_prefix(request)
            self._last_uncached = (
                images,
                self.encoder.uncached(request, prefix.length if prefix else 0),
            )
        self.pixels.hold(request, self._last_uncached[1])

    def _enqueue_with_pixels(self, request: Request) -> None:
        if request.sequence.adapter_serial:
            self.meter.add("adapter_requests_total")
            self.adapters.hold(request)
        else:
            self.waiting.push(request)

    def schedule(self, now: float) -> Step:
        """Decoding rows go first, and prefill chunks fill the rest of the token budget."""
        self.cache.start_step()
        if (states := self.cache.states) and len(self.in_flight) < 2:
            states.checkpoint_decoding(self.table)
        if self.encoder:
            self.encoder.start_step(self.cache.pool.flushes)
        self.adapters.assign()
        self._preempt_for_priority()
        decode_rows, drafts = self._schedule_decoding()
        chunks = self._prefill.schedule(len(decode_rows), bool(self.in_flight), now)
        step = self.running.changes.build(decode_rows, chunks, None if chunks else drafts)
        if self.cache.host and (transfers := self.cache.host.take_transfers()):
            step = replace(step, transfers=transfers)
        if states and states.num_checkpoints:
            self.meter.add("state_checkpoints_total", states.num_checkpoints)
        if self.encoder and (work := self.encoder.finish_step()):
            step = replace(step, encoder=work)
        if step.runs:
            self.meter.observe("batch_size", len(decode_rows) + len(chunks))
            self.meter.observe("step_tokens", step.num_scheduled_tokens)
            rows = step.sampled_rows()
            max_tokens = np.ones(len(rows), np.int32)
            if drafts and not chunks:
                max_tokens += drafts.max_accepted
            self.table.add_pending_tokens(rows, max_tokens)
            generations = self.table.generation.copy()
            self.in_flight.append(InFlightStep(step, generations, rows, max_tokens, now))
        return step

    def empty_step(self) -> Step:
        """A step that runs nothing, and only tells the workers of removed rows."""
        return self.running.changes.build(np.empty(0, np.int32), [], None)

    def retract_all(self) -> None:
        """Put every running request back in the queue."""
        for request in list(self.table.requests.values()):
            self._requeue(request)

    def note_transfers(self, done: TransfersDone) -> None:
        assert self.cache.host
        was_loading = self.cache.host.is_loading
        self.cache.host.update(done)
        if was_loading:
            self.running.blocked_head = None

    def update(self, report: StepReport, now: float) -> None:
        """Apply the report of the oldest step in flight."""
        done, table, counts = self.in_flight.popleft(), self.table, report.counts
        same_request = done.generations == table.generation  # by row
        live = same_request[done.rows]
        rows = done.rows[live]
        table.add_pending_tokens(rows, -done.max_tokens[live])
        self._update_speculation(done, report, now)
        self._update_prompt_logprobs(done.step.chunks, report, same_request)
        if report.pooled is not None:
            self._update_pooled(done.step.chunks, report.pooled, same_request)
        for row in report.steered:
            if same_request[row]:
                self.outbox.note_steered(table.requests[row])
                self.meter.add("steered_requests_total")
        if report.closed_thinking:
            self.meter.add("closed_thinking_total", report.closed_thinking)

        sampled = live & (counts > 0)
        is_beam = sampled & table.is_beam[done.rows]
        beams = [(table.requests[done.rows[i]], counts[:i].sum()) for i in is_beam.nonzero()[0]]
        growing = sampled ^ is_beam
        stopped = self.output_processor.append(done.rows, growing, counts, report.drawn)
        self.output_processor.record_latencies(done.rows[growing], now)
        for row in stopped:
            self.end(table.requests[row], "stop")
        for row in set(rows[table.length[rows] >= table.max_length[rows]].tolist()) - stopped:
            request = table.requests[row]
            if table.length[row] < request.max_length and not request.search:
                self._requeue(request)  # see `ModelSpec.rope_switch_length`
            else:
                self.end(request, "length")
        for row, failure in report.failures.items():
            if same_request[row] and row in table.requests:
                self.end(table.requests[row], "error", failure)
        for beam, index in beams:
            if beam.search and beam.row is not None and not beam.ended:
                advance_beam(beam, report.drawn.take(np.array([index])), self.running, self.waiting)
                if not beam.search.live:
                    refusal = beam.search.refusal()
                    self.end(beam.search.lead, "error" if refusal else "stop", refusal)

    def end(
        self, request: Request, reason: Reason, failure: Failure | None = None, pooled: bytes = b""
    ) -> None:
        """Every request ends here, whether it runs or waits. A beam search ends as a whole."""
        if request.ended:
            return
        search = request.search
        for each in search.live if search else [request]:
            each.ended = True
            if each.sequence.images:
                self.pixels.release(each)
            if each.waiting:
                self.waiting.note_ended()
            elif each.row is not None:
                self.running.remove(each)
        if reason in ("stop", "length"):
            self._prefill.piggyback.note_reply(len(request.token_ids) - request.prompt_len)
        members = search.members if search else [request]
        if search and reason == "stop":
            drawn, sequence_ids, endings = search.results()
            self.outbox.add_search(members, drawn, sequence_ids, endings)
        else:
            endings = [Ending(member.sequence.id, reason, failure, pooled) for member in members]
            for member, ending in zip(members, endings, strict=True):
                self.outbox.end(member, ending)
        for member, ending in zip(members, endings, strict=True):
            member.ended = True
            if member.sequence.adapter_serial:
                self.adapters.release(member)
            if member.opened:
                self.running.changes.end_request(member)
            self._on_end(member, ending)

    def _preempt_for_priority(self) -> None:
        """Make room for the first waiting request, at the cost of less urgent ones."""
        running, requests = self.running, self.table.requests.values()
        while (request := self.waiting.first()) and request is not running.blocked_head:
            if not requests or running.find_room(request) is not None:
                return
            last = max(requests)
            # An idle beam may be waiting for this very request, so it must not keep it out.
            if idle := [beam for beam in requests if beam.is_idle_beam and not beam < request]:
                running.remove(max(idle))
            elif last.sequence.priority > request.sequence.priority:
                self._preempt(last)
            else:
                running.blocked_head = request

    def _schedule_decoding(self) -> tuple[np.ndarray, DraftPlan | None]:
        """The rows that decode, and the longest draft that each may have."""
        table = self.table
        planned_length = table.length + table.num_pending_tokens
        runs = table.decoding & (planned_length < table.max_length)
        drafts = self._schedule_drafts(runs, planned_length)
        needed = planned_length if drafts is None else planned_length + drafts.limits
        needed = np.minimum(needed, table.max_length)
        short = (runs & (needed > self.cache.capacity)).nonzero()[0].tolist()
        for request in sorted(table.requests[row] for row in short):
            while (row := request.row) is not None and not self.cache.extend(
                row, int(table.length[row]) - 1, int(needed[row])
            ):
                self._preempt(max(table.requests.values()))
        rows = (runs & table.decoding).nonzero()[0]
        # Longest first, so that attention starts on the rows that take it longest.
        rows = rows[(-planned_length[rows]).argsort(kind="stable")].astype(np.int32)
        return rows, drafts._replace(limits=drafts.limits[rows]) if drafts and len(rows) else None

    def _schedule_drafts(self, runs: np.ndarray, planned_length: np.ndarray) -> DraftPlan | None:
        """Draft limits by row. Prefill comes before drafts, and nothing is preempted for them."""
        running = self.running
        if running.prefilling or self.waiting.first() not in (None, running.blocked_head):
            return None
        if (plan := running.speculation.plan(runs)) is None:
            return None
        if self._bounds_drafts:
            room = np.maximum(self.table.max_length - planned_length - 1, 0)
            plan = plan._replace(limits=np.minimum(plan.limits, room))
            if not np.count_nonzero(plan.limits):
                return None
        return plan if self.cache.has_room_for(plan.limits[runs]) else None

    def _update_prompt_logprobs(
        self, chunks: list[Chunk], report: StepReport, same_request: np.ndarray
    ) -> None:
        """Also ends the requests that wanted only their prompts run."""
        scores = iter(report.scores)
        for chunk in chunks:
            scored = next(scores) if chunk.scored else None
            if same_request[chunk.row]:
                request = self.table.requests[chunk.row]
                if scored:
                    request.unscored += len(scored.chosen)
                    self.outbox.add_scores(request, scored)
                if chunk.start + chunk.count == request.max_length and not chunk.pools:
                    self.end(request, "length")

    def _update_pooled(
        self, chunks: list[Chunk], vectors: np.ndarray, same_request: np.ndarray
    ) -> None:
        rows, finite = [chunk.row for chunk in chunks if chunk.pools], np.isfinite(vectors).all(1)
        for row, vector, is_finite in zip(rows, vectors, finite, strict=True):
            if same_request[row] and is_finite:
                self.meter.add("pooled_inputs_total")
                self.end(self.table.requests[row], "stop", pooled=vector.tobytes())
            elif same_request[row]:
                failure = Failure(500, "The model's activations have overflowed its --dtype.")
                self.end(self.table.requests[row], "error", failure)

    def _update_speculation(self, done: InFlightStep, report: StepReport, now: float) -> None:
        seconds, self._last_report_at = now - max(self._last_report_at, done.scheduled_at), now
        if report.drafted is not None:
            self.output_processor.record_drafts(
                report.counts, report.drafted, done.step.draft_trees
            )
        if done.step.chunks or not np.count_nonzero(report.counts):
            self.running.speculation.note_other_step()
        else:
            depth = 0 if done.step.draft_trees else done.step.draft_depth
            self.running.speculation.learn(done.rows, report.counts, report.drafted, seconds, depth)

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        self.preemptions += 1
        self.meter.add("preemptions_total")

    def _requeue(self, request: Request) -> None:
        self.running.remove(request)
        if not request.is_idle_beam:  # its children will be queued instead
            self.waiting.push(request)
