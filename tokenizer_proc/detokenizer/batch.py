"""Detokenizes each step's tokens, for all open sequences."""

import logging

from ...protocol.errors import Failure
from ...protocol.sequences import Committed, Delta, Ending, Finish
from .sequence import SequenceDetokenizer
from .tokens import output_tokens
from .vocabulary import DecodingVocabulary

log = logging.getLogger(__name__)


class BatchDetokenizer:
    """Holds a `SequenceDetokenizer` for each open sequence.

    A stop string or an error ends a sequence here before the scheduler knows. The sequence is
    removed at once, and tokens that still arrive for it are ignored.
    """

    def __init__(self, vocabulary: DecodingVocabulary | None, eos_ids: tuple[int, ...]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, frozenset(eos_ids)
        self._open: dict[int, SequenceDetokenizer] = {}
        self._schedulers: dict[int, int] = {}  # the scheduler id of each open sequence
        self._due: dict[int, Ending | None] = {}  # the sequences that are due a delta
        self._deltas: list[Delta] = []
        self._dropped: list[int] = []

    def add(self, committed: Committed) -> None:
        sequences, due = self._open, self._due
        for opening in committed.openings:
            try:
                sequences[opening.sequence.id] = SequenceDetokenizer(
                    opening, self._vocabulary, self._eos_ids
                )
                self._schedulers[opening.sequence.id] = committed.scheduler
            except Exception as error:
                self._deliver(_failed(opening.sequence.id, error), None)
        for scores in committed.prompt_scores:
            if sequence := sequences.get(scores.sequence_id):
                sequence.prompt_scores.append(scores.logprobs)
        tokens = output_tokens(committed.drawn)
        for sequence_id, token in zip(committed.sequence_ids.tolist(), tokens, strict=True):
            if sequence := sequences.get(sequence_id):
                sequence.pending.append(token)
                if len(sequence.pending) >= sequence.tokens_per_delta:
                    due[sequence_id] = None
        for ending in committed.endings:
            if ending.sequence_id in sequences:
                due[ending.sequence_id] = ending

    def abandon(self, schedulers: set[int]) -> None:
        """Forget the sequences of dead schedulers. The front resubmits them."""
        for sequence_id in [i for i, owner in self._schedulers.items() if owner in schedulers]:
            del self._open[sequence_id], self._schedulers[sequence_id]
            self._due.pop(sequence_id, None)

    def collect(self) -> tuple[list[Delta], list[int]]:
        """Return the new deltas, at most one for each sequence, and the sequence ids to drop."""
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
