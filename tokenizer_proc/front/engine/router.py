"""Cache-aware routing: prefer the replica that has the prefix or grammar, unless it is busy."""

import zlib
from collections import Counter, OrderedDict

from ....protocol.control import Peer
from ....protocol.sequences import Sequence

_BLOCK = 32  # prefixes are compared in blocks of this many tokens
_MIN_BLOCKS, _MAX_BLOCKS = 4, 1024  # for each prompt
_BLOCKS_AT_ONCE = 1 << 16  # for all the sequences that are routed together
_GRAMMAR_SAMPLES = 4096  # about this many of a long grammar's characters are hashed
_MAX_KEYS = 1 << 17  # the least recently used are forgotten
# A preferred replica may have 25% more sequences than the least loaded one, plus this many.
_MAX_IMBALANCE = 4


class ReplicaRouter:
    """Knows only what this front has sent. It identifies a replica by its scheduler's id."""

    def __init__(self) -> None:
        self.load: Counter[int] = Counter()  # live sequences on each replica
        self._holders: OrderedDict[int, int] = OrderedDict()  # each key's latest replica

    def choose(self, sequence: Sequence, schedulers: list[Peer], together: int = 1) -> Peer:
        """`together` sequences are being routed now. If they are many, less of each is hashed."""
        if len(schedulers) == 1:
            return schedulers[0]
        if not (sequence.beam and sequence.beam.rank):  # later beams go where the first went
            blocks = min(max(_BLOCKS_AT_ONCE // together, _MIN_BLOCKS), _MAX_BLOCKS)
            self._last = self._best(sequence, _keys(sequence, blocks), schedulers)
        return self._last

    def _best(self, sequence: Sequence, keys: list[int], schedulers: list[Peer]) -> Peer:
        least = min(self.load[peer.id] for peer in schedulers)
        limit = least + least // 4 + _MAX_IMBALANCE
        eligible = {peer.id: peer for peer in schedulers if self.load[peer.id] <= limit}
        holders = (self._holders.get(key) for key in reversed(keys))
        chosen = next((eligible[holder] for holder in holders if holder in eligible), None)
        if chosen is None:
            # Break ties by the content's hash, so that all fronts choose alike.
            idlest = [peer for peer in schedulers if self.load[peer.id] == least]
            chosen = idlest[(keys[0] if keys else sequence.id) % len(idlest)]
        for key in keys:
            self._holders[key] = chosen.id
            self._holders.move_to_end(key)
        while len(self._holders) > _MAX_KEYS:
            self._holders.popitem(last=False)
        return chosen


def _keys(sequence: Sequence, max_blocks: int) -> list[int]:
    """Hash the adapter, the grammar and each prefix. A hit on a later key saves more work."""
    keys = [sequence.adapter_serial] if sequence.adapter_serial else []
    if sequence.constraint:
        text = sequence.constraint.text
        keys.append(zlib.crc32(text[:: 1 + len(text) // _GRAMMAR_SAMPLES].encode()))
    key = zlib.crc32(sequence.cache_salt.encode(), sequence.adapter_serial)
    blocks = min(len(sequence.prompt_ids) // _BLOCK, max_blocks)
    images = {span.start // _BLOCK: span.digest for span in sequence.images}
    for index, block in enumerate(sequence.prompt_ids[: blocks * _BLOCK].reshape(blocks, _BLOCK)):
        if index in images:
            key = zlib.crc32(images[index], key)
        keys.append(key := zlib.crc32(block.tobytes(), key))
    return keys
