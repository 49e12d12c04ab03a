"""Adaptive speculation: how many draft tokens each row may have.

A row's limit follows its acceptance. The policy also times steps with and without drafts, and keeps
a balance of the time that drafting has saved. It pauses drafting while that balance is negative.
"""

from dataclasses import dataclass

import numpy as np

from ..protocol.settings import EngineConfig
from .request import Request

# Times are in units of one plain step, which is a step without drafts.
_GAIN_PER_STEP = 0.01  # added to the balance by every step, so that drafting is tried again
_INITIAL_SAVED_STEPS = 10.0
_MAX_SAVED_STEPS = 32.0  # enough to last through the free text between two stretches of good drafts
_SAVED_STEPS_TO_RESUME = 1.0
# A drafting step's measured cost is clamped to this range. Beyond it, the host was just busy.
_MIN_COST, _MAX_COST = 1.1, 6.0
_PLAIN_STEPS = 3  # that are run to time a batch size
_PLAIN_EVERY = 256  # drafting steps, after which plain steps are timed again


@dataclass
class _BatchStats:
    """Timings of the batches whose sizes lie between two powers of two."""

    plain_seconds: float = 0.0
    plain_steps_due: int = _PLAIN_STEPS
    drafting_steps: int = 0
    saved_steps: float = _INITIAL_SAVED_STEPS
    paused: bool = False


class SpeculationPolicy:
    def __init__(self, settings: EngineConfig) -> None:
        self._max_draft = settings.speculative_tokens if settings.proposers else 0
        self._max_rows = min(settings.drafting_rows, settings.max_num_batched_tokens)
        self._only_grammar = settings.proposers == ("grammar",)
        self._adapts = settings.speculative_adaptive
        # By row: the draft length that its acceptance so far suggests.
        self._lengths = np.zeros(settings.max_num_seqs, np.int32)
        self._eligible = np.zeros(settings.max_num_seqs, bool)
        self._stats: dict[int, _BatchStats] = {}  # by the batch size's bit length
        self._last_was_plain = False

    def add(self, row: int, request: Request) -> None:
        constrained = request.sequence.constraint is not None
        self._eligible[row] = not request.search and (constrained or not self._only_grammar)
        self._lengths[row] = self._max_draft

    def limits(self, runs: np.ndarray) -> np.ndarray | None:
        """Limits by row, for a step in which the rows marked in `runs` decode. None: no drafts."""
        if not self._max_draft or not (
            count := np.count_nonzero(eligible := self._eligible & runs)
        ):
            return None
        rows = int(np.count_nonzero(runs))
        stats = self._stats_for(rows)
        share = (self._max_rows - rows) // int(count)
        if share < 1 or (self._adapts and (stats.paused or stats.plain_steps_due)):
            return None
        limits: np.ndarray = np.minimum(self._lengths, share) * eligible
        return limits

    def learn(
        self, rows: np.ndarray, counts: np.ndarray, drafted: np.ndarray | None, seconds: float
    ) -> None:
        """Learn from a step without prefill. `drafted` is None if it was allowed no drafts."""
        if not self._max_draft or not self._adapts:
            return
        stats = self._stats_for(len(rows))
        steady, self._last_was_plain = self._last_was_plain, drafted is None
        gain = _GAIN_PER_STEP
        if drafted is not None:
            if np.count_nonzero(drafted) and not self._only_grammar:  # its drafts aren't guesses
                lengths = self._lengths[rows] + np.where(counts > drafted, 2, -1) * (drafted > 0)
                self._lengths[rows] = np.minimum(np.maximum(lengths, 1), self._max_draft)
            cost = seconds / (stats.plain_seconds or seconds)
            gain += int(counts.sum()) / len(counts) - min(max(cost, _MIN_COST), _MAX_COST)
            stats.drafting_steps += 1
            if stats.drafting_steps % _PLAIN_EVERY == 0:
                stats.plain_steps_due = _PLAIN_STEPS
        elif steady:  # the first plain step overlaps the step before it, so its time is off
            known = stats.plain_seconds or seconds
            stats.plain_seconds = known + (min(seconds, 2 * known) - known) / 4
            stats.plain_steps_due = max(stats.plain_steps_due - 1, 0)
        stats.saved_steps = min(stats.saved_steps + gain, _MAX_SAVED_STEPS)
        stats.paused = stats.saved_steps < (_SAVED_STEPS_TO_RESUME if stats.paused else 0)

    def note_other_step(self) -> None:
        self._last_was_plain = False

    def _stats_for(self, rows: int) -> _BatchStats:
        return self._stats.setdefault(rows.bit_length(), _BatchStats())
