"""Sends what the choices of a request share, their prompt and large options, once in a message.

The receiver's sequences then share those objects too, as the sender's did.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, is_

import numpy as np
from msgspec.structs import replace

from .options import Sampling, TextOptions
from .sequences import Opening, Sequence

PART_SEQUENCES = 512

_PROMPT, _OPTIONS, _LOGPROBS = 1, 2, 4  # the bits of `Sequence.repeats`

_EMPTY = Sequence(
    id=0,
    request_id="",
    front=0,
    prompt_ids=np.empty(0, np.int32),
    sampling=Sampling(max_tokens=0),
    text=TextOptions(),
)
_OWN = ("constraint", "cache_salt")
_SAMPLING = ("logit_bias", "allowed_token_ids", "bad_words", "stop_token_ids")
_TEXT = ("stop", "parameter_types", "prefill")
_options_of = attrgetter(
    *_OWN, *(f"text.{name}" for name in _TEXT), *(f"sampling.{name}" for name in _SAMPLING)
)
_NO_OPTIONS = _options_of(_EMPTY)


def in_parts(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Split a long submission into messages, between which a scheduler can run a step."""
    start = 0
    while start < len(sequences):
        end = start + PART_SEQUENCES
        if end < len(sequences) and (beam := sequences[end].beam) and beam.rank:
            end += beam.width - beam.rank  # a search stays whole
        yield sequences[start:end]
        start = end


def without_repeats(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Leave out of each sequence the parts that are the very objects of the one before it."""
    sent, last, last_options = [], _EMPTY, _NO_OPTIONS
    for sequence in sequences:
        options = _options_of(sequence)
        repeats = _PROMPT * (sequence.prompt_ids is last.prompt_ids)
        if all(map(is_, options, last_options)) and not all(map(is_, options, _NO_OPTIONS)):
            repeats |= _OPTIONS
        if sequence.logprobs and sequence.logprobs == last.logprobs:
            repeats |= _LOGPROBS
        sent.append(_with_parts_of(_EMPTY, sequence, repeats, repeats) if repeats else sequence)
        last, last_options = sequence, options
    return sent


def with_repeats(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Undo `without_repeats`."""
    whole: list[Sequence] = []
    for each in sequences:
        whole.append(_with_parts_of(whole[-1], each, each.repeats, 0) if each.repeats else each)
    return whole


def map_sequences(
    convert: Callable[[Iterable[Sequence]], list[Sequence]], openings: list[Opening]
) -> list[Opening]:
    """Apply `without_repeats` or `with_repeats` to the sequences of these openings."""
    if len(openings) < 2:
        return openings
    sequences = convert(opening.sequence for opening in openings)
    return [replace(old, sequence=new) for old, new in zip(openings, sequences, strict=True)]


def _with_parts_of(source: Sequence, sequence: Sequence, parts: int, repeats: int) -> Sequence:
    changes: dict[str, object] = {}
    if parts & _PROMPT:
        changes["prompt_ids"], changes["images"] = source.prompt_ids, source.images
    if parts & _LOGPROBS:
        changes["logprobs"] = source.logprobs
    if parts & _OPTIONS:
        lists = {name: getattr(source.sampling, name) for name in _SAMPLING}
        changes |= {name: getattr(source, name) for name in _OWN}
        changes["sampling"] = replace(sequence.sampling, **lists)
        changes["text"] = replace(
            sequence.text, **{name: getattr(source.text, name) for name in _TEXT}
        )
    return replace(sequence, repeats=repeats, **changes)
