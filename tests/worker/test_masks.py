"""The mask maker's batched and per-row fillers, with an engine that stalls or fails on cue."""

import random
import threading
import time

import numpy as np
import pytest
from fake_engine import FAKE_EOS, FAKE_MODEL

from stretto.protocol.options import Sampling
from stretto.protocol.steps import NewRequest
from stretto.worker.grammar.fillers import ROWS_PER_THREAD, BatchedMaskFiller, MatcherInputs
from stretto.worker.grammar.masks import MaskMaker
from stretto.worker.host_tokens import HostTokenTable


class Counting:
    """A grammar for 1, 2, 3, ... that may stop after an even number."""

    def __init__(self, stalls_at=None, fails_at=None):
        self.stalls_at, self.fails_at, self.resume = stalls_at, fails_at, threading.Event()

    def matcher(self):
        return CountingMatcher(self)


class CountingMatcher:
    def __init__(self, grammar):
        self.grammar, self.last = grammar, 0

    def advance(self, token_ids):
        legal = token_ids == [*range(self.last + 1, self.last + 1 + len(token_ids))]
        self.last += len(token_ids)
        return legal

    def rollback(self, count):
        self.last -= count

    def error(self):
        return f"stuck at {self.last}"


class Engines:
    def filler(self, threads):
        return self

    def advance(self, matchers, token_ids):
        return [i for i, m in enumerate(matchers) if not m.advance([token_ids[i]])]

    def prepare(self, matchers, token_ids, out):
        return lambda: {*self.advance(matchers, token_ids), *self.fill(matchers, out)}

    def fill(self, matchers, out):
        for i, matcher in enumerate(matchers):
            if matcher.last == matcher.grammar.stalls_at:
                matcher.grammar.resume.wait()
            out[i] = [1 << matcher.last + 1 | (matcher.last % 2 == 0) << FAKE_EOS, 0]
        return [i for i, m in enumerate(matchers) if m.last == m.grammar.fails_at]


class Rows:
    def __init__(self, *grammars, output=()):
        self.host_tokens = HostTokenTable(8, 40)
        self.host_tokens.tokens[:] = 0
        self.maker = MaskMaker(Engines(), FAKE_MODEL, self.host_tokens, threads=2, pinned=False)
        self.outputs, self.failures = [list(output) for _ in grammars], {}
        for row, grammar in enumerate(grammars):
            token_ids = np.array([9, *output], np.int32)
            request = NewRequest(
                row=row,
                sequence_id=row,
                token_ids=token_ids,
                prompt_len=1,
                sampling=Sampling(max_tokens=30),
            )
            self.host_tokens.add([request])
            self.maker.update_rows([], [(request, grammar)])

    def run_until(self, lengths):
        """Row 7 runs beside them, unconstrained."""
        deadline = time.monotonic() + 60
        while rows := [
            r for r, n in lengths.items() if len(self.outputs[r]) < n and r not in self.failures
        ]:
            assert time.monotonic() < deadline
            others = [r for r in range(len(self.outputs)) if r not in {*lengths, *self.failures}]
            self.step([*rows, *others, 7])

    def step(self, rows):
        plan = self.maker.make(np.array(rows, np.int32))
        masks = plan.masks
        self.failures |= plan.failures
        assert (masks.index[-1], masks.late[-1], plan.satisfied[-1]) == (-1, False, True)
        for i, row in enumerate(rows[:-1]):
            if not masks.late[i]:
                assert plan.satisfied[i] == (len(self.outputs[row]) % 2 == 0)
                self.outputs[row].append(int(masks.bits[masks.index[i], 0]).bit_length() - 1)
                self.host_tokens.append(np.array([row]), np.array(self.outputs[row][-1:]), 0)


def count_to(n):
    return [*range(1, n + 1)]


@pytest.mark.parametrize("output", [[], [1, 2, 3]])
def test_each_row_follows_its_own_matcher_also_when_resumed(output):
    rows = Rows(*[Counting()] * 3, output=output)
    rows.run_until({0: 5, 1: 9, 2: 12})
    assert rows.outputs == [count_to(5), count_to(9), count_to(12)]


def test_a_stalled_mask_holds_up_only_its_own_row():
    stalling = Counting(stalls_at=3)
    rows = Rows(Counting(), stalling, Counting())
    try:
        rows.run_until({0: 20, 2: 20})
        assert rows.outputs == [count_to(20), count_to(3), count_to(20)]
    finally:
        stalling.resume.set()
    rows.run_until({0: 20, 1: 20, 2: 20})
    assert rows.outputs[1] == count_to(20) and not rows.failures


def test_a_matcher_that_gives_up_fails_only_its_own_row():
    rows = Rows(Counting(fails_at=2), Counting())
    rows.run_until({0: 6, 1: 6})
    assert rows.outputs == [count_to(2), count_to(6)]
    assert list(rows.failures) == [0] and "stuck at 2" in rows.failures[0].message


def test_threads_share_out_runs_and_their_drafts(monkeypatch):
    monkeypatch.setattr("stretto.worker.grammar.fillers.MASK_TIMEOUT", 60)
    rng, count = random.Random(0), 3 * ROWS_PER_THREAD + 5
    lasts = [rng.randrange(1, 20) for _ in range(count)]
    legal = [rng.randrange(4) for _ in range(count)]  # tokens of each draft, before a wrong one
    drafts = [[*range(n + 1, n + 1 + k), 29] for n, k in zip(lasts, legal, strict=True)]
    matchers = [Counting().matcher() for _ in range(count)]
    pending, broken = [count_to(last) for last in lasts], count - 2
    pending[broken] = [5]
    filler = BatchedMaskFiller(Engines(), 3, (6 * count, 2), pinned=False)
    failed, draft_masks = filler.fill(MatcherInputs(matchers, pending, drafts))
    filler.abandon()

    assert failed == [broken]
    lines = {(run, 0): run for run in range(count) if run != broken}
    lines |= {(run, depth): line for run, depth, line in draft_masks}
    allowed = {key: int(filler.lines[line, 0]).bit_length() - 1 for key, line in lines.items()}
    sound = [run for run in range(count) if run != broken]
    assert allowed == {(r, d): lasts[r] + 1 + d for r in sound for d in range(legal[r] + 1)}
    assert [matchers[run].last for run in sound] == [lasts[run] for run in sound]
