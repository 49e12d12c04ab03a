"""TCP links that lose nothing when a connection is reset.

ZeroMQ reconnects by itself, but drops what was in flight. So messages are numbered, and a sender
keeps them until they are acknowledged. On each new connection it sends those again, and the
receiver takes only the next number.
"""

import secrets
import struct
import threading
from collections import deque

import zmq

from .recoveries import recovered

_HEADER = struct.Struct("<QQ")  # the link's random id, and the message's number on it
_ACK_MESSAGES, _ACK_BYTES = 32, 1 << 16  # every so many are acknowledged, and each larger one
_TEND_SECONDS = 0.25
# A firewall may drop a connection's packets without a reset. TCP then gives up after this long.
_RETRANSMIT_MILLISECONDS = 10_000


class LinkReceiver:
    """The receiving end of all links to one inbox, which is a ROUTER socket."""

    def __init__(self, inbox: zmq.Socket[bytes]) -> None:
        self._inbox = inbox
        self._expected: dict[int, int] = {}  # by link

    def receive(self) -> memoryview | None:
        """None for a repeated message, or one after a gap, which will come again in its turn."""
        connection, frame = self._inbox.recv_multipart()
        link, number = _HEADER.unpack_from(frame)
        if number != self._expected.get(link, 0):
            return None
        self._expected[link] = number + 1
        if number % _ACK_MESSAGES == 0 or len(frame) > _ACK_BYTES:
            self._inbox.send_multipart([connection, frame[: _HEADER.size]])
        return memoryview(frame)[_HEADER.size :]


class LinkSender:
    """The sending end of one link. Its thread reads acknowledgements, and watches for resets."""

    def __init__(self, socket: zmq.Socket[bytes], address: str) -> None:
        """`socket` is a DEALER that is not yet connected."""
        self._socket, self._address = socket, address
        self._id = secrets.randbits(64)
        self._sent = self._connections = 0
        self._unacknowledged: deque[bytes] = deque()
        self._lock = threading.Lock()  # a socket may change threads, but only under a lock
        self._closed = threading.Event()
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED, f"inproc://link-{self._id}"
        )
        socket.setsockopt(zmq.TCP_MAXRT, _RETRANSMIT_MILLISECONDS)
        socket.connect(address)
        threading.Thread(target=self._tend, name="link", daemon=True).start()

    def send(self, data: bytes) -> None:
        with self._lock:
            self._unacknowledged.append(frame := _HEADER.pack(self._id, self._sent) + data)
            self._sent += 1
            self._socket.send(frame)

    def close(self, linger: int) -> None:
        with self._lock:
            self._closed.set()
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close(linger)

    def _tend(self) -> None:
        while not self._closed.wait(_TEND_SECONDS):
            with self._lock:
                if self._closed.is_set():
                    return
                self._read_acknowledgements()
                resent = self._resend_if_reconnected()
            if resent is not None:
                recovered("link_reset", "A link was reset", peer=self._address, resent=resent)

    def _read_acknowledgements(self) -> None:
        while self._socket.poll(0):
            _, number = _HEADER.unpack(self._socket.recv())
            while len(self._unacknowledged) > self._sent - number - 1:
                self._unacknowledged.popleft()

    def _resend_if_reconnected(self) -> int | None:
        known = max(self._connections, 1)
        while self._monitor.poll(0):
            self._monitor.recv_multipart()
            self._connections += 1
        if self._connections <= known:
            return None
        for frame in self._unacknowledged:
            self._socket.send(frame)
        return len(self._unacknowledged)
