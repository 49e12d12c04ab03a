"""What the state machine of pauses does about full GPUs, starts and weight updates."""

from types import SimpleNamespace

import pytest

from stretto.deploy.serving import serve
from stretto.deploy.supervision.pauses import Pauses
from stretto.protocol.control import Directory, Peer
from stretto.protocol.errors import StartError
from stretto.protocol.metrics import Meter
from stretto.protocol.pauses import (
    ALL_MEMORY,
    PauseConfirmed,
    PauseServer,
    ResumeServer,
    SleepServer,
    WakeServer,
)
from stretto.protocol.settings import Settings

FRONT, FIRST, SECOND = 1, 2, 3
ROLES = {FRONT: "front", FIRST: "scheduler", SECOND: "scheduler"}
PEERS = tuple(Peer(role, 0, 0, "", 0, str(i), i) for i, role in ROLES.items())


class Rig:
    def __init__(self):
        self.answers, self.updating, self.starting = {}, False, False
        self.pauses = Pauses(Meter(None), lambda _, a: self.answers.update({a.call_id: a.failure}))

    def tend(self, *messages):
        for message in messages:
            self.pauses.handle(message)
        self.pauses.tend(Directory(PEERS, SimpleNamespace(), ""), self.updating, self.starting)
        return self.pauses.pause

    def confirm(self, *senders, problem=None):
        for sender in senders:
            self.tend(PauseConfirmed(sender, self.pauses.pause.serial, problem))
        return self.pauses.pause


@pytest.fixture
def asleep():
    rig = Rig()
    assert rig.tend(SleepServer("", 0, "keep", ALL_MEMORY)).released == ()  # fronts go first
    rig.starting = True
    assert rig.confirm(FRONT, FIRST, SECOND).released == ALL_MEMORY and not rig.answers
    rig.starting = False
    assert rig.tend() and rig.answers == {0: None}
    return rig


def test_if_one_replica_has_no_room_to_wake_all_sleep_on(asleep):
    assert asleep.tend(WakeServer("", 1, None)).released == ()
    asleep.confirm(FIRST)
    assert asleep.confirm(SECOND, problem="no room").released == ALL_MEMORY
    asleep.confirm(FIRST, SECOND)
    assert (asleep.answers[1].status, asleep.answers[1].message[-7:]) == (409, "no room")
    asleep.tend(WakeServer("", 2, None))
    assert asleep.confirm(FIRST, SECOND) is None and asleep.answers[2] is None


def test_a_pause_outlasts_a_wake_and_its_resume_waits_for_an_update(asleep):
    assert asleep.tend(PauseServer("", 1, "keep", False), WakeServer("", 2, None))
    asleep.confirm(FRONT, FIRST, SECOND, FIRST, SECOND)
    asleep.updating = True
    assert asleep.tend(ResumeServer("", 3)).stopped and [*asleep.answers] == [0, 1, 2]
    asleep.updating = False
    assert asleep.tend() is None and asleep.answers[3] is None


def test_a_later_pause_cuts_a_wait_short_and_answers_both():
    rig = Rig()
    stale = rig.tend(PauseServer("", 0, "wait", True))
    assert rig.tend(PauseServer("", 1, "abort", True)).aborts == stale.aborts + 1
    assert not rig.tend(PauseConfirmed(FRONT, stale.serial)).stopped
    assert rig.confirm(FRONT, FIRST, SECOND).stopped and rig.answers == {0: None, 1: None}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"allow_weight_transfer": True, "ray_address": "auto"}, "with --ray-address"),
        ({"allow_weight_transfer": True, "weight_transfer_dir": __file__}, "not a writable folder"),
        ({"trainer_vllm_version": "0.35"}, "need --allow-weight-transfer"),
    ],
)
def test_flags_that_cannot_be_kept_stop_the_start(settings, complaint, monkeypatch):
    monkeypatch.setattr("stretto.deploy.serving.configure", lambda _: None)
    with pytest.raises(StartError, match=complaint):
        serve(Settings(**settings), print)
