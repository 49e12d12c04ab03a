"""Asks the proposers in turn, until a row has a draft."""

import itertools

import numpy as np

from ...protocol.steps import Seat
from ..ranks import Ranks
from ..rows import RowTables
from ..sampling.drafts import Drafts
from ..sampling.sampler import Draw, Settled
from .proposers import Proposer, Wish


class Drafter:
    """Keeps the rows' tokens on the host too. That is array work, since every step pays for it."""

    def __init__(
        self, proposers: list[Proposer], tables: RowTables, eos_ids: tuple[int, ...], ranks: Ranks
    ) -> None:
        self._proposers = proposers
        self._eos_ids = eos_ids
        self._ranks = ranks
        rows, max_len = tables.tokens.shape
        # A run-ahead token may be one too many.
        self._tokens = np.empty((rows, max_len + 1), np.int32)
        self._lengths = np.zeros(rows, np.int32)
        self._limits = np.zeros(rows, np.int32)  # the length at which it ends
        self._stop_ids: dict[int, frozenset[int]] = {}

    def seat(self, seats: list[Seat]) -> None:
        for seat in seats:
            row, sampling = seat.row, seat.sampling
            self._tokens[row, : len(seat.token_ids)] = seat.token_ids
            self._lengths[row] = len(seat.token_ids)
            self._limits[row] = seat.prompt_len + sampling.max_tokens
            ignores_eos = sampling.ignore_eos and seat.grammar_id is None
            self._stop_ids[row] = frozenset(
                sampling.stop_token_ids + (() if ignores_eos else self._eos_ids)
            )
            for proposer in self._proposers:
                proposer.forget(np.array(row), np.array(0))

    def commit(self, draw: Draw, settled: Settled) -> None:
        rows = draw.rows[settled.kept]
        offsets = draw.drafts.offsets[settled.kept] if draw.drafts else 0
        self._tokens[rows, self._lengths[rows] + offsets] = settled.drawn.token_ids
        np.add.at(self._lengths, rows, 1)
        for row in settled.failures:
            self._limits[row] = 0
        if draw.drafts:  # the last token may stand where a rejected draft did
            for proposer in self._proposers:
                proposer.forget(draw.rows, self._lengths[draw.rows] - 1)

    def draft(self, rows: np.ndarray, limits: np.ndarray) -> Drafts | None:
        """No draft reaches `max_tokens` or holds a stop id, so a sequence ends with its run."""
        lengths = self._lengths[rows]
        room = np.minimum(limits, self._limits[rows] - lengths - 1)
        wishes = {  # by place in `rows`
            i: Wish(row, self._tokens[row, :length], most)
            for i, (row, length, most) in enumerate(
                zip(rows.tolist(), lengths.tolist(), room.tolist(), strict=True)
            )
            if most > 0 and self._tokens[row, length - 1] not in self._stop_ids[row]
        }
        # One line a row: its draft, then its sources, each padded with -1.
        table = np.full((len(rows), 2, limits.max() + 1), -1, np.int32)
        for proposer in self._proposers:
            if not wishes:
                break
            for i, proposal in zip(wishes, proposer.propose([*wishes.values()]), strict=True):
                if proposal.token_ids:
                    draft = _before_stop(proposal.token_ids, self._stop_ids[wishes[i].row])
                    table[i, 0, : len(draft)] = draft
                    table[i, 1, : len(proposal.sources)] = proposal.sources
            # A matcher may be late on one rank, and all must ask a draft model for the same rows.
            self._ranks.follow_first(table)
            answered = (table[:, :, 0].max(1) >= 0).tolist()
            wishes = {i: wish for i, wish in wishes.items() if not answered[i]}
        return Drafts.of(rows, table[:, 0], table[:, 1]) if table.max() >= 0 else None


def _before_stop(token_ids: list[int], stop_ids: frozenset[int]) -> list[int]:
    return list(itertools.takewhile(lambda token_id: token_id not in stop_ids, token_ids))
