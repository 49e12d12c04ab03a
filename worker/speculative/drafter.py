"""Asks the proposers in turn, until a row has a draft."""

import itertools

import numpy as np

from ...protocol.steps import Seat
from ..ranks import Ranks
from ..sampling.drafts import Drafts
from .proposers import History, Proposal, Proposer


class Drafter:
    def __init__(self, proposers: list[Proposer], eos_ids: tuple[int, ...], ranks: Ranks) -> None:
        self._proposers = proposers
        self._eos_ids = eos_ids
        self._ranks = ranks
        self._histories: dict[int, History] = {}  # by row

    def seat(self, seats: list[Seat]) -> None:
        for seat in seats:
            sampling = seat.sampling
            buffer = np.empty(seat.prompt_len + sampling.max_tokens, np.int32)
            buffer[: len(seat.token_ids)] = seat.token_ids
            eos_ids = (
                self._eos_ids if seat.grammar_id is not None or not sampling.ignore_eos else ()
            )
            stop_ids = frozenset(eos_ids + sampling.stop_token_ids)
            self._histories[seat.row] = History(seat.row, buffer, len(seat.token_ids), stop_ids)

    def commit(self, rows: np.ndarray, token_ids: np.ndarray, failed_rows: list[int]) -> None:
        """`rows` has one entry for each token."""
        for row, token_id in zip(rows.tolist(), token_ids.tolist(), strict=True):
            history = self._histories[row]
            if history.length < len(history.buffer):
                history.buffer[history.length] = token_id
                history.length += 1
                history.ended = token_id in history.stop_ids
        for row in set(rows.tolist()):  # the last token may stand where a rejected draft did
            history = self._histories[row]
            history.draft_computed = min(history.draft_computed, history.length - 1)
        for row in failed_rows:
            self._histories[row].ended = True

    def draft(self, rows: np.ndarray, limits: np.ndarray) -> Drafts | None:
        """No draft reaches `max_tokens` or holds a stop id, so a sequence ends with its run."""
        histories = [self._histories[row] for row in rows.tolist()]
        wanted = [
            (history, most)
            for history, limit in zip(histories, limits.tolist(), strict=True)
            if (most := min(limit, len(history.buffer) - history.length - 1)) > 0
            and not history.ended
        ]
        proposals: dict[int, Proposal] = {}
        for proposer in self._proposers:
            if wanted := [
                (history, most) for history, most in wanted if history.row not in proposals
            ]:
                answers = zip(wanted, proposer.propose(wanted), strict=True)
                proposals |= {history.row: each for (history, _), each in answers if each.token_ids}
        # One line a row: its draft, then its sources, each padded with -1.
        table = np.full((len(histories), 2, limits.max() + 1), -1, np.int32)
        for line, history in zip(table, histories, strict=True):
            if proposal := proposals.get(history.row):
                draft = _before_stop(proposal.token_ids, history.stop_ids)
                line[0, : len(draft)], line[1, : len(proposal.sources)] = draft, proposal.sources
        self._ranks.follow_first(table)  # a matcher that is late on one rank proposes nothing there
        return Drafts.of(rows, table[:, 0], table[:, 1]) if table.max() >= 0 else None


def _before_stop(token_ids: list[int], stop_ids: frozenset[int]) -> list[int]:
    return list(itertools.takewhile(lambda token_id: token_id not in stop_ids, token_ids))
