"""Keeps a matcher for each constrained row, and makes each step's masks while the GPU works."""

import functools
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np

from ...grammar.engines import Engines, Grammar, Matcher
from ...protocol.errors import Failure
from ...protocol.model import ModelInfo
from ...protocol.steps import Seat
from ..sampling.masks import Masks
from .lanes import PATIENCE, FastLane, SlowLane, SoloMask

_PATIENCE_PER_ROW = 0.001  # seconds, shared among the threads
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

    def seat(self, seat: Seat, grammar: Grammar) -> None:
        output = seat.token_ids[seat.prompt_len :].tolist()
        matcher = None if output else grammar.matcher()
        self._cursors[seat.row] = _Cursor(seat.row, grammar, output, matcher)

    def vacate(self, rows: list[int]) -> None:
        for row in rows:
            if (cursor := self._cursors.pop(row, None)) and cursor.solo:
                cursor.solo.cancel()

    def commit(self, rows: np.ndarray, token_ids: np.ndarray) -> None:
        """`rows` has one entry for each token."""
        for row, token_id in zip(rows.tolist(), token_ids.tolist(), strict=True):
            if cursor := self._cursors.get(row):
                cursor.finished = token_id in self._eos_ids
                cursor.output.append(token_id)
                cursor.solo = None

    def make(self, rows: np.ndarray) -> Plan | None:
        """None if no row is constrained. The masks are valid until the next call."""
        if not self._cursors:
            return None
        cursors = {c: i for i, row in enumerate(rows.tolist()) if (c := self._cursors.get(row))}
        if not cursors:
            return None
        failures: dict[int, Failure] = {}
        going = [cursor for cursor in cursors if not cursor.finished]
        masked = self._fill_together([c for c in going if _may_share(c)], failures)
        if len(masked) < len(going):
            others = list(set(going) - set(masked))
            nothing_else_runs = len(others) == len(rows)
            self._fill_singly(others, masked, failures, PATIENCE if nothing_else_runs else 0)

        index, late = np.full(len(rows), -1, np.int32), np.zeros(len(rows), bool)
        late[list(cursors.values())] = True
        places = [cursors[cursor] for cursor in masked]
        index[places], late[places] = np.arange(len(masked)), False
        if failures:
            late |= np.isin(rows, list(failures))
        bits = self._fast.bits[: len(masked)]
        satisfied = np.ones(len(rows), bool)
        word, bit = divmod(self._eos_ids[0], 32)
        satisfied[places] = bits.numpy()[:, word] >> bit & 1
        return Plan(Masks(bits, index, late), satisfied, failures)

    def _fill_together(self, cursors: list[_Cursor], failures: dict[int, Failure]) -> list[_Cursor]:
        """Returns those whose masks are in the buffer, in its order."""
        if not cursors:
            return []
        behind = [c for c in cursors if c.fed < len(c.output)]
        cursors = behind + [c for c in cursors if c.fed == len(c.output)]
        matchers = [c.matcher for c in cursors if c.matcher]
        job = self._fast.submit(matchers, [c.output[-1] for c in behind])
        for cursor in behind:
            cursor.fed += 1
        try:
            failed = job.result(PATIENCE + _PATIENCE_PER_ROW * len(cursors) / self._threads)
        except BaseException:  # late, or one matcher broke the call for all
            self._fast.abandon()
            self._fast = self._new_fast_lane()
            for cursor in cursors:
                cursor.matcher, cursor.fed = None, 0
            return []
        for i in failed:
            failures[cursors[i].row] = _gave_up(matchers[i].error())
        return cursors

    def _fill_singly(
        self,
        cursors: list[_Cursor],
        masked: list[_Cursor],
        failures: dict[int, Failure],
        wait: float,
    ) -> None:
        """Append to `masked`, and to the buffer, those whose masks are ready."""
        jobs = []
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
                self._fast.bits.numpy()[len(masked)] = solo.bits
                masked.append(cursor)


def _may_share(cursor: _Cursor) -> bool:
    in_step = cursor.matcher is not None and len(cursor.output) - cursor.fed <= 1
    return in_step and cursor.solo is None and len(cursor.output) >= cursor.slow_until


def _gave_up(cause: str) -> Failure:
    return Failure(400, f"the grammar engine gave up on this output: {cause}")
