"""The mask maker's batched and per-row fillers, with an engine that stalls or fails on cue."""

import random
import threading
import time

import numpy as np
import pytest
from fake_engine import FAKE_EOS, FAKE_MODEL

from stretto.protocol.errors import Fault
from stretto.protocol.options import Sampling
from stretto.protocol.steps import NewRequest
from stretto.worker.grammar import fillers, masks
from stretto.worker.grammar.fillers import ROWS_PER_THREAD, BatchedMaskFiller, MatcherInputs
from stretto.worker.grammar.masks import MaskMaker
from stretto.worker.host_tokens import HostTokenTable


class Counting:
    """A grammar for 1, 2, 3, ... that may stop after an even number."""

    def __init__(self, stalls_at=None, fails_at=None, raises_at=None):
        self.stalls_at, self.fails_at, self.raises_at = stalls_at, fails_at, raises_at
        self.resume, self.matchers, self.stalls = threading.Event(), 0, 0

    def matcher(self):
        self.matchers += 1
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
                matcher.grammar.stalls += 1
                matcher.grammar.resume.wait()
            if matcher.last == matcher.grammar.raises_at:
                raise TypeError("a bug")
            out[i] = [1 << matcher.last + 1 | (matcher.last % 2 == 0) << FAKE_EOS, 0]
        return [i for i, m in enumerate(matchers) if m.last == m.grammar.fails_at]


class Rows:
    def __init__(self, *grammars, output=(), timeout=1e6):
        self.host_tokens, self.reported = HostTokenTable(8, 40), []
        self.host_tokens.tokens[:] = 0
        self.maker = MaskMaker(
            Engines(), FAKE_MODEL, self.host_tokens, 2, False, timeout, self.reported.append
        )
        self.outputs, self.failures = [[] for _ in grammars], {}
        for row, grammar in enumerate(grammars):
            self.add(row, grammar, output)

    def add(self, row, grammar, output=()):
        """In place of the row's last request."""
        self.outputs[row] = list(output)
        self.failures.pop(row, None)
        request = NewRequest(
            row=row,
            sequence_id=100 + row,
            token_ids=np.array([9, *output], np.int32),
            prompt_len=1,
            sampling=Sampling(max_tokens=30),
        )
        self.host_tokens.add([request])
        self.maker.update_rows([row], [(request, grammar)])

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
        made = plan.masks
        self.failures |= plan.failures
        assert (made.index[-1], made.late[-1], plan.satisfied[-1]) == (-1, False, True)
        for i, row in enumerate(rows[:-1]):
            if not made.late[i]:
                assert plan.satisfied[i] == (len(self.outputs[row]) % 2 == 0)
                self.outputs[row].append(int(made.bits[made.index[i], 0]).bit_length() - 1)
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


def test_a_pause_costs_only_the_late_threads_rows_a_step_and_no_replay(monkeypatch, caplog):
    monkeypatch.setattr(fillers, "MASK_TIMEOUT", 1)
    monkeypatch.setattr(fillers, "ROWS_PER_THREAD", 2)
    monkeypatch.setattr(masks, "_RECLAIM_SECONDS", 60)
    pausing, others = Counting(stalls_at=3), Counting()
    rows = Rows(pausing, others, others, others)
    try:
        rows.run_until({2: 8, 3: 8})
        assert rows.outputs == [count_to(3), count_to(3), count_to(8), count_to(8)]
    finally:
        pausing.resume.set()
    rows.run_until({0: 12, 1: 12})
    assert rows.outputs[:2] == [count_to(12)] * 2 and not rows.failures
    assert (pausing.matchers, others.matchers) == (1, 3)
    assert caplog.records[0].fields == {"recovery": "late_masks", "rows": 2, "of": 4}


def test_an_exception_is_logged_and_is_our_fault(caplog):
    rows = Rows(Counting(raises_at=2), Counting())
    rows.run_until({0: 6, 1: 6})
    assert rows.outputs == [count_to(2), count_to(6)] and rows.failures[0].status == 500
    assert "TypeError: a bug" in caplog.text


def test_a_mask_that_never_ends_holds_few_threads_and_is_held_against_its_grammar():
    endless = Counting(stalls_at=0)
    rows = Rows(*[endless] * 5, Counting(), timeout=0.2)
    try:
        for _ in range(5):
            rows.run_until(dict.fromkeys(range(5), 1))
            assert [rows.failures[row].status for row in range(5)] == [400] * 5
            assert {each.sequence_id for each in rows.reported if each.stuck} == {*range(100, 105)}
            rows.reported.clear()
            for row in range(6):
                rows.add(row, endless if row < 5 else Counting())
        assert endless.stalls <= 3  # the batch's thread, and two for single rows
    finally:
        endless.resume.set()


def test_too_many_stuck_threads_end_the_worker(monkeypatch):
    monkeypatch.setattr(masks, "_STUCK_PER_THREAD", 1)
    grammars = [Counting(stalls_at=0) for _ in range(3)]
    rows = Rows(Counting(), timeout=0.1)
    try:
        with pytest.raises(Fault, match="stuck"):
            for grammar in grammars:
                rows.add(0, grammar)
                rows.run_until({0: 1})
    finally:
        for grammar in grammars:
            grammar.resume.set()


def test_a_pause_of_the_process_does_not_count_against_a_mask():
    pausing = Counting(stalls_at=0)
    rows = Rows(pausing, timeout=0.5)
    try:
        while pausing.stalls < 2:  # until it runs on its own, where it is timed
            rows.step([0, 7])
            time.sleep(0.01)
        time.sleep(0.6)
        rows.step([0, 7])
    finally:
        pausing.resume.set()
    rows.run_until({0: 3})
    assert rows.outputs == [count_to(3)]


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
