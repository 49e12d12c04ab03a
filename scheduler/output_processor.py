"""Commits a step's sampled tokens to their rows, up to where each sequence stops."""

import numpy as np

from ..protocol.metrics import Meter
from ..protocol.sequences import SamplerOutput
from .outbox import Outbox
from .request_table import RequestTable


class OutputProcessor:
    def __init__(self, table: RequestTable, outbox: Outbox, meter: Meter) -> None:
        self.generated_tokens = 0
        self._table = table
        self._outbox = outbox
        self._meter = meter

    def append(
        self, sampled_rows: np.ndarray, wanted: np.ndarray, counts: np.ndarray, drawn: SamplerOutput
    ) -> set[int]:
        """Append each wanted row's tokens, up to its max length or its first stop token.

        Returns the rows that got a stop token.
        """
        table = self._table
        rows = sampled_rows.repeat(counts)
        positions = table.length[rows]
        if len(rows) > np.count_nonzero(counts):  # drafts were accepted
            positions = positions + np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
        kept = wanted.repeat(counts) & (positions < table.max_length[rows])
        stopped = set()
        for i in table.stop_id_users[drawn.token_ids].nonzero()[0].tolist():
            if not kept[i]:
                continue
            row, satisfied = int(rows[i]), drawn.satisfied is None or drawn.satisfied[i]
            output_index = positions[i] - table.requests[row].prompt_len
            if table.stop_rules[row].stops(int(drawn.token_ids[i]), output_index, satisfied):
                kept[i + 1 :] &= rows[i + 1 :] != row
                stopped.add(row)
        if np.count_nonzero(kept) < len(kept):
            rows, positions, drawn = rows[kept], positions[kept], drawn.take(kept.nonzero()[0])
        table.append_tokens(rows, positions, drawn.token_ids)
        self.generated_tokens += len(rows)
        self._outbox.add_tokens(drawn, table.sequence_id[rows], table.front[rows])
        return stopped

    def record_latencies(self, rows: np.ndarray, now: float) -> None:
        waits, first = self._table.time_tokens(rows, now)
        if np.count_nonzero(first):
            self._meter.observe_all("time_to_first_token_seconds", waits[first])
            waits = waits[~first]
        self._meter.observe_all("inter_token_latency_seconds", waits)

    def record_drafts(self, counts: np.ndarray, drafted: np.ndarray, are_trees: bool) -> None:
        self._meter.add("drafts_total", drafts := int(np.count_nonzero(drafted)))
        if are_trees:
            self._meter.add("draft_trees_total", drafts)
        self._meter.add("draft_tokens_total", int(drafted.sum()))
        self._meter.add("accepted_draft_tokens_total", int(counts.sum() - np.count_nonzero(counts)))
