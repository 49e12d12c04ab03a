"""ZeroMQ sockets. Each process pulls from one inbox, and pushes to the inboxes of others."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator

from .control import Directory, EngineInfo, Hello, Message, Network, Peer, ProcessConfig
from .cores import usable_cores
from .links import LinkReceiver, LinkSender
from .settings import Settings

Received = TypeVar("Received")

_READABLE = (int(zmq.POLLIN), int(zmq.POLLIN | zmq.POLLOUT))  # `&` on zmq's enums is slow
_LINGER_MILLISECONDS = 500
_SPIN_SECONDS = 0.0015
_SPIN_CORES_PER_WORKER = 4  # with fewer cores than this, no process busy-waits


class _CurveKeys:
    """Both ends of every TCP link use the same CURVE key pair, and any other key is rejected."""

    def __init__(self, secret: str) -> None:
        self.secret = secret.encode()
        self.public = zmq.curve_public(self.secret)

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public


_keys: _CurveKeys | None = None


def use_keys(network: Network | None) -> None:
    """Set the CURVE keys for all the mailboxes that this process creates from now on."""
    global _keys
    _keys = _CurveKeys(network.secret_key) if network else None


def inbox_address(network: Network | None, folder: str, name: object) -> str:
    """The address to bind. Peers are given `Mailbox.address` instead, which has the real port."""
    return f"tcp://{network.host}:*" if network else f"ipc://{folder}/{name}"


def _pack_array(value: Any) -> tuple[str, tuple[int, ...], bytes]:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"a {type(value).__name__} can't be sent")
    return value.dtype.str, value.shape, value.tobytes()


def _unpack_array(_: type, packed: Any) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)  # read-only


def encode(message: Any) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_pack_array)


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array)


class Mailbox(Generic[Received]):
    """A process's inbox and outgoing sockets. Use it from one thread only.

    Sends never block, and the messages from one process to another arrive once and in order.
    """

    def __init__(self, address: str, accepts: Any) -> None:
        """`accepts` is the union of the messages that may arrive."""
        self._context = zmq.Context()
        # The queues are unbounded, since processes send in a cycle and a full queue would deadlock
        # them. The number of live requests bounds the traffic.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        over_tcp = address.startswith("tcp:")
        self.inbox = self._context.socket(zmq.ROUTER if over_tcp else zmq.PULL)
        self._authenticator = self._require_curve() if over_tcp else None
        self._read = LinkReceiver(self.inbox).receive if over_tcp else self.inbox.recv
        self.inbox.bind(address)
        self.address: str = self.inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self.gone: set[str] = set()  # the addresses of dead processes
        self._decoder = decoder(accepts)
        self._outboxes: dict[str, zmq.Socket[bytes] | LinkSender] = {}
        self._peers: tuple[Peer, ...] = ()
        self._poller = zmq.Poller()
        self._poller.register(self.inbox, zmq.POLLIN)
        self._may_spin = self._last_wait_was_brief = False

    def _require_curve(self) -> ThreadAuthenticator:
        assert _keys
        authenticator = ThreadAuthenticator(self._context)
        authenticator.configure_curve_callback("*", _keys)
        authenticator.start()
        self.inbox.curve_secretkey, self.inbox.curve_server = _keys.secret, True
        return authenticator

    def _connect(self, address: str) -> zmq.Socket[bytes] | LinkSender:
        if not address.startswith("tcp:"):
            outbox = self._context.socket(zmq.PUSH)
            outbox.connect(address)
            return outbox
        assert _keys
        outbox = self._context.socket(zmq.DEALER)
        outbox.curve_secretkey = _keys.secret
        outbox.curve_publickey = outbox.curve_serverkey = _keys.public
        return LinkSender(outbox, address)

    def send(self, address: str, message: Message) -> None:
        if address in self.gone:
            return
        if address not in self._outboxes:
            self._outboxes[address] = self._connect(address)
        self._outboxes[address].send(encode(message))

    def follow(self, directory: Directory) -> set[Peer]:
        """Adopt a new directory, and return the processes that have died since the last one.

        Messages to those processes are discarded.
        """
        gone = set(self._peers) - set(directory.peers)
        self._peers = directory.peers
        for peer in gone:
            self.gone.add(peer.address)
            self.disconnect(peer.address)
        self.gone -= {peer.address for peer in directory.peers}  # a port may be used again
        return gone

    def disconnect(self, address: str) -> None:
        if outbox := self._outboxes.pop(address, None):
            outbox.close(linger=0)

    def receive(self) -> Received:
        while (data := self._read()) is None:
            pass
        message: Received = self._decoder.decode(data)
        return message

    def wait(self, seconds: float | None) -> bool:
        """Wait for a message, for about `seconds` at most. Returns whether one has arrived."""
        poll, spin_until = self._poller.poll, time.monotonic() + _SPIN_SECONDS
        while self._may_spin and self._last_wait_was_brief and time.monotonic() < spin_until:
            if poll(0):
                return True
        arrived = poll(None if seconds is None else int(seconds * 1000) + 1)
        self._last_wait_was_brief = time.monotonic() < spin_until
        return bool(arrived)

    def spin_through_brief_waits(self, settings: Settings) -> None:
        """Busy-wait while messages follow each other closely, if the host has cores to spare.

        A core that has slept wakes late and with cold caches, which slows short GPU steps.
        """
        workers = settings.tensor_parallel_size * settings.data_parallel_size
        self._may_spin = (
            settings.device == "cuda" and usable_cores() >= _SPIN_CORES_PER_WORKER * workers
        )

    def drain(self) -> Iterator[Received]:
        """Yield the waiting messages.

        `inbox.FD` is edge-triggered, so read them all when it fires.
        """
        while self.inbox.getsockopt(zmq.EVENTS) in _READABLE:
            if (data := self._read()) is not None:
                yield self._decoder.decode(data)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close(linger=_LINGER_MILLISECONDS)
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy(linger=_LINGER_MILLISECONDS)


class ProcessMailbox(Mailbox[Received]):
    """The mailbox of a supervised process."""

    def __init__(self, process_config: ProcessConfig, accepts: Any) -> None:
        address = inbox_address(process_config.network, process_config.folder, process_config.id)
        super().__init__(address, accepts)
        self.process_config = process_config

    def tell_supervisor(self, message: Message) -> None:
        self.send(self.process_config.supervisor, message)

    def say_hello(
        self, engine: EngineInfo | None = None, zmq_endpoint: str | None = None, admission: str = ""
    ) -> None:
        me = self.process_config
        host = me.network.host if me.network else socket.gethostname()
        peer = Peer(me.role, me.replica, me.rank, host, os.getpid(), self.address, me.id, admission)
        self.tell_supervisor(Hello(peer, engine, zmq_endpoint))

    def await_directory(self) -> tuple[Directory, list[Received]]:
        """Wait for the first directory.

        Also returns the messages that came before it, from peers that got their directory sooner.
        """
        early = []
        while not isinstance(message := self.receive(), Directory):
            early.append(message)
        return message, early


class SharedSender:
    """Sends to one address from any thread. It is for rare messages, so it connects late."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._mailbox: Mailbox[None] | None = None

    def send(self, message: Message) -> None:
        with self._lock:
            self._mailbox = self._mailbox or Mailbox("inproc://unused", None)
            self._mailbox.send(self._address, message)
