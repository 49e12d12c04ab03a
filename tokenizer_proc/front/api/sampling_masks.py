"""For each of a delta's tokens, the ids that it could have been drawn from, in each peer's form."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ....protocol.sampling_masks import unpack_masks
from ....protocol.sequences import Delta
from ..transport.json_reply import Base64, Encoded

_BYTES_AT_ONCE = 2**14  # of packed masks: they can come to millions of ids


def _in_runs(masks: list[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    first = size = 0
    for end, mask in enumerate(masks, 1):
        if (size := size + len(mask)) >= _BYTES_AT_ONCE or end == len(masks):
            yield unpack_masks(masks[first:end])
            first, size = end, 0


class _IdLists(Encoded):
    def __init__(self, masks: list[bytes]) -> None:
        super().__init__([])
        self._masks = masks

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        for i, (ids, ends) in enumerate(_in_runs(self._masks)):
            flat, bounds = ids.tolist(), itertools.pairwise([0, *ends.tolist()])
            yield b"," * (i > 0) + msgspec.json.encode([flat[a:b] for a, b in bounds])[1:-1]
        yield b"]"


def as_lists(delta: Delta) -> Encoded:
    return _IdLists(delta.sampling_masks)


def as_slime_fields(delta: Delta) -> dict[str, Any]:
    """All ids in one array, and where each token's start. slime can't decode an empty string."""
    masks, offsets = delta.sampling_masks, [0]

    def ids() -> Iterator[bytes]:
        for run, ends in _in_runs(masks):
            offsets.extend((offsets[-1] + ends).tolist())
            yield run.astype("<i4").tobytes()

    def offsets_after_ids() -> Iterator[bytes]:
        yield np.array(offsets, "<i4").tobytes()

    return {
        "top_p_token_ids": Base64(ids()) if masks else [],
        "top_p_token_offsets": Base64(offsets_after_ids()),
    }
