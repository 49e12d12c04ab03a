"""Works out which bytes of which tensors each of a trainer's broadcasts holds."""

from collections.abc import Iterator
from typing import NamedTuple

from ...protocol.transfers import Packing, SentTensor

_ALIGNMENT = 16


class TensorPiece(NamedTuple):
    tensor: int  # its index among those sent
    start: int  # in the tensor's bytes
    size: int
    at: int  # in the broadcast's bytes


def plan_broadcasts(
    tensors: list[SentTensor], packing: Packing
) -> Iterator[tuple[int, list[TensorPiece]]]:
    """Yield the size and the contents of each broadcast."""
    is_stream = packing.kind == "stream"
    capacity = packing.size // _ALIGNMENT * _ALIGNMENT
    pieces: list[TensorPiece] = []
    at = 0
    for index, tensor in enumerate(tensors):
        start = 0
        while left := tensor.nbytes - start:
            size = min(left, capacity - at) if is_stream else left
            pieces.append(TensorPiece(index, start, size, at))
            start, end = start + size, at + size
            at = -(-end // _ALIGNMENT) * _ALIGNMENT if is_stream else end
            if at == capacity if is_stream else at > packing.size:
                yield end, pieces
                pieces, at = [], 0
    if pieces:
        yield end, pieces
