"""A choice's routed experts, [tokens - 1, layers, top_k], in base64 as each peer writes them."""

import io
from itertools import chain

import numpy as np

from ....protocol.errors import RequestError
from ....protocol.model import RoutingSpec
from ..engine.generation import Choice
from ..request import RoutedExpertsRequest
from ..transport.json_reply import Base64, Encoded

_IDS_AT_ONCE = 2**16


def asked_for(wanted: bool | None, start: int) -> RoutedExpertsRequest | None:
    """Translate `return_routed_experts` and `routed_experts_start_len`."""
    if start and not wanted:
        field = "routed_experts_start_len"
        raise RequestError(f"`{field}` needs `return_routed_experts` to be true.", field)
    return RoutedExpertsRequest(start) if wanted else None


def _in_base64(header: bytes, ids: np.ndarray, dtype: str) -> Encoded:
    """A header and the ids in `dtype`. They can be megabytes, so they are encoded in slices."""
    starts = range(0, len(ids), _IDS_AT_ONCE)
    slices = (ids[at : at + _IDS_AT_ONCE].astype(dtype).tobytes() for at in starts)
    return Base64(chain([header], slices))


def as_int32(choice: Choice, routing: RoutingSpec | None) -> Encoded:
    """SGLang's format: the bare values."""
    assert routing
    return _in_base64(b"", np.frombuffer(choice.routed_experts, routing.dtype), "<i4")


def as_npy(choice: Choice, routing: RoutingSpec | None) -> Encoded:
    """vLLM's format: a file of `numpy.save`."""
    assert routing
    ids = np.frombuffer(choice.routed_experts, routing.dtype)
    header = io.BytesIO()
    fields = np.lib.format.header_data_from_array_1_0(
        ids.reshape(-1, routing.layers, routing.top_k)
    )
    np.lib.format.write_array_header_1_0(header, fields)
    return _in_base64(header.getvalue(), ids, routing.dtype)
