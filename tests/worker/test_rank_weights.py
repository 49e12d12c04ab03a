"""A rank's loads and rollbacks, and the scheduler's watch over them."""

from types import SimpleNamespace

import pytest
import torch
from fake_engine import engine_config
from safetensors.torch import save_file

from stretto.protocol.control import Directory, EngineInfo, Peer, Weights
from stretto.protocol.errors import Fault
from stretto.protocol.weights import LoadProgress, LoadWeights, WeightsLoaded
from stretto.scheduler import workers
from stretto.worker.loading.loader import DUMMY_MATRIX, Source, WeightLoader
from stretto.worker.weight_updates import RankWeights


class Replica:
    """Two ranks with one tensor each, and their scheduler's `Workers`. It is also its mailbox."""

    def __init__(self, folder):
        self.old, self.new = (Weights(str(folder / name), name, i) for i, name in enumerate("ab"))
        for value, name in enumerate("ab"):
            (folder / name).mkdir()
            save_file({"w": torch.full((4,), float(value))}, folder / name / "model.safetensors")
        self.orders, self.told, self.values, self.ranks = [], [], torch.zeros(2, 4), []
        self.received = []
        settings, model = engine_config(), SimpleNamespace(folder=self.old.folder)
        shared = {"weights": self.old, "settings": settings, "model": model, "supervisor": ""}
        self.process_config = SimpleNamespace(id=9, replica=0, **shared)
        for rank in range(2):
            loader = WeightLoader([], {})
            loader.add(Source("w", (4,), (slice(None),), self.values[rank], DUMMY_MATRIX))
            self.ranks.append(RankWeights(SimpleNamespace(id=rank, **shared), loader, self.receive))
        self.peers = tuple(Peer("worker", 0, rank, "", 0, str(rank), rank) for rank in range(2))
        self.info = EngineInfo(settings, frozenset(), ())
        self.workers = workers.Workers(self, self.directory())

    def directory(self, *state):
        return Directory(self.peers, self.info, "", self.old, *state)

    def send(self, address, message):
        self.orders.append(message)

    def tell_supervisor(self, message):
        self.told.append(message)

    def receive(self, message):
        self.received.append(message)
        is_progress = isinstance(message, LoadProgress)
        (self.workers.note_progress if is_progress else self.workers.note_loaded)(message)


@pytest.fixture
def replica(tmp_path):
    replica = Replica(tmp_path)
    replica.workers.load(replica.directory("loading", replica.new))
    assert replica.orders == [LoadWeights(replica.new)] * 2
    return replica


def fail_on_the_second_rank(replica, tmp_path):
    replica.ranks[0].load(replica.new)
    (tmp_path / "b/model.safetensors").unlink()
    replica.ranks[1].load(replica.new)
    assert replica.values[:, 0].tolist() == [1, 0] and replica.workers.weights is None
    assert "can't read" in replica.told[0].problem
    replica.workers.load(replica.directory("loading", replica.new))
    assert len(replica.orders) == 2  # it waits for the supervisor
    replica.workers.load(replica.directory())
    assert replica.orders[2:] == [LoadWeights(replica.old)] * 2


def test_a_load_that_fails_on_one_rank_is_undone_on_the_other(replica, tmp_path):
    fail_on_the_second_rank(replica, tmp_path)
    replica.ranks[0].load(replica.old)
    (tmp_path / "a/model.safetensors").unlink()  # the untouched rank doesn't need it
    replica.ranks[1].load(replica.old)
    assert not replica.values.any() and replica.workers.weights == replica.old
    assert replica.told[1] == WeightsLoaded(9, 0)


def test_a_replica_that_cannot_go_back_ends(replica, tmp_path):
    fail_on_the_second_rank(replica, tmp_path)
    (tmp_path / "a/model.safetensors").unlink()
    for rank in replica.ranks:
        rank.load(replica.old)
    with pytest.raises(Fault, match="current weights"):
        replica.workers.load(replica.directory())


def test_each_rank_is_watched_and_a_large_tensor_gets_more_time(replica, monkeypatch):
    start = replica.workers.next_deadline() - 15
    clock = SimpleNamespace(now=start, monotonic=lambda: clock.now)
    monkeypatch.setattr(workers, "time", clock)
    replica.ranks[0].load(replica.new)
    assert replica.received == [LoadProgress(0, 16), WeightsLoaded(0, 1)]
    for _ in range(3):
        replica.receive(LoadProgress(1, 10**9))
        clock.now += 114
        replica.workers.check_deadline()
    replica.receive(LoadProgress(1, 4))
    clock.now += 16
    with pytest.raises(Fault, match="watchdog"):
        replica.workers.check_deadline()
