"""The scheduler's record of a sequence, and the queue of those that wait for a row."""

import copy
import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..protocol.sequences import Sequence

if TYPE_CHECKING:
    from .beam_search import BeamSearch


class Request:
    """One choice for one prompt. A lower request is scheduled earlier, and preempted later."""

    def __init__(self, sequence: Sequence, arrival: int, now: float = 0.0) -> None:
        self.sequence = sequence
        self.order = (sequence.priority, arrival)
        self.queued_at = now  # when it began to wait for its grammar, and then for a row
        self.last_token_at = now
        self.prompt_len = len(sequence.prompt_ids)
        self.token_ids = sequence.prompt_ids  # with the output it had when it last left a row
        self.logprobs = sequence.logprobs  # what the workers compute; beams need more than asked
        self.search: BeamSearch | None = None
        self.grammar_id: int | None = None
        self.unenforced: tuple[str, ...] = ()  # what its grammar leaves out
        self.row: int | None = None
        self.opened = False  # the detokenizer has been told of it
        self.waiting = False  # it is in the waiting queue
        self.ended = False

        # The first prompt position whose logprob is still needed; `prompt_len` when none is.
        self.unscored = self.prompt_len
        if sequence.resumed:
            self.token_ids = np.concatenate([sequence.prompt_ids, sequence.resumed.token_ids])
        elif sequence.logprobs and sequence.logprobs.prompt_start is not None:
            self.unscored = min(sequence.logprobs.prompt_start, self.prompt_len)

    def __lt__(self, other: "Request") -> bool:
        return self.order < other.order

    def child_beam(self, token_id: int) -> "Request":
        """A copy that is one token longer. This request must hold no row."""
        beam = copy.copy(self)
        beam.token_ids = np.append(self.token_ids, np.int32(token_id))
        return beam

    @property
    def max_length(self) -> int:
        return self.prompt_len + self.sequence.sampling.max_tokens

    @property
    def is_idle_beam(self) -> bool:
        """It is a beam that has its candidates, and waits for the other beams to get theirs."""
        return self.search is not None and self in self.search.idle

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may be prefix hits. The one before a needed logit must be run."""
        needs_logits_for = self.unscored if self.unscored < self.prompt_len else len(self.token_ids)
        return needs_logits_for - 1


class WaitingQueue:
    """A heap from which ended requests are removed lazily."""

    def __init__(self) -> None:
        self._heap: list[Request] = []
        self._ended = 0
        self._held: list[Request] = []
        self._held_before = 0.0

    def __len__(self) -> int:
        return len(self._heap) + len(self._held) - self._ended

    def hold_back(self, arrival: float) -> None:
        """From now on, `first` skips the requests that arrived before this one. 0 skips none."""
        if arrival != self._held_before:
            self._heap, self._held = sorted(self._heap + self._held), []
            self._held_before = arrival

    def push(self, request: Request) -> None:
        request.waiting = True
        heapq.heappush(self._heap, request)

    def first(self) -> Request | None:
        while self._heap:
            if (request := self._heap[0]).ended:
                self._ended -= 1
            elif request.order[1] < self._held_before:
                self._held.append(request)
            else:
                return request
            heapq.heappop(self._heap)
        return None

    def pop(self) -> None:
        heapq.heappop(self._heap).waiting = False

    def take(self, wanted: Callable[[Request], bool]) -> list[Request]:
        """Remove and return these requests, wherever they are."""
        live = [request for request in self._heap + self._held if not request.ended]
        for request in live:
            request.waiting = not wanted(request)
        self._heap, self._held, self._ended = sorted(r for r in live if r.waiting), [], 0
        return [request for request in live if not request.waiting]

    def note_ended(self) -> None:
        self._ended += 1
        if not self._held and self._ended > len(self._heap) // 2:
            self._heap = sorted(request for request in self._heap if not request.ended)
            self._ended = 0
