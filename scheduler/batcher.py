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
from ..protocol.sequences import Drawn, Ending
from ..protocol.settings import Settings
from ..protocol.steps import Chunk, Step, StepReport
from .job import Job, WaitingQueue
from .outbox import Outbox
from .seating import Seating

Reason = Literal["stop", "length", "abort", "error"]

ISOLATED_TOKENS = 64  # that a suspect draws alone; by then its front has seen it make progress


@dataclass
class Flight:
    """A step that has been sent and not yet reported."""

    step: Step
    tickets: np.ndarray  # of all rows, as it was planned
    rows: np.ndarray  # those that it samples
    most: np.ndarray  # tokens that each of them may commit


class Batcher:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        meter: Meter,
        on_end: Callable[[Job, Ending], None],
        lookahead: int = 0,
    ) -> None:
        """A decoding row may commit from 0 to `lookahead` + 1 tokens a step."""
        assert settings.max_num_batched_tokens
        self.seating = Seating(settings, model.vocab_size)
        self.waiting = WaitingQueue()
        self.outbox = Outbox()
        self.flights: deque[Flight] = deque()
        self.meter = meter
        self.generated_tokens = 0
        self.preemptions = 0
        self._on_end = on_end
        self._lookahead = lookahead
        self._token_budget = settings.max_num_batched_tokens
        self._mask_timeout = settings.grammar_compile_timeout
        self._eos_ids = model.eos_ids
        self.seating.stop_id_users[list(model.eos_ids)] += 1
        self._prefilling: list[Job] = []  # seated, in order
        self._misfit: Job | None = None  # didn't fit, and nothing has been freed since
        self._isolated: Job | None = None  # seated, and suspected of crashing the replica

    def plan(self, now: float) -> Step:
        """Decoding rows go first; chunks of prompts fill the rest of the budget."""
        self._yield_to_priority()
        decode_rows = self._plan_decoding()
        chunks = self._plan_chunks(self._token_budget - len(decode_rows), now)
        step = self.seating.make_step(decode_rows, chunks)
        if step.runs:
            self.meter.observe("batch_size", len(decode_rows) + len(chunks))
            self.meter.observe("step_tokens", step.token_count)
            rows = step.sampled_rows()
            most = np.ones(len(rows), np.int32)
            most[: len(decode_rows)] += self._lookahead
            self.seating.ahead[rows] += most
            self.flights.append(Flight(step, self.seating.ticket.copy(), rows, most))
        return step

    def commit(self, report: StepReport, now: float) -> None:
        """Apply the report of the oldest step in flight."""
        flight, seating = self.flights.popleft(), self.seating
        same_occupant = flight.tickets == seating.ticket
        scoring = (chunk for chunk in flight.step.chunks if chunk.scored)
        for chunk, scores in zip(scoring, report.scores, strict=True):
            if same_occupant[chunk.row]:
                seating.jobs[chunk.row].unscored += len(scores.chosen)
                self.outbox.add_scores(seating.jobs[chunk.row], scores)

        live = same_occupant[flight.rows]
        rows = flight.rows[live]
        seating.ahead[rows] -= flight.most[live]
        stopped = self._append(flight.rows, live, report.counts, report.drawn)
        self._time_tokens(rows[report.counts[live] > 0], now)
        for row in stopped:
            self.end(seating.jobs[row], "stop")
        for row in rows[seating.length[rows] >= seating.limit[rows]].tolist():
            if row not in stopped:
                self.end(seating.jobs[row], "length")
        for chunk in flight.step.chunks:
            job = seating.jobs.get(chunk.row)
            scores_only = job and same_occupant[chunk.row] and not job.sequence.sampling.max_tokens
            if job and scores_only and chunk.start + chunk.count == job.prompt_len:
                self.end(job, "length")
        for row, failure in report.failures.items():
            if same_occupant[row] and row in seating.jobs:
                self.end(seating.jobs[row], "error", failure)
        self._fail_stalled(rows, report.counts[live], now)

    def end(self, job: Job, reason: Reason, failure: Failure | None = None) -> None:
        """The one way out, wherever the job is."""
        if job.ended:
            return
        job.ended = True
        if job.waiting:
            self.waiting.note_ended()
        elif job.row is not None:
            self._vacate(job)
        if job.opened:
            self.seating.note_ended(job)
        ending = Ending(job.sequence.id, reason, failure)
        self.outbox.end(job, ending)
        self._on_end(job, ending)

    def _find_room(self, job: Job) -> list[int] | None:
        if self._isolated or (job.alone and self.seating.jobs):
            return None
        return self.seating.find_room(job)

    def _yield_to_priority(self) -> None:
        if (suspect := self._isolated) and suspect.row is not None:
            if self.seating.length[suspect.row] < len(suspect.token_ids) + ISOLATED_TOKENS:
                return
            suspect.alone = False
            self._isolated = self._misfit = None
        while (job := self.waiting.first()) and job is not self._misfit and self.seating.jobs:
            if self._find_room(job) is not None:
                return
            last = max(self.seating.jobs.values())
            if job.alone or last.sequence.priority > job.sequence.priority:
                self._preempt(last)
            else:
                self._misfit = job

    def _plan_decoding(self) -> np.ndarray:
        seating = self.seating
        reach = seating.length + seating.ahead
        runs = seating.decoding & (reach < seating.limit)
        needed = np.minimum(reach + self._lookahead, seating.limit)
        short = np.flatnonzero(runs & (needed > seating.capacity)).tolist()
        for job in sorted(seating.jobs[row] for row in short):
            while job.row is not None and seating.capacity[job.row] < needed[job.row]:
                if seating.pool.available:
                    seating.add_page(job.row)
                else:
                    self._preempt(max(seating.jobs.values()))
        rows = np.flatnonzero(runs & seating.decoding).astype(np.int32)
        return rows[np.argsort(-reach[rows], kind="stable")]  # long rows start first on the GPU

    def _plan_chunks(self, budget: int, now: float) -> list[Chunk]:
        chunks = []
        while budget > 0 and (job := self._next_to_prefill(now)):
            chunks.append(self._cut_chunk(job, budget))
            budget -= chunks[-1].count
        return chunks

    def _next_to_prefill(self, now: float) -> Job | None:
        job = self.waiting.first()
        if job and job is not self._misfit and not (self._prefilling and self._prefilling[0] < job):
            cached = self._find_room(job)
            if cached is not None:
                self._seat(job, cached, now)
        return self._prefilling[0] if self._prefilling else None

    def _seat(self, job: Job, cached: list[int], now: float) -> None:
        self.waiting.pop()
        self.seating.seat(job, cached)
        bisect.insort(self._prefilling, job)
        if job.alone:
            self._isolated = job
        if not job.opened:
            hits = min(job.prefilled, job.prompt_len)
            self.outbox.open(job, hits)
            self.meter.observe("queue_wait_seconds", now - job.queued_at)
            self.meter.add("prefix_cache_queried_tokens_total", job.prompt_len)
            self.meter.add("prefix_cache_hit_tokens_total", hits)

    def _cut_chunk(self, job: Job, budget: int) -> Chunk:
        assert job.row is not None
        start = job.prefilled
        end = min(start + budget, len(job.token_ids))
        self.seating.advance_prefill(job, end)
        complete = end == len(job.token_ids)
        samples = complete and job.sequence.sampling.max_tokens > 0
        if complete:
            self._prefilling.remove(job)
            self.seating.decoding[job.row] = samples
        first, stop = max(job.unscored, start + 1), min(job.prompt_len, end + 1)
        return Chunk(job.row, start, end - start, samples, (first, stop) if first < stop else None)

    def _append(
        self, sampled_rows: np.ndarray, live: np.ndarray, counts: np.ndarray, drawn: Drawn
    ) -> set[int]:
        """Append each row's tokens up to its limit or first stop id. Return the rows that stop."""
        seating = self.seating
        rows = np.repeat(sampled_rows, counts)
        offsets = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = seating.length[rows] + offsets
        kept = np.repeat(live, counts) & (positions < seating.limit[rows])
        stopped = set()
        for i in np.flatnonzero(kept & (seating.stop_id_users[drawn.token_ids] > 0)).tolist():
            row = int(rows[i])
            satisfied = drawn.satisfied is None or drawn.satisfied[i]
            if kept[i] and satisfied and self._stops(row, int(drawn.token_ids[i]), positions[i]):
                kept[i + 1 :] &= rows[i + 1 :] != row
                stopped.add(row)
        seating.tokens[rows[kept], positions[kept]] = drawn.token_ids[kept]
        seating.length += np.bincount(rows[kept], minlength=len(seating.length)).astype(np.int32)
        self.generated_tokens += int(kept.sum())
        self.outbox.add_tokens(drawn, kept, seating.sequence_id[rows], seating.front[rows])
        return stopped

    def _stops(self, row: int, token_id: int, position: int) -> bool:
        job = self.seating.jobs[row]
        sampling = job.sequence.sampling
        if token_id in self._eos_ids and (job.sequence.constraint or not sampling.ignore_eos):
            return True
        long_enough = position - job.prompt_len >= sampling.min_tokens
        return long_enough and token_id in sampling.stop_token_ids

    def _time_tokens(self, rows: np.ndarray, now: float) -> None:
        seating = self.seating
        waits, first = now - seating.last_token_at[rows], seating.awaits_first[rows]
        seating.last_token_at[rows], seating.awaits_first[rows] = now, False
        self.meter.observe_all("inter_token_latency_seconds", waits[~first])
        if first.any():
            self.meter.observe_all("time_to_first_token_seconds", waits[first])

    def _fail_stalled(self, rows: np.ndarray, counts: np.ndarray, now: float) -> None:
        """A row commits nothing while its grammar's mask is late, but not for ever."""
        since = np.where(counts > 0, np.inf, np.minimum(self.seating.stalled_since[rows], now))
        self.seating.stalled_since[rows] = since
        for row in rows[since < now - self._mask_timeout].tolist():
            if job := self.seating.jobs.get(row):
                message = f"the grammar took over {self._mask_timeout:g} s to allow a single token"
                self.end(job, "error", Failure(400, message))

    def _preempt(self, job: Job) -> None:
        self._vacate(job)
        self.waiting.push(job)
        self.preemptions += 1
        self.meter.add("preemptions_total")

    def _vacate(self, job: Job) -> None:
        if job in self._prefilling:
            self._prefilling.remove(job)
        if job is self._isolated:
            self._isolated = None
        self.seating.vacate(job)
        self._misfit = None
