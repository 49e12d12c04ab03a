"""Writes a step's tokens into their rows, as far as each sequence goes."""

import numpy as np

from ..protocol.metrics import Meter
from ..protocol.sequences import SamplerOutput
from .outbox import Outbox
from .request_table import RequestTable


class OutputProcessor:
    def __init__(
        self, table: RequestTable, outbox: Outbox, meter: Meter, eos_ids: tuple[int, ...]
    ) -> None:
        self.generated_tokens = 0
        self._table = table
        self._outbox = outbox
        self._meter = meter
        self._eos_ids = eos_ids
        table.stop_id_users[list(eos_ids)] += 1

    def append(
        self, sampled_rows: np.ndarray, wanted: np.ndarray, counts: np.ndarray, drawn: SamplerOutput
    ) -> set[int]:
        """Append each row's tokens up to its limit or first stop id. Return the rows that stop."""
        table = self._table
        rows = sampled_rows.repeat(counts)
        positions = table.length[rows]
        if len(rows) > np.count_nonzero(counts):  # drafts were accepted
            positions = positions + np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
        kept = wanted.repeat(counts) & (positions < table.max_length[rows])
        stopped = set()
        for i in table.stop_id_users[drawn.token_ids].nonzero()[0].tolist():
            row = int(rows[i])
            satisfied = drawn.satisfied is None or drawn.satisfied[i]
            if kept[i] and satisfied and self._stops(row, int(drawn.token_ids[i]), positions[i]):
                kept[i + 1 :] &= rows[i + 1 :] != row
                stopped.add(row)
        if np.count_nonzero(kept) < len(kept):
            rows, positions, drawn = rows[kept], positions[kept], drawn.take(kept.nonzero()[0])
        table.tokens[rows, positions] = drawn.token_ids
        np.add.at(table.length, rows, np.int32(1))
        self.generated_tokens += len(rows)
        self._outbox.add_tokens(drawn, table.sequence_id[rows], table.front[rows])
        return stopped

    def time_tokens(self, rows: np.ndarray, now: float) -> None:
        table = self._table
        waits, first = now - table.last_token_at[rows], table.awaits_first[rows]
        table.last_token_at[rows] = now
        if np.count_nonzero(first):
            table.awaits_first[rows] = False
            self._meter.observe_all("time_to_first_token_seconds", waits[first])
            waits = waits[~first]
        self._meter.observe_all("inter_token_latency_seconds", waits)

    def count_drafts(self, counts: np.ndarray, drafted: np.ndarray) -> None:
        self._meter.add("drafts_total", int(np.count_nonzero(drafted)))
        self._meter.add("draft_tokens_total", int(drafted.sum()))
        self._meter.add("accepted_draft_tokens_total", int(counts.sum() - np.count_nonzero(counts)))

    def _stops(self, row: int, token_id: int, position: int) -> bool:
        request = self._table.requests[row]
        sampling = request.sequence.sampling
        if token_id in self._eos_ids and (request.sequence.constraint or not sampling.ignore_eos):
            return True
        long_enough = position - request.prompt_len >= sampling.min_tokens
        return long_enough and token_id in sampling.stop_token_ids
