"""A TCP link through a relay that swallows bytes and resets connections, as a firewall may."""

import contextlib
import random
import select
import socket
import struct
import threading

import pytest
import zmq
from http_calls import wait_until

from stretto.protocol.control import Network, Progress
from stretto.protocol.mailbox import Mailbox, inbox_address, use_keys


class Relay:
    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.swallow = None  # if set, so many more bytes vanish, and then the connection is reset
        self.target = ("127.0.0.1", int(target.rpartition(":")[2]))
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        with contextlib.suppress(OSError):
            while True:
                with (
                    self.listener.accept()[0] as near,
                    socket.create_connection(self.target) as far,
                ):
                    for end in (near, far):
                        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.forward(near, far)

    def forward(self, near, far):
        while data := (source := select.select([near, far], [], [])[0][0]).recv(4096):
            if source is far or self.swallow is None:
                (near if source is far else far).sendall(data)
            elif (left := self.swallow - len(data)) > 0:
                self.swallow = left
            else:
                self.swallow = None
                return


@pytest.fixture
def link():
    use_keys(network := Network("127.0.0.1", zmq.curve_keypair()[1].decode()))
    inbox, sender = (Mailbox(inbox_address(network, "", ""), Progress) for _ in range(2))
    relay = Relay(inbox.address)

    def deliver(texts, swallow=None):
        relay.swallow, received = swallow, []
        for text in texts:
            sender.send(relay.address, Progress(text))
        while len(received) < len(texts):
            assert inbox.wait(30), "a message was lost"
            received += [message.text for message in inbox.drain()]
        assert received == texts and relay.swallow is None

    deliver(["connected"])
    yield deliver, sender._outboxes[relay.address]
    sender.close()
    inbox.close()
    relay.listener.close()
    use_keys(None)


def test_the_last_message_is_sent_again_and_the_reset_is_logged(link, caplog):
    deliver, _ = link
    deliver(["lost at first"], swallow=1)
    wait_until(lambda: caplog.records)
    assert [record.fields["recovery"] for record in caplog.records] == ["link_reset"]


def test_messages_arrive_once_and_in_order_through_resets_and_are_then_forgotten(link):
    (deliver, outbox), rng = link, random.Random(0)
    for batch in range(5):
        sizes = [rng.choice([1, 1, 1, 500, 100_000]) for _ in range(100)]
        texts = [f"{batch}.{i}" + "x" * size for i, size in enumerate(sizes)]
        deliver(texts, swallow=rng.randrange(sum(sizes) // 2))
    wait_until(lambda: len(outbox._unacknowledged) < 32)
