"""Narrows the masks of rows that near `thinking_token_budget`, or the end of `max_tokens`.

Steering runs Python, so a thread for it would hold the GIL against the step. It runs in the step
instead, for a limited time. A row that needs longer is late, and its work goes on in the next step.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...grammar.completion.costs import Work
from ...grammar.completion.steering import CostCache, NarrowedMask, Steering
from ...grammar.vocabulary import Vocabulary
from ...protocol.errors import Failure, RequestError
from ...protocol.grammars import CompletionSource, MaskFailed
from ...protocol.recoveries import recovered
from ...protocol.steps import NewRequest
from ..host_tokens import HostTokenTable
from ..sampling.drafts import Drafts
from .fillers import MASK_TIMEOUT
from .masks import MaskMaker, StepMasks
from .thinking import ThinkingTracker

THINKING_SHARE = 0.75  # by default, of the tokens that the shortest reply leaves of `max_tokens`
_MIN_SECONDS = 0.001  # that steering gets in a step
_STEP_SHARE = 0.1  # and so much of the last step's time, up to a second of it
_OVERDUE_SECONDS = 0.5
_NEVER = np.iinfo(np.int32).max


@dataclass
class _RowBudget:
    sequence_id: int
    thinking: ThinkingTracker | None
    makes_room: bool  # the thinking's limit is there for the answer's sake, and was not asked for
    steering: Steering | None
    work: Work[NarrowedMask | None] | None = None  # None once it has its result
    result: NarrowedMask | Failure | None = None
    work_length: int = 0  # the sequence length that those two are for
    work_started: float = 0.0
    last_turn: float = 0.0
    closed_thinking: bool = False
    steered: bool = False


class BudgetEnforcer:
    def __init__(
        self,
        masks: MaskMaker,
        vocabulary: Vocabulary,
        host_tokens: HostTokenTable,
        report: Callable[[MaskFailed], None],
    ) -> None:
        self._masks, self._vocabulary, self._host_tokens = masks, vocabulary, host_tokens
        self._report = report
        self._costs = CostCache(vocabulary)
        self._last_step = 0.0
        self._budgets: dict[int, _RowBudget] = {}  # by row
        # The length from which the row's mask may have to be narrowed.
        self._check_from = np.full(len(host_tokens.lengths), _NEVER)

    def remove(self, rows: list[int]) -> None:
        for row in rows if self._budgets else ():
            if self._budgets.pop(row, None):
                self._check_from[row] = _NEVER

    def add(self, request: NewRequest, completion: CompletionSource | None) -> None:
        limit, max_tokens = request.sampling.thinking, request.sampling.max_tokens
        thinking = None
        if limit:
            if (tokens := limit.tokens) is None:
                assert completion
                tokens = int(THINKING_SHARE * (max_tokens - completion.fewest_tokens))
            thinking = ThinkingTracker(limit, tokens, self._vocabulary)
        steering = Steering(completion, max_tokens, self._costs) if completion else None
        makes_room = limit is not None and limit.tokens is None
        self._budgets[request.row] = _RowBudget(request.sequence_id, thinking, makes_room, steering)
        self._check_from[request.row] = 0

    def narrow(
        self, rows: np.ndarray, drafts: Drafts | None, step_masks: StepMasks | None
    ) -> StepMasks | None:
        if not self._budgets:
            return step_masks
        now = time.monotonic()
        step_seconds, self._last_step = min(now - self._last_step, 1), now
        offsets = drafts.offsets if drafts else np.zeros_like(rows)
        positions = self._host_tokens.lengths[rows] + offsets
        due = (positions >= self._check_from[rows]) & (offsets == 0)
        to_steer, to_close = {}, {}  # by logit row
        for i in due.nonzero()[0].tolist():
            row = int(rows[i])
            steers, allowed = self._check(row)
            if steers and step_masks and not step_masks.masks.late[i]:
                to_steer[i] = row
            if allowed:
                to_close[i] = allowed
        unchecked = (offsets > 0) & (positions >= self._check_from[rows])
        if not (to_steer or to_close or np.count_nonzero(unchecked)):
            return step_masks

        step_masks = step_masks or self._masks.unmasked(len(rows))
        step_masks.masks.late[unchecked] = True  # their drafts end before them
        # Steering gets the time of one slow mask, in proportion to its rows or once one is overdue.
        budgets = map(self._budgets.__getitem__, to_steer.values())
        overdue = any(each.work and now - each.work_started > _OVERDUE_SECONDS for each in budgets)
        seconds = MASK_TIMEOUT * (overdue or len(to_steer) / len(rows))
        self._steer(to_steer, step_masks, _MIN_SECONDS + _STEP_SHARE * step_seconds + seconds)
        for i, allowed in to_close.items():  # second, so that it can't rule out every end
            step_masks.restrict(i, self._vocabulary.mask_of(allowed))
            budget = self._budgets[row := int(rows[i])]
            step_masks.closed_thinking += not budget.closed_thinking
            budget.closed_thinking = True
            if budget.makes_room:
                self._note_steered(row, step_masks)
        return step_masks

    def _output(self, row: int) -> np.ndarray:
        table = self._host_tokens
        return table.tokens[row, table.prompt_lens[row] : table.lengths[row]]

    def _check(self, row: int) -> tuple[bool, list[int] | None]:
        """Return whether to steer the row, and the only tokens that its thinking allows, if any."""
        budget, output = self._budgets[row], self._output(row)
        free, allowed = _NEVER, None
        if budget.steering:
            free = budget.steering.free_tokens(output)
        steers = not free
        if budget.thinking:
            allowed = budget.thinking.allowed(output)
            free = 0 if allowed else min(free, budget.thinking.free_tokens or _NEVER)
        self._check_from[row] = min(int(self._host_tokens.lengths[row]) + free, _NEVER)
        return steers, allowed

    def _steer(self, rows: dict[int, int], step_masks: StepMasks, seconds: float) -> None:
        """`rows` are by logit row. They take turns, so a slow one doesn't starve the others."""
        deadline, masks = time.monotonic() + seconds, step_masks.masks
        for i, row in sorted(rows.items(), key=lambda item: self._budgets[item[1]].last_turn):
            budget, length = self._budgets[row], self._host_tokens.lengths[row]
            if budget.work_length != length:
                assert budget.steering
                mask = masks.bits.numpy()[masks.index[i]].copy()
                budget.work = budget.steering.narrow(self._output(row), mask)
                budget.work_length, budget.work_started = length, time.monotonic()
            self._work(budget, deadline)
            if budget.work or isinstance(budget.result, Failure):
                masks.late[i] = True
            elif budget.result:
                step_masks.restrict(i, budget.result.bits)
                if budget.result.by_budget:
                    self._note_steered(row, step_masks)

    def _work(self, budget: _RowBudget, deadline: float) -> None:
        try:
            while budget.work and (now := time.monotonic()) < deadline:
                budget.last_turn = now
                next(budget.work)
            return
        except StopIteration as stop:
            budget.result = stop.value
        except RequestError as error:
            budget.result = error.failure
        except RecursionError:
            budget.result = Failure(400, "the output nests too deeply for `complete_within_budget`")
        except Exception as error:
            recovered("internal_error", "Steering a reply raised", error)
            budget.result = Failure(
                500, f"The reply could not be steered ({type(error).__name__})."
            )
        budget.work = None
        if isinstance(budget.result, Failure):
            self._report(MaskFailed(budget.sequence_id, budget.result))

    def _note_steered(self, row: int, step_masks: StepMasks) -> None:
        if not self._budgets[row].steered:
            self._budgets[row].steered = True
            step_masks.steered.append(row)
