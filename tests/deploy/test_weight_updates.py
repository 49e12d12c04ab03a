"""What the state machine of weight updates does about crashes and hangs."""

import threading
from types import SimpleNamespace

import pytest
from fake_engine import FAKE_MODEL
from http_calls import wait_until

from stretto.deploy.supervision.weight_updates import WeightUpdates
from stretto.protocol.control import Directory, Peer
from stretto.protocol.metrics import Meter
from stretto.protocol.settings import Settings
from stretto.protocol.weights import Drained, UpdateWeights, WeightsChecked, WeightsLoaded

WORKER, SCHEDULER, FRONT = 1, 2, 3


class Rig:
    def __init__(self, read=lambda folder: folder, **settings):
        self.sent = []
        self.updates = WeightUpdates(
            Settings(**settings), FAKE_MODEL, Meter(None), lambda *sent: self.sent.append(sent)
        )
        self.updates._check_folder = read
        self.roles = {WORKER: "worker", SCHEDULER: "scheduler", FRONT: "front"}
        self.updates.handle(UpdateWeights("caller", 0, "folder", "new"))

    def tend(self, *messages):
        for message in messages:
            self.updates.handle(message)
        peers = tuple(Peer(role, 0, 0, "", 0, str(i), i) for i, role in self.roles.items())
        self.updates.tend(Directory(peers, SimpleNamespace(), ""))
        return self.updates.state[0]

    def answers(self):
        return [message for address, message in self.sent if address == "caller"]


@pytest.fixture
def loading():
    rig = Rig()
    wait_until(lambda: rig.tend() and rig.sent)
    assert rig.tend(WeightsChecked(WORKER, 1, None)) == "draining"
    for _ in range(3):  # the new weights can't be the cause of these
        rig.updates.note_crash(0)
    assert rig.tend(Drained(FRONT, 0)) == "draining"
    assert rig.tend(Drained(FRONT, 1)) == "loading"
    return rig


def test_a_replica_that_dies_in_its_load_restarts_with_the_old_weights_and_tries_again(loading):
    loading.updates.note_crash(0)
    del loading.roles[SCHEDULER]
    assert loading.tend() == "loading" and loading.updates.current.version == "default"
    loading.roles[4] = "scheduler"
    assert loading.tend(WeightsLoaded(4, 1)) == "serving"
    assert loading.answers()[0].version == loading.updates.current.version == "new"


def test_weights_that_keep_crashing_a_replica_are_rolled_back(loading, caplog):
    for _ in range(2):
        loading.updates.note_crash(0)
    assert loading.tend() == "serving" and loading.updates.current.version == "default"
    assert loading.answers()[0].failure.status == 503
    assert caplog.records[0].fields == {"recovery": "weight_rollback"}


def test_a_folder_that_hangs_fails_its_update_and_not_the_supervisor():
    thawed = threading.Event()
    rig = Rig(lambda folder: thawed.wait(), restart_timeout=0.05)
    wait_until(lambda: rig.tend() and rig.answers())
    thawed.set()
    assert rig.answers()[0].failure.status == 503
