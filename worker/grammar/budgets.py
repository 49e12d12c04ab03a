"""Narrows the masks of rows that near a token budget. Other rows cost one array comparison."""

import numpy as np

from ...grammar.vocabulary import Vocabulary
from ...protocol.steps import NewRequest
from ..host_tokens import HostTokenTable
from ..sampling.drafts import Drafts
from .masks import MaskMaker, StepMasks
from .thinking import ThinkingTracker

_NEVER = np.iinfo(np.int32).max


class BudgetEnforcer:
    def __init__(
        self, masks: MaskMaker, vocabulary: Vocabulary, host_tokens: HostTokenTable
    ) -> None:
        self._masks, self._vocabulary, self._host_tokens = masks, vocabulary, host_tokens
        self._thinking: dict[int, ThinkingTracker] = {}  # by row
        self._read: dict[int, int] = {}  # by row: the length up to which its tracker has read
        # The length from which the row's mask may have to be narrowed.
        self._check_from = np.full(len(host_tokens.lengths), _NEVER)

    def update_rows(self, removed_rows: list[int], new_requests: list[NewRequest]) -> None:
        for row in removed_rows:
            if self._thinking.pop(row, None):
                self._check_from[row] = _NEVER
        for request in new_requests:
            if limit := request.sampling.thinking:
                row = request.row
                self._thinking[row] = ThinkingTracker(limit, limit.tokens, self._vocabulary)
                self._check_from[row] = self._read[row] = request.prompt_len

    def narrow(
        self, rows: np.ndarray, drafts: Drafts | None, step_masks: StepMasks | None
    ) -> StepMasks | None:
        if not self._thinking:
            return step_masks
        offsets = drafts.offsets if drafts else np.zeros_like(rows)
        positions = self._host_tokens.lengths[rows] + offsets
        for i in ((positions >= self._check_from[rows]) & (offsets == 0)).nonzero()[0].tolist():
            if allowed := self._check_thinking(int(rows[i])):
                step_masks = step_masks or self._masks.unmasked(len(rows))
                step_masks.restrict(i, self._vocabulary.mask_of(allowed))
        if drafts and np.count_nonzero(
            unchecked := offsets * (positions >= self._check_from[rows])
        ):
            step_masks = step_masks or self._masks.unmasked(len(rows))
            step_masks.masks.late[unchecked > 0] = True  # the draft ends before them
        return step_masks

    def _check_thinking(self, row: int) -> list[int] | None:
        tracker, length = self._thinking[row], int(self._host_tokens.lengths[row])
        for token_id in self._host_tokens.since(row, self._read[row]):
            tracker.advance(token_id)
        self._read[row], free = length, tracker.free_tokens
        if not (allowed := tracker.allowed()):  # otherwise a late row is checked again
            self._check_from[row] = _NEVER if free is None else length + free
        return allowed
