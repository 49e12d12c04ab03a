"""Ranks whose proposers answer differently, as when a matcher is late on one of them."""

from types import SimpleNamespace

import numpy as np

from stretto.protocol.options import Sampling
from stretto.worker.host_tokens import HostTokenTable
from stretto.worker.speculative.drafter import Drafter
from stretto.worker.speculative.proposers import Proposal, Proposer


class Scripted(Proposer):
    def __init__(self, drafts):
        self.drafts, self.asked = drafts, []

    def propose(self, requests):
        self.asked += [request.row for request in requests]
        drafts = [self.drafts.get(request.row, []) for request in requests]
        return [each if isinstance(each, Proposal) else Proposal(each) for each in drafts]


def draft_on_a_rank(first_answers, broadcast, column="token_ids"):
    """The drafts of two rows, and the rows that the second proposer was asked for."""
    second, host_tokens = Scripted({0: [7], 1: [8]}), HostTokenTable(2, 16)
    parallel = SimpleNamespace(broadcast=broadcast)
    drafter = Drafter([Scripted(first_answers), second], host_tokens, (2,), parallel)
    request = {"token_ids": [5], "prompt_len": 1, "sampling": Sampling(max_tokens=9)}
    new_requests = [SimpleNamespace(row=row, grammar_id=None, **request) for row in range(2)]
    host_tokens.add(new_requests)
    drafter.add(new_requests)
    return getattr(drafter.draft(np.arange(2), np.array([3, 3])), column).tolist(), second.asked


def test_every_rank_asks_the_next_proposer_for_the_same_rows():
    """Rejection sampling reads a draft model's distributions, which each rank keeps for itself."""
    sent = []
    first = draft_on_a_rank({0: [3, 4]}, lambda table: sent.append(table.copy()))
    other = draft_on_a_rank({1: [6]}, lambda table: np.copyto(table, sent.pop(0)))
    assert first == other == ([-1, 3, 4, -1, 8], [1])


def test_a_draft_models_stop_token_is_still_judged():
    """Drawing plainly whenever the draft model stops would make sequences stop too rarely."""
    stops = {row: Proposal([2, 9], [row, 2 + row]) for row in range(2)}
    assert draft_on_a_rank(stops, lambda _: None) == ([-1, -1], [])
    assert draft_on_a_rank(stops, lambda _: None, "sources") == ([0, 1], [])
