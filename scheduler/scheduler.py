"""Continuous batching: plan a step, and commit what it drew. No sockets and no clock of its own."""

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..protocol.errors import Failure
from ..protocol.metrics import Meter
from ..protocol.model import ModelInfo
from ..protocol.sequences import Ending
from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk, Step, StepReport
from .beam_search import BeamSearch
from .outbox import Outbox
from .output_processor import OutputProcessor
from .request import Request, WaitingQueue
from .request_table import RequestTable
from .speculation import SpeculationPolicy

Reason = Literal["stop", "length", "abort", "error"]

QUARANTINE_TOKENS = 64  # that a suspect draws alone; by then its front has seen it make progress
# A step with so many tokens of prompts keeps a GPU busy. More would only make the streams stutter,
# unless more prompts than these wait.
AMPLE_TOKENS, FEW_PROMPTS = 512, 4


@dataclass
class InFlightStep:
    """A step that has been sent and not yet reported."""

    step: Step
    generations: np.ndarray  # of all rows, as it was planned
    rows: np.ndarray  # those that it samples
    most: np.ndarray  # tokens that each of them may commit
    planned_at: float


class Scheduler:
    def __init__(
        self,
        settings: EngineConfig,
        model: ModelInfo,
        meter: Meter,
        on_end: Callable[[Request, Ending], None],
    ) -> None:
        self.table = RequestTable(settings, model.vocab_size)
        self.waiting = WaitingQueue()
        self.outbox = Outbox()
        self.in_flight: deque[InFlightStep] = deque()
        self.meter = meter
        self.output_processor = OutputProcessor(self.table, self.outbox, meter, model.eos_ids)
        self.preemptions = 0
        self._on_end = on_end
        self._speculation = SpeculationPolicy(settings)
        self._last_commit_at = 0.0
        self._token_budget = settings.max_num_batched_tokens
        self._mask_timeout = settings.grammar_compile_timeout
        self._prefilling: list[Request] = []  # seated, in order
        self._blocked_head: Request | None = None  # didn't fit, and nothing has been freed since
        self._quarantined: Request | None = None  # seated, and suspected of crashing the replica

    def schedule(self, now: float) -> Step:
        """Decoding rows go first; chunks of prompts fill the rest of the budget."""
        self._yield_to_priority()
        decode_rows, draft_limits = self._schedule_decoding()
        chunks = self._schedule_chunks(len(decode_rows), now)
        step = self.table.make_step(decode_rows, chunks, None if chunks else draft_limits)
        if step.runs:
            self.meter.observe("batch_size", len(decode_rows) + len(chunks))
            self.meter.observe("step_tokens", step.num_scheduled_tokens)
            rows = step.sampled_rows()
            most = np.ones(len(rows), np.int32)
            if step.draft_limits is not None:
                most += step.draft_limits
            self.table.num_pending_tokens[rows] += most
            self.in_flight.append(InFlightStep(step, self.table.generation.copy(), rows, most, now))
        return step

    def update(self, report: StepReport, now: float) -> None:
        """Apply the report of the oldest step in flight."""
        in_flight_step, table = self.in_flight.popleft(), self.table
        same_request = in_flight_step.generations == table.generation
        live, counts = same_request[in_flight_step.rows], report.counts
        rows = in_flight_step.rows[live]
        table.num_pending_tokens[rows] -= in_flight_step.most[live]
        self._judge_drafts(in_flight_step, report, now)
        self._commit_scores(in_flight_step.step.chunks, report, same_request)

        drew = live & (counts > 0)
        beams = drew & table.searching[in_flight_step.rows]
        offering = [
            (table.requests[in_flight_step.rows[i]], counts[:i].sum()) for i in beams.nonzero()[0]
        ]
        growing = drew ^ beams
        stopped = self.output_processor.append(in_flight_step.rows, growing, counts, report.drawn)
        self.output_processor.time_tokens(in_flight_step.rows[growing], now)
        for row in stopped:
            self.end(table.requests[row], "stop")
        for row in set(rows[table.length[rows] >= table.max_length[rows]].tolist()) - stopped:
            self.end(table.requests[row], "length")
        for row, failure in report.failures.items():
            if same_request[row] and row in table.requests:
                self.end(table.requests[row], "error", failure)
        self._fail_stalled(rows, counts[live], now)
        for beam, index in offering:
            if beam.search and beam.row is not None and not beam.ended:
                table.max_length[beam.row], self._blocked_head = (
                    table.length[beam.row],
                    None,
                )  # it rests
                if beam.search.offer(beam, report.drawn.take(np.array([index]))):
                    self._branch(beam.search)

    def end(self, request: Request, reason: Reason, failure: Failure | None = None) -> None:
        """The one way out, wherever the job is. A beam search ends as a whole."""
        if request.ended:
            return
        for each in request.search.live if request.search else [request]:
            each.ended = True
            if each.waiting:
                self.waiting.note_ended()
            elif each.row is not None:
                self._remove(each)
        members = request.search.members if request.search else [request]
        if request.search and reason == "stop":
            drawn, sequence_ids, endings = request.search.results()
            self.outbox.add_search(members, drawn, sequence_ids, endings)
        else:
            endings = [Ending(member.sequence.id, reason, failure) for member in members]
            for member, ending in zip(members, endings, strict=True):
                self.outbox.end(member, ending)
        for member, ending in zip(members, endings, strict=True):
            member.ended = True
            if member.opened:
                self.table.note_ended(member)
            self._on_end(member, ending)

    def _commit_scores(
        self, chunks: list[Chunk], report: StepReport, same_request: np.ndarray
    ) -> None:
        scores = iter(report.scores)
        for chunk in chunks:
            scored = next(scores) if chunk.scored else None
            if same_request[chunk.row]:
                request = self.table.requests[chunk.row]
                if scored:
                    request.unscored += len(scored.chosen)
                    self.outbox.add_scores(request, scored)
                if (
                    not request.sequence.sampling.max_tokens
                    and chunk.start + chunk.count == request.prompt_len
                ):
                    self.end(request, "length")

    def _judge_drafts(self, in_flight_step: InFlightStep, report: StepReport, now: float) -> None:
        seconds, self._last_commit_at = (
            now - max(self._last_commit_at, in_flight_step.planned_at),
            now,
        )
        if report.drafted is not None:
            self.output_processor.count_drafts(report.counts, report.drafted)
        if in_flight_step.step.chunks or not np.count_nonzero(report.counts):
            self._speculation.note_other_step()
        else:
            self._speculation.learn(in_flight_step.rows, report.counts, report.drafted, seconds)

    def _branch(self, search: BeamSearch) -> None:
        """Replace its resting beams with the next ones. Those that get no row wait for one."""
        table = self.table
        parents = {beam: (beam.row, list(beam.pages)) for beam in search.live}
        for beam, (row, pages) in parents.items():
            table.pool.hold(pages)
            if row is not None:
                self._remove(beam)
        for parent, hypothesis in search.select():
            beam, (row, pages) = parent.continued(hypothesis.token_id), parents[parent]
            search.live[beam] = hypothesis
            if row is not None and table.fork(beam, row, pages):
                self._speculation.add(beam)
            else:
                self.waiting.push(beam)
        for _, pages in parents.values():
            table.pool.release(pages)
        if not search.live:
            self.end(search.lead, "stop")

    def _find_room(self, request: Request) -> list[int] | None:
        if self._quarantined or (request.quarantined and self.table.requests):
            return None
        return self.table.find_room(request)

    def _yield_to_priority(self) -> None:
        if (suspect := self._quarantined) and suspect.row is not None:
            if self.table.length[suspect.row] < len(suspect.token_ids) + QUARANTINE_TOKENS:
                return
            suspect.quarantined = False
            self._quarantined = self._blocked_head = None
        while (
            (request := self.waiting.first())
            and request is not self._blocked_head
            and self.table.requests
        ):
            if self._find_room(request) is not None:
                return
            last = max(self.table.requests.values())
            # A resting beam may be waiting for this very job.
            if resting := [b for b in self.table.requests.values() if b.rests and not b < request]:
                self._remove(max(resting))
            elif request.quarantined or last.sequence.priority > request.sequence.priority:
                self._preempt(last)
            else:
                self._blocked_head = request

    def _schedule_decoding(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows, and how long a draft each may have."""
        table = self.table
        planned_length = table.length + table.num_pending_tokens
        runs = table.decoding & (planned_length < table.max_length)
        drafts = self._schedule_drafts(runs)
        needed = np.minimum(
            planned_length if drafts is None else planned_length + drafts, table.max_length
        )
        short = (runs & (needed > table.capacity)).nonzero()[0].tolist()
        for request in sorted(table.requests[row] for row in short):
            while request.row is not None and table.capacity[request.row] < needed[request.row]:
                if table.pool.available:
                    table.add_page(request.row)
                else:
                    self._preempt(max(table.requests.values()))
        rows = (runs & table.decoding).nonzero()[0]
        rows = rows[(-planned_length[rows]).argsort(kind="stable")].astype(
            np.int32
        )  # long rows start first
        return rows, None if drafts is None or not len(rows) else drafts[rows]

    def _schedule_drafts(self, runs: np.ndarray) -> np.ndarray | None:
        """By row. Prompts come before drafts, and nothing is preempted for them."""
        if self._prefilling or self.waiting.first() not in (None, self._blocked_head):
            return None
        if (limits := self._speculation.limits(runs)) is None:
            return None
        pages = (limits[runs] // self.table.page_size + 2).sum()
        return limits if pages <= self.table.pool.available else None

    def _schedule_chunks(self, decoding: int, now: float) -> list[Chunk]:
        chunks, tokens, budget = [], 0, self._token_budget - decoding
        while tokens < budget and (request := self._next_to_prefill(now)):
            chunks.append(self._cut_chunk(request, budget - tokens))
            tokens += chunks[-1].count
            if decoding and tokens >= AMPLE_TOKENS and len(self.waiting) <= FEW_PROMPTS:
                break
        return chunks

    def _next_to_prefill(self, now: float) -> Request | None:
        request = self.waiting.first()
        if (
            request
            and request is not self._blocked_head
            and not (self._prefilling and self._prefilling[0] < request)
        ):
            cached = self._find_room(request)
            if cached is not None:
                self._admit(request, cached, now)
        return self._prefilling[0] if self._prefilling else None

    def _admit(self, request: Request, cached: list[int], now: float) -> None:
        self.waiting.pop()
        self.table.add(request, cached)
        self._speculation.add(request)
        bisect.insort(self._prefilling, request)
        if request.quarantined:
            self._quarantined = request
        if not request.opened:
            hits = min(request.prefilled, request.prompt_len)
            self.outbox.open(request, hits)
            self.meter.observe("queue_wait_seconds", now - request.queued_at)
            self.meter.add("prefix_cache_queried_tokens_total", request.prompt_len)
            self.meter.add("prefix_cache_hit_tokens_total", hits)

    def _cut_chunk(self, request: Request, budget: int) -> Chunk:
        assert request.row is not None
        start = request.prefilled
        end = min(start + budget, len(request.token_ids))
        self.table.advance_prefill(request, end)
        complete = end == len(request.token_ids)
        samples = complete and request.sequence.sampling.max_tokens > 0
        if complete:
            self._prefilling.remove(request)
            self.table.decoding[request.row] = samples
        first, stop = max(request.unscored, start + 1), min(request.prompt_len, end + 1)
        return Chunk(
            request.row, start, end - start, samples, (first, stop) if first < stop else None
        )

    def _fail_stalled(self, rows: np.ndarray, counts: np.ndarray, now: float) -> None:
        """A row commits nothing while its grammar's mask is late, but not for ever."""
        if np.count_nonzero(counts) == len(counts):
            self.table.stalled_since[rows] = np.inf
            return
        since = np.where(counts > 0, np.inf, np.minimum(self.table.stalled_since[rows], now))
        self.table.stalled_since[rows] = since
        for row in rows[since < now - self._mask_timeout].tolist():
            if request := self.table.requests.get(row):
                message = f"the grammar took over {self._mask_timeout:g} s to allow a single token"
                self.end(request, "error", Failure(400, message))

    def _preempt(self, request: Request) -> None:
        self._remove(request)
        if not request.rests:
            self.waiting.push(request)
        self.preemptions += 1
        self.meter.add("preemptions_total")

    def _remove(self, request: Request) -> None:
        if request in self._prefilling:
            self._prefilling.remove(request)
        if request is self._quarantined:
            self._quarantined = None
        self.table.remove(request)
        self._blocked_head = None
