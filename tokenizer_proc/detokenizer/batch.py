"""All of a detokenizer's open replies."""

import logging

from ...protocol.errors import Failure
from ...protocol.sequences import Committed, Delta, Ending, Finish
from .sequence import SequenceDetokenizer
from .tokens import output_tokens
from .vocabulary import DecodingVocabulary

log = logging.getLogger(__name__)


class BatchDetokenizer:
    """A reply that ends here, before the scheduler ends it, is forgotten at once.

    What still arrives for it finds no reply, and is ignored.
    """

    def __init__(self, vocabulary: DecodingVocabulary | None, eos_ids: tuple[int, ...]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, frozenset(eos_ids)
        self._open: dict[int, SequenceDetokenizer] = {}
        self._schedulers: dict[int, int] = {}  # of the open replies
        self._due: dict[int, Ending | None] = {}
        self._deltas: list[Delta] = []
        self._dropped: list[int] = []

    def add(self, committed: Committed) -> None:
        replies, due = self._open, self._due
        for opening in committed.openings:
            try:
                replies[opening.sequence.id] = SequenceDetokenizer(
                    opening, self._vocabulary, self._eos_ids
                )
                self._schedulers[opening.sequence.id] = committed.scheduler
            except Exception as error:
                self._deliver(_failed(opening.sequence.id, error), None)
        for scores in committed.prompt_scores:
            if reply := replies.get(scores.sequence_id):
                reply.prompt_scores.append(scores.logprobs)
        tokens = output_tokens(committed.drawn)
        for sequence_id, token in zip(committed.sequence_ids.tolist(), tokens, strict=True):
            if reply := replies.get(sequence_id):
                reply.waiting.append(token)
                if len(reply.waiting) >= reply.tokens_per_delta:
                    due[sequence_id] = None
        for ending in committed.endings:
            if ending.sequence_id in replies:
                due[ending.sequence_id] = ending

    def abandon(self, schedulers: set[int]) -> None:
        """Forget the replies of dead schedulers. The front sends those sequences again."""
        for sequence_id in [i for i, owner in self._schedulers.items() if owner in schedulers]:
            del self._open[sequence_id], self._schedulers[sequence_id]
            self._due.pop(sequence_id, None)

    def collect(self) -> tuple[list[Delta], list[int]]:
        """At most one delta a sequence, and the sequences that the scheduler should drop."""
        for sequence_id, ending in self._due.items():
            try:
                delta = self._open[sequence_id].next_delta(ending)
            except Exception as error:
                delta = _failed(sequence_id, error)
            if delta:
                self._deliver(delta, ending)
        collected = self._deltas, self._dropped
        self._due, self._deltas, self._dropped = {}, [], []
        return collected

    def _deliver(self, delta: Delta, ending: Ending | None) -> None:
        self._deltas.append(delta)
        if delta.finish:
            self._open.pop(delta.sequence_id, None)
            self._schedulers.pop(delta.sequence_id, None)
            if not ending:
                self._dropped.append(delta.sequence_id)


def _failed(sequence_id: int, error: Exception) -> Delta:
    log.exception("A reply could not be decoded")
    failure = Failure(500, f"The reply could not be decoded ({type(error).__name__}).")
    return Delta(sequence_id, finish=Finish("error", failure=failure))
