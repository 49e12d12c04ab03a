"""Keeps a matcher for each constrained row, and makes each step's masks while the GPU works."""

import functools
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from ...grammar.engines import Engines, Grammar, Matcher
from ...protocol.errors import Failure, Fault
from ...protocol.grammars import MaskFailed
from ...protocol.model import ModelInfo
from ...protocol.recoveries import recovered
from ...protocol.steps import NewRequest
from ..host_tokens import HostTokenTable
from ..sampling.drafts import Drafts
from ..sampling.masks import Masks
from .fillers import (
    MASK_TIMEOUT,
    BatchedMaskFiller,
    LateShare,
    MatcherInputs,
    PerRowMaskFiller,
    RowMask,
)

Result = TypeVar("Result")

_MAX_PENDING_TOKENS = 64  # for the batched filler; more than any draft
_PER_ROW_TOKENS = 64  # after a slow mask, its row uses the per-row filler for this many tokens
_RECLAIM_SECONDS = 0.25  # the wait for a late thread's matchers, before they are rebuilt
_STUCK_PER_THREAD = 8  # with more stuck threads than this for each that it should have, we restart
_NEVER = np.iinfo(np.int32).max


@dataclass
class StepMasks:
    """The masks for one call of the sampler."""

    masks: Masks
    satisfied: np.ndarray  # bool, for each logit row: its grammar allows it to stop here
    failures: dict[int, Failure] = field(default_factory=dict)  # by row
    steered: list[int] = field(default_factory=list)  # these two as in `StepReport`
    closed_thinking: int = 0

    def restrict(self, logit_row: int, allowed: np.ndarray) -> None:
        """Allow only these tokens, unless the row's grammar allows none of them."""
        lines, index = self.masks.bits.numpy(), self.masks.index
        if self.masks.late[logit_row]:
            return
        if index[logit_row] < 0:
            index[logit_row] = np.setdiff1d(np.arange(len(lines)), index)[0]
            lines[index[logit_row]] = allowed
        elif np.count_nonzero(both := lines[index[logit_row]] & allowed):
            lines[index[logit_row]] = both


class _LateRow(NamedTuple):
    """A row whose matcher is still with a late thread."""

    share: LateShare
    matcher: Matcher
    fed: int


class MaskMaker:
    """Fills the masks of all rows in one parallel batch.

    If one thread's share is late, its rows are then filled one at a time, which isolates the slow
    one. A row whose mask isn't ready is marked late, and samples no token in that step.
    """

    def __init__(
        self,
        engines: Engines,
        model: ModelInfo,
        host_tokens: HostTokenTable,
        threads: int,
        pinned: bool,
        timeout: float,
        report: Callable[[MaskFailed], None],
    ) -> None:
        """`timeout` is for any one mask. Only rank 0 sends step reports, so all get `report`."""
        self._timeout, self._report = timeout, report
        self._max_stuck = _STUCK_PER_THREAD * max(threads, 2)
        rows, words = len(host_tokens.lengths), -(-model.vocab_size // 32)
        self._host_tokens = host_tokens
        self._eos_word, self._eos_bit = divmod(model.eos_ids[0], 32)
        self._is_eos = np.isin(np.arange(model.vocab_size), model.eos_ids)
        self._new_batched_filler = functools.partial(
            BatchedMaskFiller, engines, threads, (rows, words), pinned
        )
        self._batched = self._new_batched_filler()
        self._per_row = PerRowMaskFiller(engines, words, max(threads, 2))
        self._late_shares: list[LateShare] = []  # whose threads may still run
        self._late_rows: dict[int, _LateRow] = {}
        self._sequence_ids: dict[int, int] = {}  # by row
        self._grammars: dict[int, Grammar] = {}
        # Each row's next mask from the per-row filler, and the sequence length that it is for.
        self._row_masks: dict[int, tuple[futures.Future[RowMask], int]] = {}

        self._constrained = np.zeros(rows, bool)
        self._matchers = np.full(rows, None)  # None when it has to be rebuilt from the output
        self._fed = np.zeros(rows, np.int32)  # the sequence length that its matcher has reached
        # The length from which it uses the batched filler.
        self._batched_from = np.full(rows, _NEVER)

    def update_rows(
        self, removed_rows: list[int], new_requests: list[tuple[NewRequest, Grammar]]
    ) -> None:
        parents = {
            row: (self._matchers[row], self._fed[row], self._batched_from[row])
            for row in removed_rows
            if self._grammars.pop(row, None)
        }
        for row in parents:
            self._constrained[row], self._matchers[row], self._batched_from[row] = (
                False,
                None,
                _NEVER,
            )
            if row_mask := self._row_masks.pop(row, None):
                row_mask[0].cancel()
            self._late_rows.pop(row, None)
        stuck = self._stuck_grammars() if new_requests else ()
        for request, grammar in new_requests:
            row = request.row
            self._grammars[row], self._constrained[row] = grammar, True
            self._fed[row], self._sequence_ids[row] = request.prompt_len, request.sequence_id
            if grammar in stuck:
                continue  # it fails at its first mask, and must not stall another thread
            if request.parent_row is not None and (parent := parents[request.parent_row])[0]:
                matcher, self._fed[row], self._batched_from[row] = parent
                self._matchers[row] = matcher.fork()
            elif len(request.token_ids) == request.prompt_len:
                self._matchers[row], self._batched_from[row] = grammar.matcher(), 0

    def forced_text(self, rows: np.ndarray) -> dict[int, bytes]:
        """The text that each row's grammar forces next, for the rows that use the batched filler.

        None of the rows may have sampled EOS.
        """
        rows = rows[self._can_batch(rows)]
        forced = self._in_batched_filler(self._batched.forced_text, rows, [])
        return dict(zip(rows.tolist(), forced or (), strict=False))

    def make(self, rows: np.ndarray, drafts: Drafts | None = None) -> StepMasks | None:
        """Return None if no logit row is constrained. The masks are valid until the next call."""
        if not self._grammars or not np.count_nonzero(constrained := self._constrained[rows]):
            return None
        # A row that sampled EOS is still in the next step, which was launched before that was
        # known. It gets no mask.
        leads = constrained & ~self._finished(rows)
        if drafts:
            leads &= drafts.offsets == 0
        index = np.full(len(rows), -1, np.int32)
        failures: dict[int, Failure] = {}
        self._fill_batched(
            rows, (leads & self._can_batch(rows)).nonzero()[0], drafts, index, failures
        )
        if len(others := (leads & (index < 0)).nonzero()[0]):
            nothing_else_runs = np.isin(rows, rows[others]).all()
            self._fill_per_row(
                rows, others, index, failures, MASK_TIMEOUT if nothing_else_runs else 0
            )
        if failures:
            index[np.isin(rows, list(failures))] = -1
            for row, failure in failures.items():
                stuck = failure == self._stuck_failure()
                self._report(MaskFailed(self._sequence_ids[row], failure, stuck))

        unmasked = index < 0
        ends = self._batched.lines[index, self._eos_word] >> self._eos_bit & 1
        masks = Masks(self._batched.bits, index, late=constrained & unmasked)
        return StepMasks(masks, unmasked | (ends != 0), failures)

    def unmasked(self, count: int) -> StepMasks:
        """In place of None from `make`, for a caller that has masks of its own to add."""
        masks = Masks(self._batched.bits, np.full(count, -1, np.int32), np.zeros(count, bool))
        return StepMasks(masks, np.ones(count, bool))

    def _finished(self, rows: np.ndarray) -> np.ndarray:
        host_tokens, lengths = self._host_tokens, self._host_tokens.lengths[rows]
        finished: np.ndarray = self._is_eos[host_tokens.tokens[rows, lengths - 1]]
        finished &= lengths > host_tokens.prompt_lens[rows]
        return finished

    def _can_batch(self, rows: np.ndarray) -> np.ndarray:
        lengths = self._host_tokens.lengths[rows]
        can_batch: np.ndarray = lengths >= self._batched_from[rows]
        can_batch &= lengths - self._fed[rows] <= _MAX_PENDING_TOKENS
        return can_batch

    def _in_batched_filler(
        self, work: Callable[[MatcherInputs], Result], rows: np.ndarray, drafts: list[list[int]]
    ) -> Result | None:
        """Run `work` on the rows' matchers, and set aside the rows of threads that are late."""
        if not len(rows):
            return None
        fed, lengths = self._fed[rows], self._host_tokens.lengths[rows]
        pending = self._host_tokens.tokens[rows, fed, None].tolist()
        for i in (lengths - fed != 1).nonzero()[0].tolist():
            pending[i] = self._host_tokens.since(rows[i], fed[i])
        self._fed[rows] = lengths
        result = work(MatcherInputs(self._matchers[rows].tolist(), pending, drafts))
        if self._batched.late:
            self._set_aside_late_rows(rows)
        return result

    def _set_aside_late_rows(self, rows: np.ndarray) -> None:
        old, self._batched = self._batched, self._new_batched_filler()
        old.abandon()
        self._batched.lines[:] = old.lines
        self._late_shares = [each for each in self._late_shares if each.intact() is None] + old.late
        for share in old.late:
            for row in rows[share.indices].tolist():
                self._late_rows[row] = _LateRow(share, self._matchers[row], self._fed[row])
                self._matchers[row], self._batched_from[row] = None, _NEVER
                self._fed[row] = self._host_tokens.prompt_lens[row]
        count = sum(len(share.indices) for share in old.late)
        recovered("late_masks", "Some masks are late", rows=count, of=len(rows))

    def _reclaim_late_rows(self, wait: float) -> None:
        """Take back the matchers of late threads that have finished. The others are rebuilt."""
        for row, (share, matcher, fed) in list(self._late_rows.items()):
            intact, wait = share.intact(wait), 0
            if intact:
                self._matchers[row], self._fed[row] = matcher, fed
            if intact is not None or time.monotonic() > share.late_at + _RECLAIM_SECONDS:
                del self._late_rows[row]

    def _stuck_grammars(self) -> list[Grammar]:
        """A stuck thread can't be ended, and keeps a core busy. Only a restart frees too many."""
        stuck = self._per_row.stuck(self._timeout)
        shares = (each for each in self._late_shares if each.intact() is None)
        count = len(stuck) + sum(each.stopwatch.seconds > self._timeout for each in shares)
        if count > self._max_stuck:
            raise Fault(f"{count} threads are stuck in grammars' masks")
        return stuck

    def _stuck_failure(self) -> Failure:
        return Failure(400, f"the grammar took over {self._timeout:g} s to allow a single token")

    def _fill_batched(
        self,
        rows: np.ndarray,
        indices: np.ndarray,
        drafts: Drafts | None,
        index: np.ndarray,
        failures: dict[int, Failure],
    ) -> None:
        """Fill the masks of the logit rows at `indices`, and of the drafts that follow them."""
        drafted = drafts.of_runs(indices) if drafts else []
        if (filled := self._in_batched_filler(self._batched.fill, rows[indices], drafted)) is None:
            return
        index[indices] = np.arange(len(indices))
        if self._late_rows:
            index[np.isin(rows, list(self._late_rows))] = -1
        failed, draft_masks = filled
        for i, depth, line in draft_masks:
            index[indices[i] + depth] = line
        for row in rows[indices[failed]].tolist() if failed else ():
            failures[row] = _engine_failure(self._matchers[row].error())

    def _fill_per_row(
        self,
        rows: np.ndarray,
        indices: np.ndarray,
        index: np.ndarray,
        failures: dict[int, Failure],
        wait: float,
    ) -> None:
        """Add the masks that are ready to the buffer and to `index`. Drafts get none."""
        self._reclaim_late_rows(wait)
        indices = indices[~np.isin(rows[indices], list(self._late_rows))]
        stuck = self._stuck_grammars()
        for row in rows[indices].tolist():
            if self._grammars[row] in stuck:
                failures[row] = self._stuck_failure()
        indices = indices[~np.isin(rows[indices], list(failures))]
        jobs = [self._row_mask(row) for row in rows[indices].tolist()]
        free_lines = iter(np.setdiff1d(np.arange(len(self._constrained)), index))
        self._per_row.ensure_thread()
        futures.wait(jobs, wait, futures.FIRST_COMPLETED)
        for logit_row, row, job in zip(indices, rows[indices].tolist(), jobs, strict=True):
            if not job.done():
                continue
            if error := job.exception():
                failures[row] = Failure(500, f"the grammar engine raised {type(error).__name__}")
            elif (row_mask := job.result()).bits is None:
                failures[row] = _engine_failure(row_mask.matcher.error())
            else:
                self._matchers[row] = row_mask.matcher
                if row_mask.seconds > MASK_TIMEOUT / 2:
                    self._batched_from[row] = self._fed[row] + _PER_ROW_TOKENS
                elif self._batched_from[row] == _NEVER:
                    self._batched_from[row] = self._fed[row] + 1
                index[logit_row] = line = next(free_lines)
                self._batched.lines[line] = row_mask.bits

    def _row_mask(self, row: int) -> futures.Future[RowMask]:
        """The per-row filler's job for the row. It owns the matcher until this mask is used."""
        length = int(self._host_tokens.lengths[row])
        if row not in self._row_masks or self._row_masks[row][1] != length:
            pending = self._host_tokens.since(row, self._fed[row])
            job = self._per_row.submit(self._grammars[row], self._matchers[row], pending)
            self._row_masks[row], self._fed[row] = (job, length), length
            self._batched_from[row] = max(self._batched_from[row], length + 1)
        return self._row_masks[row][0]


def _engine_failure(cause: str) -> Failure:
    return Failure(400, f"the grammar engine gave up on this output: {cause}")
