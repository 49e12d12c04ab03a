"""A token's sampling mask on its way to the front: those 64-bit words of its bits that aren't 0.

A list of ids could be 20 times as large, and a step may have hundreds of masks.
"""

import numpy as np

_WORD = np.dtype([("index", "<u4"), ("bits", "<u8")])


def pack_masks(words: np.ndarray) -> list[bytes]:
    """`words` is uint64 [masks, words]."""
    masks, indices = words.nonzero()
    packed = np.empty(len(indices), _WORD)
    packed["index"], packed["bits"] = indices, words[masks, indices]
    return [each.tobytes() for each in np.split(packed, masks.searchsorted(range(1, len(words))))]


def unpack_masks(masks: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The ids of each mask in turn, in order, and where each mask's end."""
    packed = np.frombuffer(b"".join(masks), _WORD)
    bits = np.unpackbits(packed["bits"].copy().view(np.uint8), bitorder="little")
    words, places = np.divmod(bits.nonzero()[0], 64)
    ends = np.cumsum([len(mask) // _WORD.itemsize for mask in masks])
    return packed["index"][words] * 64 + places, words.searchsorted(ends)
