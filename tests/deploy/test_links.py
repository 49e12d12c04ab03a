"""Authentication between hosts, and what the Ray launcher decides without a cluster."""

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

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
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger = 0
        if knows_the_public_key:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = public
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            stranger.connect(inbox.address)
            stranger.send(encode(Progress("stranger")), zmq.NOBLOCK)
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
