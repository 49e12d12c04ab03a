"""Adaptive speculation: how many draft tokens each row may have.

For the host's proposers, a row's limit follows its acceptance. A model drafts for all rows at once,
to the depth that gives the most tokens a second. The policy also times steps with and without
drafts, and keeps a balance of the time that drafting has saved. It pauses drafting while that
balance is negative.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..protocol.sequences import Sequence
from ..protocol.settings import EngineConfig
from .draft_depth import DepthChooser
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


class DraftPlan(NamedTuple):
    """As the fields of a `Step`."""

    limits: np.ndarray
    depth: int = 0
    trees: bool = False

    @property
    def max_accepted(self) -> np.ndarray:
        return np.minimum(self.limits, self.depth) if self.trees else self.limits


@dataclass
class _BatchStats:
    """Timings of the batches whose sizes lie between two powers of two."""

    depths: DepthChooser
    plain_seconds: float = 0.0
    plain_steps_due: int = _PLAIN_STEPS
    drafting_steps: int = 0
    saved_steps: float = _INITIAL_SAVED_STEPS
    paused: bool = False


class SpeculationPolicy:
    def __init__(self, settings: EngineConfig) -> None:
        self._max_draft = settings.speculative_tokens if settings.proposers else 0
        self._max_depth, self._tree_rows = settings.draft_depth, settings.tree_rows
        self._max_rows = min(settings.drafting_rows, settings.max_num_batched_tokens)
        self._guesses = "ngram" in settings.proposers  # unlike a grammar's, its drafts may fail
        self._has_grammar = "grammar" in settings.host_proposers
        self._adapts = settings.speculative_adaptive
        # By row: the longest draft from the host, which follows its acceptance if that guesses.
        self._lengths = np.zeros(settings.max_num_seqs, np.int32)
        self._eligible, self._needs_chain = np.zeros((2, settings.max_num_seqs), bool)
        self._stats: dict[int, _BatchStats] = {}  # by the batch size's bit length
        self._last_was_plain = False

    def add(self, row: int, request: Request) -> None:
        constrained = request.sequence.constraint is not None
        from_host = self._guesses or (constrained and self._has_grammar)
        self._eligible[row] = not request.search and (from_host or self._max_depth > 0)
        self._lengths[row] = self._max_draft * from_host
        self._needs_chain[row] = _needs_chain(request.sequence)

    def plan(self, runs: np.ndarray) -> DraftPlan | None:
        """With limits by row, for a step in which the rows marked in `runs` decode."""
        if not self._max_draft or not (
            count := np.count_nonzero(eligible := self._eligible & runs)
        ):
            return None
        rows = int(np.count_nonzero(runs))
        stats = self._stats_for(rows)
        share = (self._max_rows - rows) // int(count)
        if share < 1 or (self._adapts and (stats.paused or stats.plain_steps_due)):
            return None
        if rows <= self._tree_rows and not np.count_nonzero(self._needs_chain & runs):
            return DraftPlan(eligible * np.int32(self._max_draft), self._max_depth, trees=True)
        depth = min(self._max_depth, share)
        if depth and self._adapts:
            depth = stats.depths.choose(depth)
        return DraftPlan(np.maximum(np.minimum(self._lengths, share), depth) * eligible, depth)

    def learn(
        self,
        rows: np.ndarray,
        counts: np.ndarray,
        drafted: np.ndarray | None,
        seconds: float,
        chain_depth: int = 0,
    ) -> None:
        """Learn from a step without prefill. `drafted` is None if it was allowed no drafts."""
        if not self._max_draft or not self._adapts:
            return
        stats = self._stats_for(len(rows))
        steady, self._last_was_plain = self._last_was_plain, drafted is None
        gain = _GAIN_PER_STEP
        if drafted is not None:
            if self._guesses and np.count_nonzero(drafted):
                lengths = self._lengths[rows] + np.where(counts > drafted, 2, -1) * (drafted > 0)
                self._lengths[rows] = np.minimum(np.maximum(lengths, 1), self._max_draft)
            if chain_depth and np.count_nonzero(drafted):
                stats.depths.learn(chain_depth, counts, drafted, seconds)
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
        if (size := rows.bit_length()) not in self._stats:
            self._stats[size] = _BatchStats(DepthChooser(self._max_depth))
        return self._stats[size]


def _needs_chain(sequence: Sequence) -> bool:
    """Masks, penalties and bad words follow one line of drafts, and a tree ignores biases."""
    sampling = sequence.sampling
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    lists = sampling.bad_words, sampling.logit_bias, sampling.allowed_token_ids
    return sequence.constraint is not None or penalties != (1, 0, 0) or any(lists)
