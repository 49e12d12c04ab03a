"""The scheduler's record of a sequence, and the queue of those that wait for a row."""

import heapq

import numpy as np

from ..protocol.sequences import Sequence


class Job:
    def __init__(self, sequence: Sequence, arrival: int) -> None:
        self.sequence = sequence
        self.order = (sequence.priority, arrival)  # lower is served first and preempted last
        self.prompt_len = len(sequence.prompt_ids)
        self.token_ids = sequence.prompt_ids  # with the output as of its last seating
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

        self.digests: list[bytes] = []  # of its full pages
        self.row: int | None = None
        self.pages: list[int] = []
        self.prefilled = 0  # tokens whose KV has been found or planned since it was seated

    def __lt__(self, other: "Job") -> bool:
        return self.order < other.order

    @property
    def reusable_tokens(self) -> int:
        """How much may come from the prefix cache: a token's logits come from the one before."""
        needs_logits_for = self.unscored if self.unscored < self.prompt_len else len(self.token_ids)
        return needs_logits_for - 1


class WaitingQueue:
    """A heap from which ended jobs are removed lazily."""

    def __init__(self) -> None:
        self._heap: list[Job] = []
        self._ended = 0

    def __len__(self) -> int:
        return len(self._heap) - self._ended

    def push(self, job: Job) -> None:
        job.waiting = True
        heapq.heappush(self._heap, job)

    def first(self) -> Job | None:
        while self._heap and self._heap[0].ended:
            heapq.heappop(self._heap)
            self._ended -= 1
        return self._heap[0] if self._heap else None

    def pop(self) -> None:
        heapq.heappop(self._heap).waiting = False

    def note_ended(self) -> None:
        self._ended += 1
        if self._ended > len(self._heap) // 2:
            self._heap = sorted(job for job in self._heap if not job.ended)
            self._ended = 0
