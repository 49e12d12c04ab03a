"""The admission consensus, over gloo, among the scheduler's thread and three real processes."""

import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from stretto.protocol.collectives import join_gloo
from stretto.protocol.consensus import Status
from stretto.protocol.grammars import Compile, GrammarSource, Verdicts
from stretto.protocol.mailbox import Mailbox
from stretto.scheduler.admission import rounds

RANKS = 3
RANK_SCRIPT = Path(__file__).parents[1] / "support" / "consensus_rank.py"


class Replica:
    def __init__(self, folder):
        self.folder, self.ids, self.own_rounds = Path(folder), itertools.count(), []
        self.ranks = [
            subprocess.Popen(
                [sys.executable, RANK_SCRIPT, folder, str(rank), str(RANKS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(RANKS)
        ]
        place = SimpleNamespace(rendezvous=f"{folder}/replica")
        group = join_gloo(place, "admission", RANKS, RANKS + 1)
        self.mailbox = Mailbox(f"ipc://{folder}/scheduler", Verdicts)
        addresses = [f"ipc://{folder}/{rank}" for rank in range(RANKS)]
        self.rounds = rounds.Rounds(group, addresses, self.mailbox.address)

    def propose(self, cues, seconds=100):
        order = Compile(next(self.ids), GrammarSource("llguidance", json.dumps(cues)))
        self.rounds.propose(order, seconds)
        return order.grammar_id

    def verdicts(self):
        assert self.mailbox.wait(60)
        return self.mailbox.receive().by_grammar

    def holders(self, grammar_id):
        """Checks that every rank saw the scheduler's verdicts, round by round."""
        held = []
        # A rank acts on a verdict after it has told us, but before it joins another round.
        barrier = self.propose({})
        assert self.verdicts() == {barrier: Status.READY}
        for rank in self.ranks:
            assert [json.loads(rank.stdout.readline()) for _ in self.own_rounds] == self.own_rounds
        self.own_rounds.clear()
        for rank in self.ranks:
            print(grammar_id, file=rank.stdin, flush=True)
            held.append(json.loads(rank.stdout.readline())["holds"])
        return sum(held)


@pytest.fixture(scope="module")
def replica():
    def agree_and_note(group, number, statuses, agree=rounds.agree):
        verdicts = agree(group, number, statuses)
        replica.own_rounds.append([number, verdicts])
        return verdicts

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "agree", agree_and_note)
        replica = Replica(folder)
        yield replica
        for rank in replica.ranks:
            rank.kill()
            rank.communicate()


def test_a_slow_rank_holds_back_its_grammar_and_no_other(replica):
    slow, quick = replica.propose({1: "go"}), replica.propose({})
    assert replica.verdicts() == {quick: Status.READY}
    assert not replica.mailbox.wait(0.3)
    (replica.folder / "go").touch()
    assert replica.verdicts() == {slow: Status.READY}
    assert replica.holders(slow) == replica.holders(quick) == RANKS


def test_a_failure_on_one_rank_is_a_failure_on_all(replica):
    failing = replica.propose({0: "later", 2: "fail"})
    assert replica.verdicts() == {failing: Status.FAILED}
    (replica.folder / "later").touch()
    assert replica.holders(failing) == 0


def test_finishing_after_the_deadline_changes_nothing(replica):
    late = replica.propose({2: "after"}, seconds=0.2)
    assert replica.verdicts() == {late: Status.EXPIRED}
    (replica.folder / "after").touch()
    assert replica.holders(late) == 0


def test_no_time_passes_while_a_rank_is_paused(replica):
    replica.ranks[0].send_signal(signal.SIGSTOP)
    paused = replica.propose({}, seconds=1)
    time.sleep(1.2)
    replica.ranks[0].send_signal(signal.SIGCONT)
    assert replica.verdicts() == {paused: Status.READY}
    assert replica.holders(paused) == RANKS


@pytest.mark.parametrize("finish", [0.02 + 0.004 * step for step in range(10)])
def test_a_race_with_the_deadline_ends_alike_everywhere(replica, finish):
    racing = replica.propose({1: str(finish)}, seconds=0.04)
    time.sleep(finish)
    (replica.folder / str(finish)).touch()
    verdict = replica.verdicts()[racing]
    assert replica.holders(racing) == {Status.READY: RANKS, Status.EXPIRED: 0}[verdict]


def test_no_round_runs_when_nothing_is_pending(replica):
    time.sleep(0.3)
    assert not replica.own_rounds
