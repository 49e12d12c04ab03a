"""Recurrent states for a fake worker. A state is a hash of every token that was fed to it."""

import zlib


class HashedStates:
    """As on a device, the hash lags at the start of a tile, and the later tokens lie beside it.

    States fill the slots of `memory` that KV does, so either shows if it overwrites the other.
    """

    def __init__(self, spec, block_size, memory):
        self.tile, self.block_size, self.memory = spec.tile, block_size, memory
        self.pages, self.checkpoints = {}, {}

    def slots(self, pages):
        return [(page, i) for page in pages for i in range(self.block_size)]

    def write(self, pages, *state):
        self.memory |= {slot: ("state", i, *state) for i, slot in enumerate(self.slots(pages))}

    def read(self, pages):
        parts = [self.memory[slot] for slot in self.slots(pages)]
        assert parts == [("state", i, *parts[0][2:]) for i in range(len(parts))]
        return parts[0][2:]

    def apply(self, changes):
        for source, target in changes.copies.tolist():
            values = [self.memory.get(slot) for slot in self.slots(source)]
            self.memory.update(zip(self.slots(target), values, strict=True))
        for row, number, position, *pages in changes.assigned.tolist():
            if number:
                self.checkpoints.setdefault(row, {})[position] = pages
            else:
                self.pages[row] = pages

    def run(self, step, tokens):
        """Every state is read before any is written, since a step's runs go side by side."""
        runs = [(c.row, c.start, c.start + c.count) for c in step.chunks]
        runs += [(row, len(tokens[row]) - 1, len(tokens[row])) for row in step.decode_rows.tolist()]
        before = [self.read(self.pages[row]) if start else (0, 0, b"") for row, start, _ in runs]
        for (row, start, end), (origin, digest, recent) in zip(runs, before, strict=True):
            assert origin <= start <= origin + len(recent)
            fed = recent[: start - origin] + bytes(tokens[row][start:end])
            for position, pages in self.checkpoints.pop(row, {}).items():
                assert start <= position < end and position % self.tile == 0
                self.write(pages, position, zlib.crc32(fed[: position - origin], digest), b"")
            lag = (end - 1) % self.tile + 1
            self.write(self.pages[row], end - lag, zlib.crc32(fed[:-lag], digest), fed[-lag:])
        assert not self.checkpoints

    def check(self, row, context):
        """Before sampling. If `context` ends in an accepted draft, that is fed first."""
        origin, digest, recent = self.read(self.pages[row])
        if origin + len(recent) == len(context) - 1:
            self.write(self.pages[row], origin, digest, recent := recent + bytes(context[-1:]))
        assert zlib.crc32(recent, digest) == zlib.crc32(bytes(context))
