"""Writes a step's tokens into their rows, as far as each sequence goes."""

import numpy as np

from ..protocol.metrics import Meter
from ..protocol.sequences import Drawn
from .outbox import Outbox
from .seating import Seating


class Ledger:
    def __init__(
        self, seating: Seating, outbox: Outbox, meter: Meter, eos_ids: tuple[int, ...]
    ) -> None:
        self.generated_tokens = 0
        self._seating = seating
        self._outbox = outbox
        self._meter = meter
        self._eos_ids = eos_ids
        seating.stop_id_users[list(eos_ids)] += 1

    def append(
        self, sampled_rows: np.ndarray, wanted: np.ndarray, counts: np.ndarray, drawn: Drawn
    ) -> set[int]:
        """Append each row's tokens up to its limit or first stop id. Return the rows that stop."""
        seating = self._seating
        rows = np.repeat(sampled_rows, counts)
        offsets = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = seating.length[rows] + offsets
        kept = np.repeat(wanted, counts) & (positions < seating.limit[rows])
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
        self._outbox.add_tokens(drawn, kept, seating.sequence_id[rows], seating.front[rows])
        return stopped

    def time_tokens(self, rows: np.ndarray, now: float) -> None:
        seating = self._seating
        waits, first = now - seating.last_token_at[rows], seating.awaits_first[rows]
        seating.last_token_at[rows], seating.awaits_first[rows] = now, False
        self._meter.observe_all("inter_token_latency_seconds", waits[~first])
        if first.any():
            self._meter.observe_all("time_to_first_token_seconds", waits[first])

    def count_drafts(self, counts: np.ndarray, drafted: np.ndarray) -> None:
        self._meter.add("drafts_total", int(np.count_nonzero(drafted)))
        self._meter.add("draft_tokens_total", int(drafted.sum()))
        self._meter.add("accepted_draft_tokens_total", int(np.maximum(counts - 1, 0).sum()))

    def _stops(self, row: int, token_id: int, position: int) -> bool:
        job = self._seating.jobs[row]
        sampling = job.sequence.sampling
        if token_id in self._eos_ids and (job.sequence.constraint or not sampling.ignore_eos):
            return True
        long_enough = position - job.prompt_len >= sampling.min_tokens
        return long_enough and token_id in sampling.stop_token_ids
