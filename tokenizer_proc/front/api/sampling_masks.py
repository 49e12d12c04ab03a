"""For each of a delta's tokens, the ids that it could have been drawn from, in each peer's form."""

from collections.abc import Generator
from typing import Any

import numpy as np

from ....protocol.sequences import Delta
from .routed_experts import Base64Ids


def as_lists(delta: Delta) -> Generator[np.ndarray, None, None]:
    return (np.frombuffer(mask, np.int32) for mask in delta.sampling_masks)


def as_slime_fields(delta: Delta) -> dict[str, Any]:
    """All ids in one array, and where each token's start. slime can't decode an empty string."""
    ids = np.frombuffer(b"".join(delta.sampling_masks), np.int32)
    offsets = np.cumsum([0, *map(len, delta.sampling_masks)]) // ids.itemsize
    return {
        "top_p_token_ids": Base64Ids(b"", ids, "<i4") if len(ids) else [],
        "top_p_token_offsets": Base64Ids(b"", offsets, "<i4"),
    }
