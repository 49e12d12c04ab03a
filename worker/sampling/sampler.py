"""The sampler that the worker calls. It leaves the arithmetic to a provider."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from ...protocol.errors import Failure, StartError
from ...protocol.model import ModelInfo
from ...protocol.options import LogprobOptions
from ...protocol.sequences import SAMPLING_MASK, Logprobs, SamplerOutput
from ...protocol.settings import EngineConfig
from ...protocol.steps import NewRequest
from ..cuda_graphs import CudaGraphs
from ..forward_batch import TokenInputs
from ..observers.runner import ObserverRunner, StepObservers
from ..rows import RowTables
from ..transfer import Event, to_host, upload
from . import registry
from .drafts import Drafts
from .masks import DeviceMasks, Masks
from .provider import NO_LEGAL_TOKEN, NOT_FINITE, Batch
from .rejection import RejectionSampler
from .results import Results
from .sampling_masks import PendingSamplingMasks, SamplingMaskReader
from .tables import EVERYTHING, Needs, TableWriter

GRAMMAR, LOGPROBS = Needs.GRAMMAR.value, Needs.LOGPROBS.value  # ints are much faster than flags
NO_MASKS = np.zeros(0, np.int32)
FAILURES = {
    NO_LEGAL_TOKEN: Failure(
        400,
        "No token is legal at this position: together, the constraint, allowed_token_ids, "
        "bad_words and min_tokens rule out every one.",
    ),
    NOT_FINITE: Failure(500, "The model's logits for this request are not finite (NaN or +inf)."),
}


@dataclass(frozen=True)
class CollectedSample:
    counts: np.ndarray  # int32: each sequence's new tokens; 0 if it was late, failed or removed
    drawn: SamplerOutput
    failures: dict[int, Failure]  # by table row
    kept: np.ndarray  # bool: the logit rows whose tokens are in `drawn`


@dataclass
class PendingSample:
    """A step's sampled tokens, while they are being copied from the device."""

    rows: np.ndarray
    wanted: np.ndarray  # bool, by logit row: its mask was on time, and it is not removed
    token_ids: np.ndarray  # like `logprobs`, a view of the buffer that the device is filling
    logprobs: Logprobs | None
    observers: StepObservers | None
    event: Event
    drafts: Drafts | None
    committed: np.ndarray  # the sampler's count of each table row's output tokens
    sampling_masks: PendingSamplingMasks | None = None

    def collect(self) -> CollectedSample:
        """Wait for the tokens. Call this once, before the next `Sampler.draw`."""
        self.event.wait()
        token_ids = self.token_ids
        drafts, wanted, indices = self.drafts, self.wanted, self.committed[self.rows]
        if drafts is not None:
            wanted = wanted & drafts.reached(token_ids, wanted)
            indices += drafts.offsets
        kept = wanted & (token_ids >= 0)
        failed = (kept != wanted).nonzero()[0].tolist()
        failures = {int(self.rows[i]): FAILURES[token_ids[i]] for i in failed}
        observations = {}
        if self.observers is not None:
            observations = self.observers.consume(token_ids, indices, kept, failures)
        if self.sampling_masks is not None:
            observations[SAMPLING_MASK] = self.sampling_masks.collect(token_ids, kept)
        np.add.at(self.committed, self.rows[kept], 1)
        logprobs = None if self.logprobs is None else self.logprobs.take(kept.nonzero()[0])
        drawn = SamplerOutput(token_ids[kept], logprobs, observations)
        counts = kept.astype(np.int32) if drafts is None else drafts.per_run(kept)
        return CollectedSample(counts, drawn, failures, kept)


class Sampler:
    """Samples from `logits`, the buffer that the forward pass fills.

    A row of `logits` is a logit row, and a sequence's place in the row tables is its table row.
    `reports` is true only on TP rank 0, which alone runs the observers.
    """

    def __init__(
        self,
        settings: EngineConfig,
        model: ModelInfo,
        tables: RowTables,
        graphs: CudaGraphs,
        logits: torch.Tensor,
        reports: bool,
    ) -> None:
        self._device, self._graphs, self._padding_row = tables.device, graphs, tables.padding_row
        self.backend, provider = registry.resolve(settings.sampling_backend, logits.is_cuda)
        self._writer = TableWriter(
            model, tables, is_plug_in := self.backend not in registry.BUILT_IN
        )
        self.tables = self._writer.tables
        self._tree_tokens = settings.tree_rows * (settings.speculative_tokens + 1)
        if self._tree_tokens and is_plug_in:  # it may read a row's drafts as one line
            raise StartError("--speculative-eagle-topk above 1 needs a built-in sampling backend")
        self._logits = logits[:, : self._writer.token_count]
        self._observers = ObserverRunner(settings.observer, graphs, len(logits), reports)
        self.observers = self._observers.names
        try:
            self._provider = provider(self._writer.tables)
        except StartError:
            raise
        except Exception as error:
            raise StartError(f"The sampling backend {self.backend!r} failed: {error!r}") from error
        self.features = frozenset(self._provider.features)
        self._reports, self._sampling_masks = reports, SamplingMaskReader(self._writer.tables)

        def buffer(*shape: int, fill: int = 0) -> torch.Tensor:
            return torch.full(shape, fill, dtype=torch.int32, device=self._device)

        rows, self._max_top = len(logits), settings.max_logprobs
        # Four aligned lines, uploaded in one copy: each logit row's table row, mask index, draft
        # offset and entry of `Drafts.sources`.
        self._inputs = buffer(4, -(-rows // 4) * 4)
        self._uploaded: list[bytes] = []  # the contents of `_inputs`, to skip an unchanged upload
        self._prompt_inputs = [buffer(rows, fill=fill) for fill in (self._writer.prompt_row, -1, 0)]
        self._max_offset = settings.speculative_tokens if settings.proposers else 0
        self._drafting_rows = settings.drafting_rows
        self._rejection = None
        if settings.uses_rejection_sampling:
            kept_rows = self._drafting_rows + 1  # padding rows write to the last one
            self._rejection = RejectionSampler(
                self._writer.tables, self._writer.token_count, kept_rows
            )
        self._rejection_graphs: dict[int, Callable[[], None]] = {}  # by batch size
        self._masks = DeviceMasks(buffer(rows, self._writer.tables.allowed.shape[1]))
        self._flat = buffer(Results.cells(rows, self._max_top))
        host = torch.zeros(len(self._flat), dtype=torch.int32, pin_memory=logits.is_cuda)
        # The views for each batch size are cached, because making them costs more than the rest of
        # the sampler's step.
        self._results = cache(partial(Results.from_buffer, self._flat, max_top=self._max_top))
        self._host_results = cache(partial(Results.from_buffer, host, max_top=self._max_top))
        self._committed = np.zeros(rows, np.int64)
        # The graphs by batch size, and by whether they commit. The cheapest variant comes first,
        # and each has the needs that it lacks.
        self._replays: dict[tuple[int, bool], list[tuple[int, Callable[[], None]]]] = {}
        self._last: PendingSample | None = None

    def run_on_padding(self) -> None:
        self._upload_inputs(np.array([self._padding_row], np.int32), NO_MASKS)
        self.compute(1, EVERYTHING)

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph that a step can need."""
        self._upload_inputs(np.array([self._padding_row], np.int32), NO_MASKS)
        self._logits.normal_(generator=torch.Generator(self._device))
        # Capture the largest size first, so that smaller graphs fit in its scratch memory.
        for size in reversed(self._graphs.sizes if self._graphs.enabled else [1]):
            batch = self._batch(size, EVERYTHING)
            self._observers.capture(self._logits[:size], batch, self._results(size).token_ids)
            verifies_trees = self._tree_tokens and size <= self._graphs.padded(self._tree_tokens)
            for commits in [True, False] if verifies_trees else [True]:
                self._replays[size, commits] = [
                    (
                        ~int(needs),
                        self._graphs.capture(partial(self.compute, size, needs, None, commits)),
                    )
                    for needs in (*self._provider.variants, EVERYTHING)
                ]
            if self._rejection and size <= self._graphs.padded(self._drafting_rows):
                with_rejection = partial(self.compute, size, EVERYTHING, self._rejection)
                self._rejection_graphs[size] = self._graphs.capture(with_rejection)
        for _, replay in self._replays[size, True]:
            replay()  # with graphs off, this is the run that compiles the kernels
        if "logprobs" in self.features:
            self.score(self._logits[:1], self._flat.new_zeros(1), LogprobOptions())
        Event(self._device).wait()

    def add(self, new_requests: list[NewRequest]) -> None:
        if new_requests:
            self._writer.write(new_requests)
            self._observers.add(new_requests)
            self._sampling_masks.add(new_requests)
        for request in new_requests:
            self._committed[request.row] = len(request.token_ids) - request.prompt_len

    def remove(self, rows: list[int]) -> None:
        """Drop these rows' tokens from the sample that has not been collected yet."""
        self._sampling_masks.rows.difference_update(rows)
        if rows and self._last is not None:
            removed = np.zeros(len(self._committed), bool)
            removed[rows] = True
            self._last.wanted &= ~removed[self._last.rows]

    def end(self, sequence_ids: list[int]) -> None:
        self._observers.end(sequence_ids)

    def draw(
        self, rows: np.ndarray, masks: Masks | None, drafts: Drafts | None = None
    ) -> PendingSample:
        """Launch the sampling of one token for each of `rows`, from the same line of the logits.

        The tokens of trees are not committed on the device: `TreeSpeculator.accept` does that.
        """
        count, size = len(rows), self._graphs.padded(len(rows))
        wanted = np.ones(count, bool) if masks is None else ~masks.late
        live, mask_index, commits = rows, NO_MASKS, drafts is None or drafts.parents is None
        if drafts is not None:
            wanted &= drafts.used
        if masks is not None or drafts is not None:
            live = np.where(wanted, rows, self._padding_row)
        if masks is not None:
            mask_index = np.where(wanted, masks.index, -1)
            self._masks.send(masks.bits, int(mask_index.max()) + 1)
        if drafts is None:
            self._upload_inputs(live, mask_index)
        else:
            self._upload_inputs(
                live, mask_index, drafts.offsets * wanted, np.where(wanted, drafts.sources, -1)
            )
        needs = self._needs_of(live)
        if masks is not None:
            needs |= GRAMMAR

        observers, results = self._observers.for_step(live), self._results(size)
        if observers is not None:
            observers.before(self._logits[:size], self._batch(size, Needs(needs)))
        supports = None
        if self._sampling_masks.rows and self._reports:
            supports = self._sampling_masks.read(
                live, self._logits, self._batch(size, Needs(needs))
            )
        rejection = self._rejection if drafts is not None else None
        if not self._graphs.enabled:
            self.compute(size, Needs(needs), rejection, commits)
        elif rejection:
            self._rejection_graphs[size]()
        else:
            variants = self._replays[size, commits]
            next(replay for missing, replay in variants if not needs & missing)()
        if observers is not None:
            observers.after(results.token_ids)

        host, logprobs, prefix = self._host_results(size), None, 0
        if needs & LOGPROBS:
            picks = self._writer.picks[live].max()
            logprobs = host.logprobs(count, self._writer.top[live].max(), picks)
            prefix = 2 if picks else 1
        host.prefixes[prefix].copy_(results.prefixes[prefix], non_blocking=True)
        token_ids = host.token_ids.numpy()[:count]
        event = Event(self._device)
        self._last = PendingSample(
            rows, wanted, token_ids, logprobs, observers, event, drafts, self._committed, supports
        )
        return self._last

    def last_draw(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """On the device, for a draw of so many logit rows: their table rows, and their tokens."""
        return self._inputs[0, :count], self._flat[:count]

    def needs_of(self, rows: np.ndarray) -> Needs:
        return Needs(self._needs_of(rows))

    def propose(
        self, inputs: TokenInputs, sources: torch.Tensor, needs: Needs, out: torch.Tensor
    ) -> None:
        """Sample draft tokens from a model's logits for `inputs`, with their positions' noise."""
        size, no_masks = len(out), self._prompt_inputs[1]
        batch = self._batch(size, needs, [inputs.rows, no_masks, inputs.offsets])
        self._provider.draw(self._logits[:size], batch, out)
        if self._rejection:
            self._rejection.keep(self._logits[:size], batch, sources)

    def score(
        self, logits: torch.Tensor, targets: torch.Tensor, options: LogprobOptions
    ) -> Callable[[], Logprobs]:
        """Launch the computation of prompt logprobs.

        Returns a function that reads them. Call it only after an `Event` recorded later has passed.
        """
        count = len(logits)
        self._writer.write_prompt_row(options)
        batch = self._batch(count, Needs.LOGPROBS, self._prompt_inputs)
        token_ids = targets.to(torch.int32, copy=True)
        results = self._results(count)
        self._provider.score(logits[:, : batch.token_count], batch, token_ids, results.scores)
        host = Results.from_buffer(to_host(results.prefixes[-1]), count, self._max_top)
        views = host.logprobs(count, options.prompt_top, len(options.token_ids))
        return partial(views.take, np.arange(count))

    def compute(
        self,
        size: int,
        needs: Needs,
        rejection: RejectionSampler | None = None,
        commits: bool = True,
    ) -> None:
        """Run the provider on the rows last uploaded. Graphs capture this; benchmarks time it."""
        logits, batch = self._logits[:size], self._batch(size, needs)
        token_ids, scores, _ = self._results(size)
        self._provider.draw(logits, batch, token_ids)
        if rejection:
            rejection.correct(logits, batch, self._inputs[3, :size], token_ids)
        if needs & Needs.LOGPROBS and "logprobs" in self.features:
            self._provider.score(logits, batch, token_ids, scores)
        if commits:
            self._provider.commit(batch, token_ids)

    def _needs_of(self, rows: np.ndarray) -> int:
        return int(np.bitwise_or.reduce(self._writer.needs[rows]))

    def _batch(self, size: int, needs: Needs, inputs: list[torch.Tensor] | None = None) -> Batch:
        rows, mask_index, offsets = inputs or self._inputs[:3]
        return Batch(
            self._writer.tables,
            rows[:size],
            mask_index[:size],
            offsets[:size],
            self._masks.bits,
            needs,
            self._padding_row,
            self._writer.token_count,
            self._max_offset,
        )

    def _upload_inputs(self, *columns: np.ndarray) -> None:
        """Set the first lines of `_inputs` to `columns`, and pad everything else."""
        if (content := [column.tobytes() for column in columns]) != self._uploaded:
            inputs = np.empty(self._inputs.shape, np.int32)
            inputs.T[:] = self._padding_row, -1, 0, -1
            for line, column in zip(inputs, columns, strict=False):
                line[: len(column)] = column
            upload(self._inputs, inputs)
            self._uploaded = content
