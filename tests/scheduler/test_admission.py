"""The grammar cache and the compiler pool, on a fake clock."""

import pytest
from fake_engine import engine_config

from stretto.protocol.consensus import Status
from stretto.protocol.errors import Failure
from stretto.protocol.grammars import CompilerResult, GrammarSource, ReplaceCompiler, Verdicts
from stretto.protocol.metrics import Meter
from stretto.protocol.options import Constraint
from stretto.scheduler.admission import grammars, negative_cache
from stretto.scheduler.admission.compilers import CompilerPool
from stretto.scheduler.admission.grammars import Claim, GrammarCache


class Rig:
    def __init__(self):
        self.now, self.sent, self.proposed, self.evicted = 0.0, [], [], []
        self.pool = CompilerPool(
            10, lambda *sent: self.sent.append(sent), "me", "boss", lambda: self.now
        )
        self.cache = GrammarCache(
            engine_config(),
            self.pool,
            lambda *p: self.proposed.append(p),
            self.evicted.append,
            Meter(0),
            lambda: self.now,
        )
        self.compiler = "0"
        self.pool.meet([self.compiler])

    def ask(self, regex):
        outcomes = []
        claim = Claim(outcomes.append)
        self.cache.claim(Constraint("regex", regex), claim)
        return claim, outcomes

    def wait(self, seconds):
        self.now += seconds
        self.pool.expire()

    def replace_compiler(self):
        self.compiler += "'"
        self.pool.meet([self.compiler])

    def compile(self, verdict=Status.READY, size=0):
        self.pool.receive(
            CompilerResult(self.compiler, grammar_source=GrammarSource("llguidance", ""), size=size)
        )
        self.cache.decide(Verdicts({self.proposed[-1][0].grammar_id: verdict}))


@pytest.fixture
def rig():
    return Rig()


def test_waiters_share_one_compile_which_outlives_them(rig):
    (first, gave_up), (_, waited) = rig.ask("a"), rig.ask("a")
    rig.cache.release(first)
    rig.cache.release(rig.ask("b")[0])
    rig.compile()
    rig.compile()
    assert not gave_up and waited[0].ready
    assert rig.ask("a")[1] == waited and rig.ask("b")[1][0].ready
    assert len(rig.sent) == 2


def test_the_wait_and_the_compile_have_a_clock_each(rig):
    rig.ask("first")
    (_, second), (_, third) = rig.ask("second"), rig.ask("third")
    rig.wait(9)
    rig.compile()
    rig.wait(9)
    assert third[0].status == 503 and not second
    rig.compile()
    assert second[0].ready
    assert rig.proposed[-1][1] == 19  # the ranks get what is left of the compile's time
    assert not rig.ask("third")[1]  # it is tried, not refused


def test_timeouts_are_remembered_and_counted_per_compile(rig):
    waiters = [rig.ask("slow")[1] for _ in range(3)]
    rig.wait(10)
    assert [outcomes[0].status for outcomes in waiters] == [400] * 3
    assert rig.sent[-1] == ("boss", ReplaceCompiler("0"))
    rig.pool.receive(
        CompilerResult("0", grammar_source=GrammarSource("llguidance", ""))
    )  # too late
    rig.replace_compiler()
    rig.wait(9)
    assert rig.ask("slow")[1] == waiters[0] and not rig.proposed
    rig.wait(1)
    _, retried = rig.ask("slow")
    assert not retried
    rig.compile(Status.EXPIRED)
    rig.wait(1e6)
    assert "stays refused" in rig.ask("slow")[1][0].message
    rig.cache.flush()
    assert not rig.ask("slow")[1]


def test_a_crash_is_held_against_the_grammar_only_the_second_time(rig):
    _, innocent = rig.ask("a")
    rig.replace_compiler()
    rig.compile()
    assert innocent[0].ready
    _, guilty = rig.ask("b")
    rig.replace_compiler()
    rig.replace_compiler()
    assert "crashes" in guilty[0].message and rig.ask("b")[1] == guilty


def test_the_caches_are_bounded_and_spare_what_is_in_use(rig, monkeypatch):
    monkeypatch.setattr(grammars, "UNUSED_CAPACITY", 2)
    monkeypatch.setattr(negative_cache, "_CAPACITY", 2)
    for regex in "abcd":
        claim, _ = rig.ask(regex)
        rig.compile()
        if regex != "a":
            rig.cache.release(claim)
    assert rig.evicted == [1]
    rig.cache.flush()
    assert rig.evicted == [1, 2, 3]
    for regex in "([{":
        rig.ask(regex)
        rig.pool.receive(CompilerResult(rig.compiler, Failure(400, regex)))
    assert [rig.ask(regex)[1] for regex in "(["] == [[], [Failure(400, "[")]]


def test_large_grammars_are_evicted_by_their_bytes(rig):
    third = grammars.UNUSED_BYTES // 3
    held, _ = rig.ask("held")
    rig.compile(size=third)
    for regex in "abc":
        claim, _ = rig.ask(regex)
        rig.compile(size=third)
        rig.cache.release(claim)
    for _ in range(5):  # a grammar that comes and goes counts once
        rig.cache.release(rig.ask("a")[0])
    assert not rig.evicted
    rig.cache.release(held)
    assert rig.evicted == [2]


def test_a_grammar_released_as_it_is_admitted_counts_once(rig):
    """That is how /grammar/compile claims it."""
    claim = Claim(lambda _: rig.cache.release(claim))
    rig.cache.claim(Constraint("regex", "a"), claim)
    rig.compile(size=grammars.UNUSED_BYTES)
    assert not rig.evicted
