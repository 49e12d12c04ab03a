"""Keeps a matcher for each constrained row, and makes each step's masks while the GPU works."""

import functools
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ...grammar.engines import Engines, Grammar, Matcher
from ...protocol.errors import Failure
from ...protocol.model import ModelInfo
from ...protocol.steps import Seat
from ..sampling.drafts import Drafts
from ..sampling.masks import Masks
from .lanes import PATIENCE, FastLane, Run, SlowLane, SoloMask

_PATIENCE_PER_ROW = 0.001  # seconds, shared among the threads
Result = TypeVar("Result")

_MOST_UNFED = 64  # more than any draft
_PROBATION_TOKENS = 64  # after a slow mask, its row stays in the slow lane for so many


@dataclass(eq=False, slots=True)
class _Cursor:
    """A row's place in its grammar."""

    row: int
    grammar: Grammar
    output: list[int]  # committed tokens only
    matcher: Matcher | None  # None when it has to be rebuilt from `output`
    finished: bool = False  # it sits out the step that was launched while it drew EOS
    fed: int = 0  # how much of `output` the matcher has
    slow_until: int = 0  # the output's length at which it returns to the fast lane
    solo: futures.Future[SoloMask] | None = None  # its next mask, from the slow lane


@dataclass
class Plan:
    """The masks of one draw."""

    masks: Masks
    satisfied: np.ndarray  # bool, for each of the draw's rows: it may stop here
    failures: dict[int, Failure] = field(default_factory=dict)  # by row


class MaskMaker:
    """Rows share one parallel fill. If it is late, they are rebuilt singly to find the slow one."""

    def __init__(
        self, engines: Engines, model: ModelInfo, max_rows: int, threads: int, pinned: bool
    ) -> None:
        words = -(-model.vocab_size // 32)
        self._eos_ids = model.eos_ids
        self._threads = threads
        self._new_fast_lane = functools.partial(
            FastLane, engines, threads, (max_rows, words), pinned
        )
        self._fast = self._new_fast_lane()
        self._slow = SlowLane(engines, words)
        self._cursors: dict[int, _Cursor] = {}

    def reseat(self, vacated_rows: list[int], seats: list[tuple[Seat, Grammar]]) -> None:
        gone = {row: self._cursors.pop(row) for row in vacated_rows if row in self._cursors}
        for cursor in gone.values():
            if cursor.solo:
                cursor.solo.cancel()
        for seat, grammar in seats:
            output = seat.token_ids[seat.prompt_len :].tolist()
            cursor = self._cursors[seat.row] = _Cursor(seat.row, grammar, output, None)
            parent = None if seat.parent_row is None else gone[seat.parent_row]
            if parent and parent.matcher:
                cursor.matcher, cursor.fed = parent.matcher.fork(), parent.fed
                cursor.slow_until = parent.slow_until
            elif not output:
                cursor.matcher = grammar.matcher()

    def commit(self, rows: np.ndarray, token_ids: np.ndarray) -> None:
        """`rows` has one entry for each token."""
        for row, token_id in zip(rows.tolist(), token_ids.tolist(), strict=True):
            if cursor := self._cursors.get(row):
                cursor.finished = token_id in self._eos_ids
                cursor.output.append(token_id)
                cursor.solo = None

    def forced_text(self, rows: list[int]) -> dict[int, bytes]:
        """By row, for those whose matchers are at hand."""
        cursors = [c for row in rows if (c := self._cursors.get(row)) and _may_share(c)]
        forced = self._in_fast_lane(self._fast.forced_text, cursors, {})
        return {c.row: text for c, text in zip(cursors, forced or (), strict=False)}

    def make(self, rows: np.ndarray, drafts: Drafts | None = None) -> Plan | None:
        """None if no logit row is constrained. The masks are valid until the next call."""
        if not self._cursors:
            return None
        places: dict[_Cursor, list[int]] = {}  # each one's logit rows
        for i, row in enumerate(rows.tolist()):
            if cursor := self._cursors.get(row):
                places.setdefault(cursor, []).append(i)
        if not places:
            return None
        failures: dict[int, Failure] = {}
        drafted = (
            {c: drafts.token_ids[at[1:]].tolist() for c, at in places.items()} if drafts else {}
        )
        masked = self._fill_together([c for c in places if _may_share(c)], drafted, failures)
        if others := [c for c in places if c not in masked and not c.finished]:
            nothing_else_runs = sum(len(places[c]) for c in others) == len(rows)
            self._fill_singly(others, masked, failures, PATIENCE if nothing_else_runs else 0)

        index, late = np.full(len(rows), -1, np.int32), np.zeros(len(rows), bool)
        late[[i for at in places.values() for i in at]] = True
        ready = [c for c in masked if c.row not in failures]
        served = [i for c in ready for i in places[c][: len(masked[c])]]
        index[served], late[served] = [mask for c in ready for mask in masked[c]], False
        bits = self._fast.bits[: index.max() + 1]
        satisfied = np.ones(len(rows), bool)
        word, bit = divmod(self._eos_ids[0], 32)
        satisfied[served] = bits.numpy()[index[served], word] >> bit & 1
        return Plan(Masks(bits, index, late), satisfied, failures)

    def _in_fast_lane(
        self,
        submit: Callable[[list[Run]], futures.Future[Result]],
        cursors: list[_Cursor],
        drafts: dict[_Cursor, list[int]],
    ) -> Result | None:
        """None if it is late, or if one matcher breaks the call for all. They are then rebuilt."""
        if not cursors:
            return None
        runs = [Run(c.matcher, c.output[c.fed :], drafts.get(c, [])) for c in cursors if c.matcher]
        job, masks = submit(runs), len(runs) + sum(map(len, drafts.values()))
        for cursor in cursors:
            cursor.fed = len(cursor.output)
        try:
            return job.result(PATIENCE + _PATIENCE_PER_ROW * masks / self._threads)
        except BaseException:  # a Rust panic is no Exception
            self._fast.abandon()
            self._fast = self._new_fast_lane()
            for cursor in cursors:
                cursor.matcher, cursor.fed = None, 0
            return None

    def _fill_together(
        self, cursors: list[_Cursor], drafts: dict[_Cursor, list[int]], failures: dict[int, Failure]
    ) -> dict[_Cursor, list[int]]:
        """Returns each one's rows of the buffer."""
        failed, masks = self._in_fast_lane(self._fast.fill, cursors, drafts) or ((), [])
        for cursor in (cursors[i] for i in failed):
            assert cursor.matcher
            failures[cursor.row] = _gave_up(cursor.matcher.error())
        return dict(zip(cursors, masks, strict=False))

    def _fill_singly(
        self,
        cursors: list[_Cursor],
        masked: dict[_Cursor, list[int]],
        failures: dict[int, Failure],
        wait: float,
    ) -> None:
        """Add those whose masks are ready to `masked` and the buffer. Their drafts get none."""
        jobs, used = [], sum(map(len, masked.values()))
        for cursor in cursors:
            if cursor.solo is None:
                unfed, cursor.fed = cursor.output[cursor.fed :], len(cursor.output)
                cursor.solo = self._slow.submit(cursor.grammar, cursor.matcher, unfed)
            jobs.append(cursor.solo)
        self._slow.keep_moving()
        futures.wait(jobs, wait, futures.FIRST_COMPLETED)
        for cursor, job in zip(cursors, jobs, strict=True):
            if not job.done():
                continue
            if error := job.exception():
                failures[cursor.row] = _gave_up(type(error).__name__)
            elif (solo := job.result()).bits is None:
                failures[cursor.row] = _gave_up(solo.matcher.error())
            else:
                cursor.matcher = solo.matcher
                if solo.seconds > PATIENCE / 2:
                    cursor.slow_until = len(cursor.output) + _PROBATION_TOKENS
                self._fast.bits.numpy()[used] = solo.bits
                masked[cursor], used = [used], used + 1


def _may_share(cursor: _Cursor) -> bool:
    in_step = cursor.matcher is not None and len(cursor.output) - cursor.fed <= _MOST_UNFED
    return (
        in_step
        and not cursor.finished
        and cursor.solo is None
        and len(cursor.output) >= cursor.slow_until
    )


def _gave_up(cause: str) -> Failure:
    return Failure(400, f"the grammar engine gave up on this output: {cause}")
