"""Detokenizes each step's tokens, for all open sequences."""

import time
from collections import deque

from ...protocol.errors import Failure
from ...protocol.recoveries import recovered
from ...protocol.sequences import Committed, Delta, Finish, Sequence
from ...protocol.sharing import map_sequences, with_repeats
from .sequence import SequenceDetokenizer
from .tokens import output_tokens
from .vocabulary import DecodingVocabulary

TURN_SECONDS = 0.02  # for new tokens, and as much again for the backlog


class BatchDetokenizer:
    """Holds a `SequenceDetokenizer` for each open sequence.

    A stop string or an error ends a sequence here before the scheduler knows. The sequence is
    removed at once, and tokens that still arrive for it are ignored.

    What one `collect` has no time for joins a backlog, in which requests take turns. So a request
    that asks for more text than this process can render delays only itself.
    """

    def __init__(self, vocabulary: DecodingVocabulary | None, eos_ids: tuple[int, ...]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, frozenset(eos_ids)
        self._open: dict[int, SequenceDetokenizer] = {}
        self._schedulers: dict[int, int] = {}  # the scheduler id of each undelivered sequence
        self._due: dict[int, None] = {}  # the sequences that are due a delta
        self._backlog: dict[int, deque[int]] = {}  # sequence ids by request number, in turn order
        self._backlogged: set[int] = set()
        self._beam_results: dict[int, list[Delta]] = {}  # by the id of the search's first sequence
        self._deltas: list[Delta] = []
        self._dropped: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self._backlog or self._due)

    def add(self, committed: Committed) -> None:
        sequences, due = self._open, self._due
        for opening in map_sequences(with_repeats, committed.openings):
            try:
                sequences[opening.sequence.id] = SequenceDetokenizer(
                    opening, self._vocabulary, self._eos_ids
                )
                self._schedulers[opening.sequence.id] = committed.scheduler
            except Exception as error:
                self._deltas.append(_failed(opening.sequence.id, error))
                self._dropped.append(opening.sequence.id)
        for scores in committed.prompt_scores:
            if sequence := sequences.get(scores.sequence_id):
                sequence.prompt_scores.append(scores.logprobs)
        tokens = output_tokens(committed.drawn)
        for sequence_id, token in zip(committed.sequence_ids.tolist(), tokens, strict=True):
            if sequence := sequences.get(sequence_id):
                sequence.pending.append(token)
                if len(sequence.pending) >= sequence.tokens_per_delta:
                    due[sequence_id] = None
        for sequence_id in committed.steered:
            if sequence := sequences.get(sequence_id):
                sequence.steered = True
        for change in committed.version_changes:
            if sequence := sequences.get(change.sequence_id):
                sequence.version_changes.append(change)
        for ending in committed.endings:
            if sequence := sequences.get(ending.sequence_id):
                sequence.ending, due[ending.sequence_id] = ending, None

    def abandon(self, schedulers: set[int]) -> None:
        """Forget the sequences of dead schedulers. The front resubmits them."""
        for sequence_id in [i for i, owner in self._schedulers.items() if owner in schedulers]:
            for table in (self._open, self._schedulers, self._due, self._beam_results):
                table.pop(sequence_id, None)

    def collect(self) -> tuple[list[Delta], list[int]]:
        """Return the new deltas, and the sequence ids to drop. Call it again while `has_work`."""
        due, self._due = self._due, {}
        clock, deadline = time.monotonic, time.monotonic() + TURN_SECONDS
        for sequence_id in due:
            if sequence_id in self._backlogged:
                continue
            if clock() > deadline or not self._advance(sequence_id):
                request = self._open[sequence_id].sequence.request_number
                self._backlog.setdefault(request, deque()).append(sequence_id)
                self._backlogged.add(sequence_id)
        if self._backlog:
            self._work_on_backlog()
        collected = self._deltas, self._dropped
        self._deltas, self._dropped = [], []
        return collected

    def _work_on_backlog(self) -> None:
        deadline = time.monotonic() + TURN_SECONDS
        while self._backlog:
            waiting = self._backlog.pop(request := next(iter(self._backlog)))
            if waiting[0] not in self._open or self._advance(waiting[0]):
                self._backlogged.remove(sequence_id := waiting.popleft())
                sequence = self._open.get(sequence_id)
                if sequence and (sequence.pending or sequence.ending):  # they came meanwhile
                    self._due[sequence_id] = None
            if waiting:
                self._backlog[request] = waiting
            if time.monotonic() > deadline:
                return

    def _advance(self, sequence_id: int) -> bool:
        """Make the sequence's next delta, or a part of it. Return whether it is complete."""
        detokenizer = self._open[sequence_id]
        try:
            delta = detokenizer.next_delta()
        except Exception as error:
            delta = _failed(sequence_id, error)
        if delta is None:
            return True
        if delta.finish:
            del self._open[sequence_id]
            if not detokenizer.ending:
                self._dropped.append(sequence_id)
            self._finish(detokenizer.sequence, delta)
        else:
            self._deltas.append(delta)
        return not delta.ahead

    def _finish(self, sequence: Sequence, last: Delta) -> None:
        """A beam search's results go out together, so that a crash can't deliver only some."""
        finished = [last]
        if beam := sequence.beam:
            first = sequence.id - beam.rank
            self._beam_results.setdefault(first, []).append(last)
            if len(self._beam_results[first]) < beam.width:
                return
            finished = self._beam_results.pop(first)
        self._deltas += finished
        for delta in finished:
            del self._schedulers[delta.sequence_id]


def _failed(sequence_id: int, error: Exception) -> Delta:
    recovered("internal_error", "A reply could not be decoded", error)
    failure = Failure(500, f"The reply could not be decoded ({type(error).__name__}).")
    return Delta(sequence_id, finish=Finish("error", failure=failure))
