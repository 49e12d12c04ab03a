"""The sampling facade: what the worker calls, whichever provider does the arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ...protocol.errors import Failure, StartError
from ...protocol.model import ModelInfo
from ...protocol.options import MAX_LOGPROB_TOKEN_IDS, LogprobOptions, Sampling
from ...protocol.sequences import Drawn, Logprobs
from ...protocol.settings import Settings
from ...protocol.steps import Seat
from ..graphs import Graphs
from ..observers.runner import ObserverRunner, Watch
from ..rows import RowTables
from ..transfer import Fence, to_host, upload
from . import registry
from .masks import Masks
from .provider import NO_LEGAL_TOKEN, NOT_FINITE, Batch, Scores
from .tables import EVERYTHING, Needs, TableWriter

FAILURES = {
    NO_LEGAL_TOKEN: Failure(
        400,
        "No token is legal at this position: together, the constraint, allowed_token_ids, "
        "bad_words and min_tokens rule out every one.",
    ),
    NOT_FINITE: Failure(500, "The model's logits for this request are not finite (NaN or +inf)."),
}


@dataclass(frozen=True)
class Settled:
    counts: np.ndarray  # int32, one for each drawn row: 0 if it was late, failed or was vacated
    drawn: Drawn
    failures: dict[int, Failure]  # by table row


@dataclass
class Draw:
    """A step's tokens, on their way from the device."""

    rows: np.ndarray
    wanted: np.ndarray  # bool: neither late nor vacated since
    token_ids: torch.Tensor
    logprobs: Callable[[], Logprobs] | None
    watch: Watch | None
    fence: Fence
    committed: np.ndarray  # the sampler's count of each table row's output tokens

    def done(self) -> bool:
        return self.fence.passed()

    def settle(self) -> Settled:
        """Wait for the tokens. Call it once, before the next draw."""
        self.fence.wait()
        token_ids = self.token_ids.numpy()
        kept = self.wanted & (token_ids >= 0)
        failed = np.flatnonzero(kept != self.wanted)
        failures = {int(self.rows[i]): FAILURES[token_ids[i]] for i in failed}
        observations = {}
        if self.watch is not None:
            observations = self.watch.consume(token_ids, self.committed[self.rows], kept, failures)
        self.committed[self.rows] += kept
        logprobs = None if self.logprobs is None else self.logprobs().take(kept)
        drawn = Drawn(token_ids[kept], logprobs, observations)
        return Settled(kept.astype(np.int32), drawn, failures)


class Sampler:
    """Draws from `logits`, the buffer that the forward pass fills. Only TP rank 0 `reports`."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        tables: RowTables,
        graphs: Graphs,
        logits: torch.Tensor,
        reports: bool,
    ) -> None:
        self._device, self._graphs, self._padding_row = tables.device, graphs, tables.padding_row
        self.backend, provider = registry.resolve(settings.sampling_backend, logits.is_cuda)
        self._writer = TableWriter(model, tables)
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

        def buffer(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(len(logits), *shape, dtype=dtype, device=self._device)

        # Table rows and mask indices, in one piece so that one copy sends both.
        self._inputs = buffer(2).view(2, -1)
        self._sent = b""  # what `_inputs` holds
        self._masks = buffer(self._writer.tables.allowed.shape[1])
        self._mask_stream = torch.Stream(self._device) if logits.is_cuda else None
        self._token_ids = buffer()
        self._scores = Scores(
            chosen=buffer(dtype=torch.float32),
            ranks=buffer(),
            top_ids=buffer(settings.max_logprobs),
            top=buffer(settings.max_logprobs, dtype=torch.float32),
            picked=buffer(MAX_LOGPROB_TOKEN_IDS, dtype=torch.float32),
        )
        self._prompt_rows = buffer().fill_(self._writer.prompt_row), buffer().fill_(-1)
        self._committed = np.zeros(len(logits), np.int64)
        self._replays: dict[int, list[tuple[int, Callable[[], None]]]] = {}  # by size, variant
        self._last: Draw | None = None

    def warm_up(self) -> None:
        """Compile and capture all that a step can need."""
        self._send(np.zeros(0, np.int32), np.zeros(0, np.int32))
        self._logits.normal_(generator=torch.Generator(self._device))
        # The largest first: smaller graphs then fit in its scratch memory.
        for size in reversed(self._graphs.sizes if self._graphs.enabled else [1]):
            batch = self._batch(size, EVERYTHING)
            self._observers.capture(self._logits[:size], batch, self._token_ids[:size])
            self._replays[size] = [
                (~int(needs), self._graphs.capture(partial(self.compute, size, needs)))
                for needs in self._provider.variants
            ]
        for _, replay in self._replays[size]:
            replay()  # without graphs, the first run
        if "logprobs" in self.features:
            self.score(self._logits[:1], self._token_ids[:1], LogprobOptions())
        # The first use of a torch kernel loads it, which takes milliseconds.
        self._writer.write([_trial_seat(self._writer.prompt_row)])
        Fence(self._device).wait()

    def seat(self, seats: list[Seat]) -> None:
        if seats:
            self._writer.write(seats)
            self._observers.seat(seats)
        for seat in seats:
            self._committed[seat.row] = len(seat.token_ids) - seat.prompt_len

    def vacate(self, rows: list[int]) -> None:
        """Drop these rows' tokens from the draw that is not yet settled."""
        if rows and self._last is not None:
            gone = np.zeros(len(self._committed), bool)
            gone[rows] = True
            self._last.wanted &= ~gone[self._last.rows]

    def end(self, sequence_ids: list[int]) -> None:
        self._observers.end(sequence_ids)

    def draw(self, rows: np.ndarray, masks: Masks | None) -> Draw:
        """Start drawing a token for each of `rows`, from the logits at the same index."""
        count, size = len(rows), self._graphs.padded(len(rows))
        if masks is None:
            wanted, live, mask_index = np.ones(count, bool), rows, np.zeros(0, np.int32)
        else:
            wanted = ~masks.late
            live = np.where(wanted, rows, self._padding_row)
            mask_index = np.where(wanted, masks.index, -1)
            self._send_masks(masks.bits[: mask_index.max() + 1])
        self._send(live, mask_index)
        needs = int(np.bitwise_or.reduce(self._writer.needs[live]))
        if masks is not None:
            needs |= Needs.GRAMMAR.value

        watch = self._observers.watch(live)
        if watch is not None:
            watch.before(self._logits[:size], self._batch(size, Needs(needs)))
        if self._graphs.enabled:
            next(replay for lacks, replay in self._replays[size] if not needs & lacks)()
        else:
            self.compute(size, Needs(needs))
        if watch is not None:
            watch.after(self._token_ids[:size])
        logprobs = self._fetch_scores(count, live) if needs & Needs.LOGPROBS.value else None
        token_ids = to_host(self._token_ids[:count])
        fence = Fence(self._device)
        self._last = Draw(rows, wanted, token_ids, logprobs, watch, fence, self._committed)
        return self._last

    def score(
        self, logits: torch.Tensor, targets: torch.Tensor, options: LogprobOptions
    ) -> Callable[[], Logprobs]:
        """Start scoring prompt positions. Call the result once a later `Fence` is passed."""
        count = len(logits)
        self._writer.write_prompt_row(options)
        batch = self._batch(count, Needs.LOGPROBS, self._prompt_rows)
        token_ids = targets.to(torch.int32, copy=True)
        out = Scores(*(column[:count] for column in self._scores))
        self._provider.score(logits[:, : batch.token_count], batch, token_ids, out)
        return self._fetch_scores(count, np.array([self._writer.prompt_row]))

    def compute(self, size: int, needs: Needs) -> None:
        """The provider's work for the rows last sent: what a graph holds, and benchmarks time."""
        logits, batch = self._logits[:size], self._batch(size, needs)
        token_ids = self._token_ids[:size]
        self._provider.draw(logits, batch, token_ids)
        if needs & Needs.LOGPROBS and "logprobs" in self.features:
            out = Scores(*(column[:size] for column in self._scores))
            self._provider.score(logits, batch, token_ids, out)
        self._provider.commit(batch, token_ids)

    def _batch(
        self, size: int, needs: Needs, inputs: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> Batch:
        rows, mask_index = inputs or self._inputs
        return Batch(
            self._writer.tables,
            rows[:size],
            mask_index[:size],
            self._masks,
            needs,
            self._padding_row,
            self._writer.token_count,
        )

    def _send(self, rows: np.ndarray, mask_index: np.ndarray) -> None:
        inputs = np.full(self._inputs.shape, -1, np.int32)
        inputs[0] = self._padding_row
        inputs[0, : len(rows)] = rows
        inputs[1, : len(mask_index)] = mask_index
        if (content := inputs.tobytes()) != self._sent:
            upload(self._inputs, inputs)
            self._sent = content

    def _send_masks(self, bits: torch.Tensor) -> None:
        target = self._masks[: len(bits), : bits.shape[1]]
        if self._mask_stream is None:
            target.copy_(bits)
            return
        # Megabytes a step, so they travel during the forward pass. Their last reader, the
        # previous draw, has been settled.
        with self._mask_stream:
            target.copy_(bits, non_blocking=True)
        torch.accelerator.current_stream().wait_stream(self._mask_stream)

    def _fetch_scores(self, count: int, rows: np.ndarray) -> Callable[[], Logprobs]:
        """Start copying the columns that `rows` asked for, as one piece."""
        top, picks = int(self._writer.top[rows].max()), int(self._writer.picks[rows].max())
        chosen, ranks, top_ids, tops, picked = self._scores
        columns = (
            chosen[:count, None],
            ranks[:count, None].view(torch.float32),
            top_ids[:count, :top].view(torch.float32),
            tops[:count, :top],
            picked[:count, :picks],
        )
        host = to_host(torch.cat(columns, 1))

        def read() -> Logprobs:
            floats, middle = host.numpy(), 2 + top
            integers = floats.view(np.int32)
            return Logprobs(
                floats[:, 0].copy(),
                integers[:, 1].copy(),
                integers[:, 2:middle].copy(),
                floats[:, middle : middle + top].copy(),
                floats[:, middle + top :].copy(),
            )

        return read


def _trial_seat(row: int) -> Seat:
    sampling = Sampling(max_tokens=1, logit_bias={0: 1.0}, presence_penalty=1.0)
    return Seat(
        row=row, sequence_id=-1, token_ids=np.zeros(1, np.int32), prompt_len=1, sampling=sampling
    )
