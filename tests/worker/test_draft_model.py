"""The draft model's prefill, on a runner that records the prefix behind each KV slot."""

import random
from types import SimpleNamespace

import numpy as np
import torch

from stretto.worker.speculative.draft_model import ModelProposer
from stretto.worker.speculative.proposers import DraftRequest

PAGE = 4


class Rig:
    def __init__(self, rows, max_len, budget):
        self.tables = SimpleNamespace(
            lengths=np.zeros(rows),
            tokens=np.zeros((rows, max_len)),
            host_pages=np.zeros((rows, max_len // PAGE), np.int32),
            page_size=PAGE,
            device=torch.device("cpu"),
        )
        self.sequences, self.slots, self.passes = {}, {}, []
        self.proposer = ModelProposer(self, self, budget)

    def add(self, row, token_ids, pages):
        self.sequences[row] = token_ids
        self.tables.host_pages[row, : len(pages)] = pages
        self.proposer.forget(np.array([row]), np.array([0]))

    def slot(self, row, position):
        return self.tables.host_pages[row, position // PAGE], position % PAGE

    def prefix(self, row, position):
        return hash(tuple(self.sequences[row][: position + 1]))

    def run(self, rows, chunks=(), offsets=()):
        written = [(c.row, c.start + i) for c in chunks for i in range(c.count)]
        if chunks:
            self.passes.append(len(written))
        decoded = [(r, len(self.sequences[r]) - 1 + o) for r, o in zip(rows, offsets, strict=True)]
        for row, position in written + decoded:
            self.slots[self.slot(row, position)] = self.prefix(row, position)

    def propose(self, rows, offset, place):
        """As the sampler. Every earlier slot must hold this row's own KV."""
        for row in rows:
            for position in range(len(self.sequences[row])):
                assert self.slots[self.slot(row, position)] == self.prefix(row, position)
        return torch.full((len(rows),), 7)

    def step(self):
        requests = [DraftRequest(row, np.array(ids), 1) for row, ids in self.sequences.items()]
        return [proposal.token_ids for proposal in self.proposer.propose(requests)]


def test_a_shared_prompt_is_prefilled_once_and_within_the_budget():
    rig, prompt = Rig(rows=16, max_len=256, budget=64), list(range(200))
    for row in range(16):
        rig.add(row, [*prompt, row, row, row], [*range(1, 51), 100 + row])
    for _ in range(3):
        assert rig.step() == [[]] * 16 and rig.proposer.catching_up
    assert rig.step() == [[7]] * 16 and not rig.proposer.catching_up
    assert rig.passes == [64, 64, 64, 8 + 16]


def test_a_page_that_was_used_for_other_tokens_is_computed_again():
    rig, rng = Rig(rows=1, max_len=32, budget=5), random.Random(0)
    for _ in range(500):
        token_ids = [int(rng.random() < 0.05) for _ in range(rng.randrange(1, 16))]
        rig.add(0, token_ids, rng.sample(range(1, 6), 4))
        for _ in range(rng.randrange(1, 4)):  # it may leave before it has caught up
            if rig.step() == [[7]]:
                break
    assert max(rig.passes) == 5
