"""Authentication between hosts, and what the Ray launcher decides without a cluster."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from stretto.deploy.launchers import ray_launcher, ray_node
from stretto.deploy.launchers.ray_launcher import RayLauncher, split
from stretto.protocol.control import Network, Progress
from stretto.protocol.errors import StartError
from stretto.protocol.mailbox import Mailbox, encode, inbox_address, use_keys
from stretto.protocol.settings import Settings


@pytest.mark.parametrize("knows_the_public_key", [False, True])
def test_a_tcp_inbox_hears_only_those_with_the_secret_key(knows_the_public_key):
    public, secret = zmq.curve_keypair()
    use_keys(network := Network("127.0.0.1", secret.decode()))
    inbox, sender = (Mailbox(inbox_address(network, "", ""), Progress) for _ in range(2))
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        if knows_the_public_key:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = public
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            stranger.connect(inbox.address)
            with contextlib.suppress(zmq.Again):  # its handshake has been refused already
                stranger.send(bytes(16) + encode(Progress("stranger")), zmq.NOBLOCK)
            assert monitor.poll(20_000) and recv_monitor_message(monitor)
            stranger.disable_monitor()
    sender.send(inbox.address, Progress("member"))
    assert inbox.wait(20) and list(inbox.drain()) == [Progress("member")]
    inbox.close()
    sender.close()
    use_keys(None)


@pytest.mark.parametrize(
    ("ranks", "room", "shares"),
    [(4, [2, 8, 3], [4]), (8, [2, 4, 0, 3], [4, 3, 1]), (4, [1, 2], None), (1, [], None)],
)
def test_a_group_takes_as_few_nodes_as_it_can(ranks, room, shares):
    assert split(ranks, room) == shares


@pytest.mark.parametrize("address", ["local", "", "auto", "ray://127.0.0.1:10001", "127.0.0.1"])
def test_an_address_that_would_start_a_cluster_or_not_join_one_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delattr("ray.init")  # whatever goes wrong here, Ray must not start
    with pytest.raises(StartError, match="HOST:PORT"):
        RayLauncher(Settings(ray_address=address))


def launch_while_nodes_join(monkeypatch, joins, **settings):
    """`joins` has each node's resources by the second at which it joins. Returns the device."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)

    def nodes():
        return {second: node for second, node in joins.items() if second <= clock.now}

    def totals():
        return {
            kind: sum(node.get(kind, 0) for node in nodes().values()) for kind in ("CPU", "GPU")
        }

    monkeypatch.setattr(ray_launcher, "time", clock)
    monkeypatch.setattr(ray_launcher, "_join", lambda address: None)
    monkeypatch.setattr(ray_launcher, "free_resources_by_node", nodes)
    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    ray = SimpleNamespace(util=util, cluster_resources=totals, nodes=list)
    monkeypatch.setattr(ray_launcher, "ray", ray)
    return RayLauncher(Settings(ray_address="auto", **settings))._device


CPUS, GPUS = {"CPU": 8}, {"CPU": 8, "GPU": 1}


@pytest.mark.parametrize(
    ("joins", "device"),
    [
        ({0: {}, 200: GPUS, 205: GPUS}, "cuda"),
        ({0: CPUS, 8: GPUS, 16: GPUS}, "cuda"),
        ({0: CPUS}, "cpu"),
    ],
)
def test_auto_waits_for_gpus_that_join_late(monkeypatch, caplog, joins, device):
    assert launch_while_nodes_join(monkeypatch, joins, data_parallel_size=2) == device
    assert ("SERVING ON CPUS" in caplog.text) == (device == "cpu")


@pytest.mark.parametrize("joins", [{0: {}}, {0: GPUS, 60: GPUS}])
def test_a_cluster_that_stays_too_small_is_refused(monkeypatch, joins):
    with pytest.raises(StartError, match="needs 2 GPUs"):
        launch_while_nodes_join(monkeypatch, joins, data_parallel_size=2, device="cuda")


def test_a_node_gives_its_workers_the_gpus_that_ray_assigned(monkeypatch):
    """Under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, Ray leaves all of them visible."""
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    monkeypatch.setattr(ray_node, "ray", SimpleNamespace(util=util, get_gpu_ids=lambda: ["6", "7"]))
    ray_node.NodeActor("", None)._prepare_environment()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,7"
