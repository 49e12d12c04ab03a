"""Collects each detokenizer's share of a step's results, into one `Committed` message."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from ..protocol.options import Sampling
from ..protocol.sequences import (
    Committed,
    Ending,
    Logprobs,
    Opening,
    PromptScores,
    SamplerOutput,
    Sequence,
    VersionChange,
)
from ..protocol.sharing import map_sequences, without_repeats
from .request import Request

_NO_SAMPLING = Sampling(max_tokens=0)


@dataclass
class _PendingMessage:
    openings: list[Opening] = field(default_factory=list)
    prompt_scores: list[PromptScores] = field(default_factory=list)
    sequence_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    drawn: SamplerOutput = field(default_factory=lambda: SamplerOutput(np.empty(0, np.int32)))
    endings: list[Ending] = field(default_factory=list)
    steered: list[int] = field(default_factory=list)
    version_changes: list[VersionChange] = field(default_factory=list)


class Outbox:
    """It holds the tokens of at most one step, so call `take` after each."""

    def __init__(self) -> None:
        self._pending: defaultdict[int, _PendingMessage] = defaultdict(_PendingMessage)  # by front
        self._searches: list[
            tuple[int, _PendingMessage]
        ] = []  # apart, since their columns' widths differ
        self.weight_version: str | None = None

    def open(self, request: Request, cached_tokens: int) -> None:
        request.opened = True
        opening = Opening(request.sequence, cached_tokens, self.weight_version, request.unenforced)
        self._pending[request.sequence.front].openings.append(opening)

    def add_scores(self, request: Request, scores: Logprobs) -> None:
        self._pending[request.sequence.front].prompt_scores.append(
            PromptScores(request.sequence.id, scores)
        )

    def note_steered(self, request: Request) -> None:
        self._pending[request.sequence.front].steered.append(request.sequence.id)

    def note_new_weights(self, request: Request, length: int, version: str) -> None:
        """`length`: how many tokens, with its prompt, the request had under the old ones."""
        change = VersionChange(request.sequence.id, length - request.prompt_len, version)
        self._pending[request.sequence.front].version_changes.append(change)

    def add_tokens(
        self, drawn: SamplerOutput, sequence_ids: np.ndarray, fronts: np.ndarray
    ) -> None:
        """The arrays have one entry for each token of `drawn`."""
        for front in (addressed := set(fronts.tolist())):
            message = self._pending[front]
            message.sequence_ids, message.drawn = sequence_ids, drawn
            if len(addressed) > 1:
                index = (fronts == front).nonzero()[0]
                message.sequence_ids, message.drawn = sequence_ids[index], drawn.take(index)

    def add_search(
        self,
        members: list[Request],
        drawn: SamplerOutput,
        sequence_ids: np.ndarray,
        endings: list[Ending],
    ) -> None:
        """A beam search's results go in one message, so that a crash can't deliver only some."""
        openings = [
            Opening(m.sequence, 0, self.weight_version, m.unenforced)
            for m in members
            if not m.opened
        ]
        message = _PendingMessage(openings, [], sequence_ids, drawn, endings)
        self._searches.append((members[0].sequence.front, message))

    def end(self, request: Request, ending: Ending) -> None:
        message = self._pending[request.sequence.front]
        if not request.opened:
            message.openings.append(Opening(_without_output_options(request.sequence), 0))
        message.endings.append(ending)

    def take(self, scheduler: int = 0) -> list[tuple[int, Committed]]:
        messages, self._searches = [*self._pending.items(), *self._searches], []
        self._pending.clear()
        for _, message in messages:
            message.openings = map_sequences(without_repeats, message.openings)
        return [
            (front, Committed(**vars(message), scheduler=scheduler)) for front, message in messages
        ]


def _without_output_options(sequence: Sequence) -> Sequence:
    """For one that never ran. Thousands may end at once, so what they can't need is left out."""
    shows_prompt = sequence.text.echo or (sequence.logprobs and sequence.logprobs.prompt_start)
    return replace(
        sequence,
        prompt_ids=sequence.prompt_ids if shows_prompt else sequence.prompt_ids[:0],
        logprobs=sequence.logprobs if shows_prompt else None,
        sampling=_NO_SAMPLING,
        text=replace(sequence.text, stop=()),
    )
