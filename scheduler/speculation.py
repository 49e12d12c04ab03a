"""How many draft tokens each row may have: none while drafting measures as slower than not."""

from dataclasses import dataclass

import numpy as np

from ..protocol.settings import Settings
from .job import Job

_TRIAL_STEPS = 8  # of drafting, before it is judged
_PLAIN_STEPS = 4  # without drafts, to time a batch size
_PLAIN_EVERY = 256  # drafting steps
_TOLERATED_LOSS = 0.02  # to trials that fail
_SMOOTHING = 1 / 16


@dataclass
class _Record:
    """Of batches of about one size. The sums decay."""

    plain_seconds: float = 0.0  # of a step without drafts
    tokens: float = 0.0  # a row, in steps with drafts
    seconds: float = 0.0
    drafting_steps: int = 0  # since the last pause
    pause: int = 0  # steps to go without drafts


class Governor:
    def __init__(self, settings: Settings) -> None:
        assert settings.max_num_batched_tokens and settings.max_num_seqs
        self._most = settings.speculative_tokens if settings.proposers else 0
        self._room = min(settings.drafting_rows, settings.max_num_batched_tokens)
        self._only_grammar = settings.proposers == ("grammar",)
        self._adapts = settings.speculative_adaptive
        self._lengths = np.zeros(
            settings.max_num_seqs, np.int32
        )  # by row, as its acceptance suggests
        self._eligible = np.zeros(settings.max_num_seqs, bool)
        self._records: dict[int, _Record] = {}  # by the batch size's bit length
        self._last_kind: bool | None = None

    def seat(self, job: Job) -> None:
        constrained = job.sequence.constraint is not None
        self._eligible[job.row] = not job.search and (constrained or not self._only_grammar)
        self._lengths[job.row] = self._most

    def limits(self, runs: np.ndarray) -> np.ndarray | None:
        """By row, for a step in which just the rows marked in `runs` decode. None for no drafts."""
        if not self._most or not (eligible := self._eligible & runs).any():
            return None
        rows = int(runs.sum())
        share = (self._room - rows) // int(eligible.sum())
        if share < 1 or self._record(rows).pause:
            return None
        limits: np.ndarray = np.minimum(self._lengths, share) * eligible
        return limits

    def learn(
        self, rows: np.ndarray, counts: np.ndarray, drafted: np.ndarray | None, seconds: float
    ) -> None:
        """From a step of decoding rows alone. `drafted` is None if it was allowed no drafts."""
        if not self._most or not self._adapts:
            return
        record, drafting = self._record(len(rows)), drafted is not None
        steady, self._last_kind = self._last_kind == drafting, drafting
        if drafted is None:
            record.pause = max(record.pause - 1, 0)
            if steady:
                # A step is only ever disturbed upwards, so a quicker one is believed at once.
                known = record.plain_seconds or seconds
                record.plain_seconds = min(seconds, known + (seconds - known) / 4)
            return
        change = np.where(drafted == 0, 0, np.where(counts > drafted, 2, -1))
        self._lengths[rows] = np.clip(self._lengths[rows] + change, 1, self._most)
        if steady:  # the first has the cost of changing over
            record.tokens += float(counts.mean()) - record.tokens * _SMOOTHING
            record.seconds += seconds - record.seconds * _SMOOTHING
            record.drafting_steps += 1
            self._judge(record)

    def note_other_step(self) -> None:
        self._last_kind = None

    def _judge(self, record: _Record) -> None:
        if record.drafting_steps < _TRIAL_STEPS:
            return
        loss = record.seconds / max(record.tokens * record.plain_seconds, 1e-9) - 1
        if not record.plain_seconds or record.drafting_steps >= _PLAIN_EVERY:
            record.pause, record.drafting_steps = _PLAIN_STEPS, 0
        elif loss > 0:
            # Long enough that the next trial, if it fails as badly, costs only the tolerated share.
            pause = (_TRIAL_STEPS + 2) * min(loss, 4) / _TOLERATED_LOSS
            record.pause, record.drafting_steps = max(int(pause), _PLAIN_STEPS), 0
            record.tokens = record.seconds = 0.0

    def _record(self, rows: int) -> _Record:
        return self._records.setdefault(rows.bit_length(), _Record())
