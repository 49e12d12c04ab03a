"""How many draft tokens each row may have: none while drafting measures as slower than not."""

from dataclasses import dataclass

import numpy as np

from ..protocol.settings import EngineConfig
from .request import Request

# Time is counted in steps without drafts. Drafting earns what it saves, pays what it wastes, and
# stops when it has nothing left.
_ALLOWANCE = 0.01  # earned by every step, so that drafting is tried again
_INITIAL_SAVED_STEPS = 10.0
_MAX_SAVED_STEPS = 32.0  # enough for the free text between two runs of drafts
_SAVED_STEPS_TO_RESUME = 1.0
_CHEAPEST_STEP = 1.1  # anything quicker means that the plain steps were disturbed
_DEAREST_STEP = 6.0  # anything slower was disturbed
_PLAIN_STEPS = 3  # without drafts, to time a batch size
_PLAIN_EVERY = 256  # steps with drafts


@dataclass
class _BatchStats:
    """Of batches of about one size."""

    plain_seconds: float = 0.0
    plain_steps_due: int = _PLAIN_STEPS
    drafting_steps: int = 0
    saved_steps: float = _INITIAL_SAVED_STEPS
    paused: bool = False


class SpeculationPolicy:
    def __init__(self, settings: EngineConfig) -> None:
        self._most = settings.speculative_tokens if settings.proposers else 0
        self._room = min(settings.drafting_rows, settings.max_num_batched_tokens)
        self._only_grammar = settings.proposers == ("grammar",)
        self._adapts = settings.speculative_adaptive
        # By row, as its acceptance suggests.
        self._lengths = np.zeros(settings.max_num_seqs, np.int32)
        self._eligible = np.zeros(settings.max_num_seqs, bool)
        self._stats: dict[int, _BatchStats] = {}  # by the batch size's bit length
        self._last_was_plain = False

    def add(self, request: Request) -> None:
        constrained = request.sequence.constraint is not None
        self._eligible[request.row] = not request.search and (constrained or not self._only_grammar)
        self._lengths[request.row] = self._most

    def limits(self, runs: np.ndarray) -> np.ndarray | None:
        """By row, for a step in which just the rows marked in `runs` decode. None for no drafts."""
        if not self._most or not (count := np.count_nonzero(eligible := self._eligible & runs)):
            return None
        rows = int(np.count_nonzero(runs))
        stats = self._stats_for(rows)
        share = (self._room - rows) // int(count)
        if share < 1 or (self._adapts and (stats.paused or stats.plain_steps_due)):
            return None
        limits: np.ndarray = np.minimum(self._lengths, share) * eligible
        return limits

    def learn(
        self, rows: np.ndarray, counts: np.ndarray, drafted: np.ndarray | None, seconds: float
    ) -> None:
        """From a step of decoding rows alone. `drafted` is None if it was allowed no drafts."""
        if not self._most or not self._adapts:
            return
        stats = self._stats_for(len(rows))
        steady, self._last_was_plain = self._last_was_plain, drafted is None
        gain = _ALLOWANCE
        if drafted is not None:
            if np.count_nonzero(drafted) and not self._only_grammar:  # forced text is no guess
                lengths = self._lengths[rows] + np.where(counts > drafted, 2, -1) * (drafted > 0)
                self._lengths[rows] = np.minimum(np.maximum(lengths, 1), self._most)
            cost = seconds / (stats.plain_seconds or seconds)
            gain += int(counts.sum()) / len(counts) - min(max(cost, _CHEAPEST_STEP), _DEAREST_STEP)
            stats.drafting_steps += 1
            if stats.drafting_steps % _PLAIN_EVERY == 0:
                stats.plain_steps_due = _PLAIN_STEPS
        elif steady:  # the first after any other kind overlaps with that
            known = stats.plain_seconds or seconds
            stats.plain_seconds = known + (min(seconds, 2 * known) - known) / 4
            stats.plain_steps_due = max(stats.plain_steps_due - 1, 0)
        stats.saved_steps = min(stats.saved_steps + gain, _MAX_SAVED_STEPS)
        stats.paused = stats.saved_steps < (_SAVED_STEPS_TO_RESUME if stats.paused else 0)

    def note_other_step(self) -> None:
        self._last_was_plain = False

    def _stats_for(self, rows: int) -> _BatchStats:
        return self._stats.setdefault(rows.bit_length(), _BatchStats())
