"""The grammar cache and the compiler pool, on a fake clock."""

import pytest
from fake_engine import engine_config

from stretto.deploy.monitoring.exposition import Totals
from stretto.protocol.consensus import Status
from stretto.protocol.errors import Failure, Fault
from stretto.protocol.grammars import (
    CompilerCrashed,
    CompilerResult,
    CompilerStarted,
    CompilerUsage,
    GrammarSource,
    MeasureCompiler,
    ReplaceCompiler,
    TryGrammar,
    Verdicts,
)
from stretto.protocol.metrics import Meter
from stretto.protocol.options import Constraint
from stretto.scheduler.admission import grammars, negative_cache
from stretto.scheduler.admission.compilers import CompilerPool
from stretto.scheduler.admission.grammars import Claim, GrammarCache


class Rig:
    def __init__(self):
        self.now, self.sent, self.proposed, self.evicted = 0.0, [], [], []
        self.meter = Meter(0)
        self.pool = CompilerPool(
            10, lambda *sent: self.sent.append(sent), "me", "boss", lambda: self.now
        )
        self.cache = GrammarCache(
            engine_config(),
            self.pool,
            lambda *p: self.proposed.append(p),
            self.evicted.append,
            self.meter,
            lambda: self.now,
        )
        self.compiler, self.cpu = "0", 0.0
        self.pool.meet([self.compiler])

    def ask(self, regex, owed=False):
        outcomes = []
        claim = Claim(outcomes.append, owed)
        self.cache.claim(Constraint("regex", regex), claim)
        return claim, outcomes

    def wait(self, seconds):
        self.now += seconds
        self.pool.expire()

    def start(self):
        self.cpu = 100.0  # what it has used before is not this task's
        self.pool.receive(CompilerStarted(self.compiler, self.cpu))

    def work(self, seconds, cpu):
        """The supervisor answers if it is asked."""
        self.cpu += cpu
        self.wait(seconds)
        if self.sent[-1] == ("boss", MeasureCompiler(self.compiler, "me")):
            self.pool.receive(CompilerUsage(self.compiler, self.cpu))

    def replace_compiler(self, crashed=False):
        if crashed:
            self.pool.receive(CompilerCrashed(self.compiler))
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


def test_a_grammar_waits_for_as_long_as_the_queue_moves(rig):
    waiters = [rig.ask(str(number))[1] for number in range(32)]
    for _ in waiters:
        rig.wait(9)
        rig.compile()
    assert all(outcomes[0].ready for outcomes in waiters)


def test_a_blocked_queue_refuses_new_requests_but_not_resumed_ones(rig):
    rig.ask("first")
    (_, new), (_, resumed) = rig.ask("new"), rig.ask("resumed", owed=True)
    rig.cache.release(rig.ask("abandoned", owed=True)[0])
    rig.wait(11)
    assert new[0].status == 503 and not resumed
    rig.compile()
    rig.compile()
    assert resumed[0].ready and not rig.cache.busy
    assert not rig.ask("new")[1]  # it is tried, not refused


def test_no_grammar_is_refused_while_all_compilers_restart(rig):
    rig.pool.meet([])
    waiters = [rig.ask(regex)[1] for regex in "ab"]
    rig.wait(100)
    rig.replace_compiler()
    rig.wait(1)
    rig.compile()
    rig.compile()
    assert all(outcomes[0].ready for outcomes in waiters)


def test_timeouts_are_remembered_and_counted_per_compile(rig):
    waiters = [rig.ask("slow")[1] for _ in range(3)]
    rig.start()
    rig.work(10, cpu=9.9)
    assert [outcomes[0].status for outcomes in waiters] == [400] * 3
    assert rig.sent[-1] == ("boss", ReplaceCompiler("0", "is past its deadline"))
    rig.pool.receive(CompilerResult("0", grammar_source=GrammarSource("llguidance", "")))
    rig.replace_compiler()
    rig.wait(9)
    assert rig.ask("slow")[1] == waiters[0] and not rig.proposed
    rig.wait(1)
    _, retried = rig.ask("slow")
    rig.start()
    rig.work(9, cpu=72)  # on eight threads
    assert not retried
    rig.work(1, cpu=8)
    rig.wait(1e6)
    assert "stays refused" in rig.ask("slow")[1][0].message
    rig.cache.flush()
    assert not rig.ask("slow")[1]


@pytest.mark.parametrize(("owed", "seconds"), [(False, 40), (True, 80)])
def test_on_a_busy_host_only_cpu_time_counts(rig, owed, seconds):
    _, outcomes = rig.ask("a", owed)
    rig.start()
    for _ in range(seconds // 10):
        assert not outcomes
        rig.work(10, cpu=2.5)
    assert outcomes[0].status == 400


@pytest.mark.parametrize("started", [False, True])
def test_a_frozen_compiler_is_replaced_and_its_grammar_is_not_blamed(rig, started):
    _, outcomes = rig.ask("a")
    if started:
        rig.start()
        rig.work(10, cpu=0.1)
    rig.work(10, cpu=0)
    assert rig.sent[-1] == ("boss", ReplaceCompiler("0", "does not answer"))
    rig.replace_compiler()
    assert isinstance(rig.sent[-1][1], TryGrammar)
    rig.compile()
    assert outcomes[0].ready


def test_a_crash_is_held_against_the_grammar_only_the_second_time(rig):
    _, innocent = rig.ask("a")
    rig.replace_compiler(crashed=True)
    rig.compile()
    assert innocent[0].ready
    _, guilty = rig.ask("b")
    rig.replace_compiler(crashed=True)
    rig.replace_compiler(crashed=True)
    assert "crashes" in guilty[0].message and rig.ask("b")[1] == guilty


def test_kills_are_never_held_against_the_grammar_but_retries_end(rig):
    _, outcomes = rig.ask("a")
    for _ in range(8):  # all compilers were killed at once, and we hear of them one by one
        rig.replace_compiler()
    for _ in range(3):
        assert not outcomes
        rig.start()
        rig.replace_compiler()
    assert outcomes[0].status == 503 and not rig.ask("a")[1]


def test_a_rank_that_hangs_in_a_compile_ends_the_replica(rig):
    _, outcomes = rig.ask("a")
    with pytest.raises(Fault):
        rig.compile(Status.EXPIRED)
    assert not outcomes


def test_a_stuck_mask_counts_as_one_timeout_however_many_meet_it(rig):
    _, outcomes = rig.ask("a")
    rig.compile()
    for outlook in ("refused for 10 s", "stays refused"):
        rig.wait(10)
        for _ in range(3):
            rig.cache.note_stuck_mask(outcomes[0])
        assert outlook in rig.ask("a")[1][0].message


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


def test_sglangs_grammar_total_counts_every_request_so_hits_never_exceed_it(rig):
    rig.ask("a")
    rig.compile()
    for _ in range(5):
        rig.ask("a")
    totals = Totals(settings := engine_config(metrics_compat="sglang"))
    totals.add(rig.meter.take())
    lines = totals.render(settings).decode().splitlines()
    values = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
    assert values["sglang:num_grammar_total"] == "6.0"
    assert values["sglang:num_grammar_cache_hit_total"] == "5.0"
