"""How many draft tokens each row may have: none while drafting measures as slower than not."""

from dataclasses import dataclass

import numpy as np

from ..protocol.settings import Settings
from .job import Job

# Time is counted in steps without drafts. Drafting earns what it saves, pays what it wastes, and
# stops when it has nothing left.
_ALLOWANCE = 0.01  # earned by every step, so that drafting is tried again
_FIRST_CREDIT = 10.0
_MOST_CREDIT = 32.0  # enough for the free text between two runs of drafts
_CREDIT_TO_RESUME = 1.0
_CHEAPEST_STEP = 1.1  # anything quicker means that the plain steps were disturbed
_DEAREST_STEP = 6.0  # anything slower was disturbed
_PLAIN_STEPS = 3  # without drafts, to time a batch size
_PLAIN_EVERY = 256  # steps with drafts


@dataclass
class _Account:
    """Of batches of about one size."""

    plain_seconds: float = 0.0
    plain_steps_due: int = _PLAIN_STEPS
    drafting_steps: int = 0
    credit: float = _FIRST_CREDIT
    broke: bool = False


class Governor:
    def __init__(self, settings: Settings) -> None:
        assert settings.max_num_batched_tokens and settings.max_num_seqs
        self._most = settings.speculative_tokens if settings.proposers else 0
        self._room = min(settings.drafting_rows, settings.max_num_batched_tokens)
        self._only_grammar = settings.proposers == ("grammar",)
        self._adapts = settings.speculative_adaptive
        # By row, as its acceptance suggests.
        self._lengths = np.zeros(settings.max_num_seqs, np.int32)
        self._eligible = np.zeros(settings.max_num_seqs, bool)
        self._accounts: dict[int, _Account] = {}  # by the batch size's bit length
        self._last_was_plain = False

    def seat(self, job: Job) -> None:
        constrained = job.sequence.constraint is not None
        self._eligible[job.row] = not job.search and (constrained or not self._only_grammar)
        self._lengths[job.row] = self._most

    def limits(self, runs: np.ndarray) -> np.ndarray | None:
        """By row, for a step in which just the rows marked in `runs` decode. None for no drafts."""
        if not self._most or not (count := np.count_nonzero(eligible := self._eligible & runs)):
            return None
        rows = int(np.count_nonzero(runs))
        account = self._account(rows)
        share = (self._room - rows) // int(count)
        if share < 1 or (self._adapts and (account.broke or account.plain_steps_due)):
            return None
        limits: np.ndarray = np.minimum(self._lengths, share) * eligible
        return limits

    def learn(
        self, rows: np.ndarray, counts: np.ndarray, drafted: np.ndarray | None, seconds: float
    ) -> None:
        """From a step of decoding rows alone. `drafted` is None if it was allowed no drafts."""
        if not self._most or not self._adapts:
            return
        account = self._account(len(rows))
        steady, self._last_was_plain = self._last_was_plain, drafted is None
        gain = _ALLOWANCE
        if drafted is not None:
            if np.count_nonzero(drafted) and not self._only_grammar:  # forced text is no guess
                lengths = self._lengths[rows] + np.where(counts > drafted, 2, -1) * (drafted > 0)
                self._lengths[rows] = np.minimum(np.maximum(lengths, 1), self._most)
            cost = seconds / (account.plain_seconds or seconds)
            gain += int(counts.sum()) / len(counts) - min(max(cost, _CHEAPEST_STEP), _DEAREST_STEP)
            account.drafting_steps += 1
            if account.drafting_steps % _PLAIN_EVERY == 0:
                account.plain_steps_due = _PLAIN_STEPS
        elif steady:  # the first after any other kind overlaps with that
            known = account.plain_seconds or seconds
            account.plain_seconds = known + (min(seconds, 2 * known) - known) / 4
            account.plain_steps_due = max(account.plain_steps_due - 1, 0)
        account.credit = min(account.credit + gain, _MOST_CREDIT)
        account.broke = account.credit < (_CREDIT_TO_RESUME if account.broke else 0)

    def note_other_step(self) -> None:
        self._last_was_plain = False

    def _account(self, rows: int) -> _Account:
        return self._accounts.setdefault(rows.bit_length(), _Account())
