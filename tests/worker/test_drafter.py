"""Ranks whose proposers answer differently, as when a matcher is late on one of them."""

from types import SimpleNamespace

import numpy as np

from stretto.protocol.options import Sampling
from stretto.worker.host_tokens import HostTokenTable
from stretto.worker.speculative.drafter import Drafter
from stretto.worker.speculative.proposers import Proposer


class Scripted(Proposer):
    def __init__(self, drafts):
        self.drafts = drafts

    def propose(self, requests):
        return [self.drafts.get(request.row, []) for request in requests]


def draft_on_a_rank(first_answers, broadcast):
    host_tokens, parallel = HostTokenTable(2, 16), SimpleNamespace(broadcast=broadcast)
    proposers = [Scripted(first_answers), Scripted({0: [7], 1: [8, 2, 9]})]
    drafter = Drafter(proposers, host_tokens, (2,), parallel)
    request = {"token_ids": [5], "prompt_len": 1, "sampling": Sampling(max_tokens=9)}
    new_requests = [SimpleNamespace(row=row, grammar_id=None, **request) for row in range(2)]
    host_tokens.add(new_requests)
    drafter.add(new_requests)
    return drafter.draft(np.arange(2), np.array([3, 3])).token_ids.tolist()


def test_every_rank_verifies_the_drafts_of_the_first():
    sent = []
    first = draft_on_a_rank({0: [3, 4]}, lambda table: sent.append(table.copy()))
    other = draft_on_a_rank({1: [6]}, lambda table: np.copyto(table, sent.pop(0)))
    assert first == other == [-1, 3, 4, -1, 8]
