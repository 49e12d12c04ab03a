"""The scheduler's record of a sequence, and the queue of those that wait for a row."""

import copy
import heapq
from typing import TYPE_CHECKING

import numpy as np

from ..protocol.sequences import Sequence

if TYPE_CHECKING:
    from .beam_search import BeamSearch


class Request:
    def __init__(self, sequence: Sequence, arrival: int, now: float = 0.0) -> None:
        self.sequence = sequence
        self.order = (sequence.priority, arrival)  # lower is served first and preempted last
        self.quarantined = (
            sequence.quarantined
        )  # goes before all others, until it has cleared its name
        self.queued_at = now  # for its grammar, and then for a row
        self.last_token_at = now
        self.prompt_len = len(sequence.prompt_ids)
        self.token_ids = sequence.prompt_ids  # with the output as of its last seating
        self.logprobs = sequence.logprobs  # what the workers compute
        self.search: BeamSearch | None = None
        self.grammar_id: int | None = None
        self.opened = False  # the detokenizer knows of it
        self.waiting = False  # for a row
        self.ended = False

        # The first prompt position that is still to be scored; `prompt_len` when none is.
        self.unscored = self.prompt_len
        if sequence.resumed:
            self.token_ids = np.concatenate([sequence.prompt_ids, sequence.resumed.token_ids])
        elif sequence.logprobs and sequence.logprobs.prompt_start is not None:
            self.unscored = min(sequence.logprobs.prompt_start, self.prompt_len)

        self.page_hashes: list[bytes] = []  # of its full pages
        self.row: int | None = None
        self.pages: list[int] = []
        self.prefilled = 0  # tokens whose KV has been found or planned since it was seated

    def __lt__(self, other: "Request") -> bool:
        return (not self.quarantined, self.order) < (not other.quarantined, other.order)

    def continued(self, token_id: int) -> "Request":
        """A beam that follows this one, which has been vacated."""
        beam = copy.copy(self)
        beam.token_ids = np.append(self.token_ids, np.int32(token_id))
        beam.page_hashes = list(self.page_hashes)
        beam.quarantined = False
        return beam

    @property
    def rests(self) -> bool:
        """It is a beam that has made its offer, and waits for the others."""
        return self.search is not None and self in self.search.resting

    @property
    def reusable_tokens(self) -> int:
        """How much may come from the prefix cache: a token's logits come from the one before."""
        needs_logits_for = self.unscored if self.unscored < self.prompt_len else len(self.token_ids)
        return needs_logits_for - 1


class WaitingQueue:
    """A heap from which ended jobs are removed lazily."""

    def __init__(self) -> None:
        self._heap: list[Request] = []
        self._ended = 0
        self._held: list[Request] | None = None

    def __len__(self) -> int:
        return len(self._heap) + len(self._held or ()) - self._ended

    def hold_back_new(self, hold: bool) -> None:
        """While new weights wait to be loaded, only jobs that have already run come first."""
        if hold and self._held is None:
            self._held = []
        elif not hold and self._held is not None:
            self._heap, self._held = sorted(self._heap + self._held), None

    def push(self, request: Request) -> None:
        request.waiting = True
        heapq.heappush(self._heap, request)

    def first(self) -> Request | None:
        while self._heap:
            if (request := self._heap[0]).ended:
                self._ended -= 1
            elif self._held is not None and not request.opened:
                self._held.append(request)
            else:
                return request
            heapq.heappop(self._heap)
        return None

    def pop(self) -> None:
        heapq.heappop(self._heap).waiting = False

    def note_ended(self) -> None:
        self._ended += 1
        if self._held is None and self._ended > len(self._heap) // 2:
            self._heap = sorted(request for request in self._heap if not request.ended)
            self._ended = 0
