"""One step on one rank. docs/architecture.md has the timeline of two overlapped steps."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.options import LogprobOptions
from ..protocol.sequences import ROUTED_EXPERTS, Logprobs, SamplerOutput
from ..protocol.steps import Step, StepReport
from .grammar.constraints import Constraints
from .grammar.masks import StepMasks
from .host_tokens import HostTokenTable
from .model_runner import ModelRunner
from .routed_experts import PendingRoutedExperts, RoutedExpertsReader
from .sampling.drafts import Drafts
from .sampling.sampler import PendingSample, Sampler
from .speculative.drafter import Drafter
from .transfer import Event

Scores = list[Callable[[], Logprobs]]  # one chunk's prompt logprobs, on their way to the host


@dataclass
class LaunchedStep:
    step: Step
    step_masks: StepMasks | None
    pending: PendingSample | None  # None when the step samples no row
    scores: list[Scores]
    mask_seconds: float
    event: Event
    routed_experts: PendingRoutedExperts | None
    shared_tokens: int = 0
    pooled: torch.Tensor | None = None  # on its way to the host


class StepExecutor:
    def __init__(
        self,
        runner: ModelRunner,
        sampler: Sampler,
        host_tokens: HostTokenTable,
        constraints: Constraints | None,
        drafter: Drafter | None,
        report: Callable[[StepReport], None],
    ) -> None:
        self._runner = runner
        self._sampler = sampler
        self._host_tokens = host_tokens
        self._constraints = constraints
        self._drafter, self._speculator = drafter, drafter and drafter.speculator
        self._report = report
        self._logprob_options: dict[int, LogprobOptions | None] = {}  # by row
        self._launched: LaunchedStep | None = None
        self._routed = RoutedExpertsReader(runner.tables, runner.kv_cache)

    def step(self, step: Step) -> None:
        """Launch the forward pass, collect the last step's tokens meanwhile, then sample."""
        self._update_rows(step)
        host, transfers = self._runner.host_pages, step.transfers
        if host and transfers and len(transfers.loads):
            host.load(transfers.loads)
        self._launch(step)
        if host and transfers and len(transfers.stores):
            host.store(transfers.stores)

    def _launch(self, step: Step) -> None:
        if not step.runs or (self._launched and self._launched.event.query()):
            self._send(self._collect())  # there is nothing to overlap, so report at once
        if not step.runs:
            return
        if step.encoder and self._runner.images:
            self._runner.images.encoder.run(step.encoder)
        if pooler := self._runner.pooler:
            pooled = pooler.run(step.chunks, self._runner.hidden_states)
            self._send(self._collect())
            event = Event(self._runner.tables.device)
            self._launched = LaunchedStep(step, None, None, [], 0.0, event, None, 0, pooled)
            return
        drafts = report = None
        drafter = self._drafter if step.draft_limits is not None else None
        if drafter and step.draft_limits is not None:
            if drafter.launch(step):
                report = self._collect()  # the host's drafts continue the last step's tokens
            drafts = drafter.draft(step.decode_rows, step.draft_limits)
        scores = [] if step.draft_trees else self._forward(step, drafts)
        shared_tokens = 0 if step.draft_trees else self._runner.shared_tokens
        if self._speculator:
            self._speculator.after_forward(step)
        self._send(report or self._collect())

        drafts = drafter.complete(drafts) if drafter else None
        rows = drafts.rows if drafts else step.sampled_rows()
        routed = self._routed.read(rows, drafts.places if drafts else None)
        started = time.monotonic()
        step_masks = self._constraints.make_masks(rows, drafts) if self._constraints else None
        mask_seconds = time.monotonic() - started if step_masks else 0.0
        if step_masks:
            self._runner.parallel.all_reduce_any(step_masks.masks.late)
        pending = (
            self._sampler.draw(rows, step_masks.masks if step_masks else None, drafts)
            if len(rows)
            else None
        )
        if drafter and drafter.trees and step.draft_trees:
            drafter.trees.accept()
        event = pending.event if pending else Event(self._runner.tables.device)
        self._launched = LaunchedStep(
            step, step_masks, pending, scores, mask_seconds, event, routed, shared_tokens
        )

    def _update_rows(self, step: Step) -> None:
        if self._speculator and step.changes_rows:
            self._speculator.before_changes(step)
        if step.removed_rows:
            self._sampler.remove(step.removed_rows)
        if step.ended_ids:
            self._sampler.end(step.ended_ids)
        if step.new_requests:
            self._runner.tables.add(step.new_requests)
            (self._runner.pooler or self._sampler).add(step.new_requests)
            self._host_tokens.add(step.new_requests)
            self._routed.add(step.new_requests)
            self._logprob_options |= {
                request.row: request.logprobs for request in step.new_requests
            }
            if self._runner.images:
                self._runner.images.add(step.new_requests)
            if self._runner.lora:
                self._runner.lora.add_rows(step.new_requests)
            if self._drafter:
                self._drafter.add(step.new_requests)
        if self._constraints:
            self._constraints.update_rows(step)
        if step.new_pages.size:
            self._runner.tables.add_pages(step.new_pages)
        if step.copied_pages:
            self._runner.kv_cache.copy_pages(step.copied_pages, step.states)
            if self._speculator:
                self._speculator.kv_cache.copy_pages(step.copied_pages)
        elif step.states:
            self._runner.kv_cache.states.copy(step.states)
        if step.states:
            self._runner.kv_cache.states.assign(step.states)

    def _forward(self, step: Step, drafts: Drafts | None) -> list[Scores]:
        if drafts:
            self._runner.run(drafts.rows, offsets=drafts.offsets, draft_ids=drafts.token_ids)
            return []
        scores: defaultdict[int, Scores] = defaultdict(list)

        def score(row: int, logits: torch.Tensor, targets: torch.Tensor) -> None:
            options = self._logprob_options[row]
            assert options
            scores[row].append(self._sampler.score(logits, targets, options))

        self._runner.run(step.decode_rows, step.chunks, score)
        return list(scores.values())

    def _send(self, report: StepReport | None) -> None:
        if report:
            self._report(report)

    def _collect(self) -> StepReport | None:
        launched, self._launched = self._launched, None
        if launched is None:
            return None
        launched.event.wait()  # the step's only wait for the device
        scores = [Logprobs.join([piece() for piece in chunk]) for chunk in launched.scores]
        if (pending := launched.pending) is None:
            nothing = np.empty(0, np.int32)
            pooled = None if launched.pooled is None else launched.pooled.numpy()
            return StepReport(nothing, SamplerOutput(nothing), scores, pooled=pooled)
        checksum = zlib.crc32(pending.token_ids[pending.wanted])
        collected = pending.collect()
        drawn, failures, rows = collected.drawn, collected.failures, pending.rows[collected.kept]
        offsets = pending.drafts.offsets[collected.kept] if pending.drafts else 0
        self._host_tokens.append(rows, drawn.token_ids, offsets)
        if self._drafter and failures:
            self._drafter.note_failures(failures)
        if routed := launched.routed_experts:
            drawn.observations[ROUTED_EXPERTS] = routed.collect(collected.kept)
        if step_masks := launched.step_masks:
            drawn = replace(drawn, satisfied=step_masks.satisfied[collected.kept])
            failures = failures | step_masks.failures
        drafted = None if launched.step.draft_limits is None else 0 * collected.counts
        if pending.drafts:
            drafted = pending.drafts.per_run(pending.drafts.token_ids >= 0)
        seconds = launched.mask_seconds
        report = StepReport(collected.counts, drawn, scores, failures, checksum, seconds, drafted)
        if launched.shared_tokens:
            report = replace(report, shared_tokens=launched.shared_tokens)
        if step_masks and (step_masks.steered or step_masks.closed_thinking):
            report = replace(
                report, steered=step_masks.steered, closed_thinking=step_masks.closed_thinking
            )
        return report
