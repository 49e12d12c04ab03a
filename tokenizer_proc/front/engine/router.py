"""The choice of a replica: the one that holds the prefix or the grammar, unless it is too busy."""

import zlib
from collections import Counter, OrderedDict

from ....protocol.control import Peer
from ....protocol.sequences import Sequence

_BLOCK = 32  # tokens by which prefixes are compared
_MAX_BLOCKS = 1024  # of one prompt
_REMEMBERED = 1 << 17
_TOLERATED_LEAD = 4  # sequences, plus a quarter, that a preferred replica may have over another


class Router:
    """Knows only what this front has sent. Replicas are told apart by their scheduler's id."""

    def __init__(self) -> None:
        self.load: Counter[int] = Counter()  # live sequences
        self._holders: OrderedDict[int, int] = OrderedDict()  # by key

    def choose(self, sequence: Sequence, schedulers: list[Peer]) -> Peer:
        if len(schedulers) == 1:
            return schedulers[0]
        if not (sequence.beam and sequence.beam.rank):  # a search's sequences stay together
            self._last = self._best(sequence, schedulers)
        return self._last

    def _best(self, sequence: Sequence, schedulers: list[Peer]) -> Peer:
        keys = _keys(sequence)
        least = min(self.load[peer.id] for peer in schedulers)
        limit = least + least // 4 + _TOLERATED_LEAD
        eligible = {peer.id: peer for peer in schedulers if self.load[peer.id] <= limit}
        holders = (self._holders.get(key) for key in reversed(keys))
        chosen = next((eligible[holder] for holder in holders if holder in eligible), None)
        if chosen is None:
            # Ties go by content, so that different fronts agree without talking.
            idlest = [peer for peer in schedulers if self.load[peer.id] == least]
            chosen = idlest[(keys[0] if keys else sequence.id) % len(idlest)]
        for key in keys:
            self._holders[key] = chosen.id
            self._holders.move_to_end(key)
        while len(self._holders) > _REMEMBERED:
            self._holders.popitem(last=False)
        return chosen


def _keys(sequence: Sequence) -> list[int]:
    """The more work a key's holder would save, the later it comes."""
    keys = [zlib.crc32(sequence.constraint.text.encode())] if sequence.constraint else []
    key = zlib.crc32(sequence.cache_salt.encode())
    blocks = min(len(sequence.prompt_ids) // _BLOCK, _MAX_BLOCKS)
    for block in sequence.prompt_ids[: blocks * _BLOCK].reshape(blocks, _BLOCK):
        keys.append(key := zlib.crc32(block.tobytes(), key))
    return keys
