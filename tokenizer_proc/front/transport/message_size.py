"""Closes ZeroMQ connections that send an oversized multipart message.

ZeroMQ limits the size of a frame, but not the number of frames in a message. It buffers them
until the last one arrives, and meanwhile the application sees nothing. So the guard asks the
kernel how many bytes each TCP connection has received since its last complete message.

An empty frame takes 2 bytes on the wire and 64 in memory, so a flood of them must be cut sooner.
The guard sees one by peeking at the bytes that ZeroMQ has yet to read.
"""

import asyncio
import logging
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ....protocol.logs import event
from ....protocol.sdk import MAX_BODY_BYTES

CHECK_SECONDS = 0.05
MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 2**20

_PEEK_BYTES = 4096
_MORE = b"\x01"  # starts a short frame that is not its message's last. JSON never has this byte
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's tcp_info


@dataclass
class _ByteCount:
    # Bytes received up to the last complete message. None until the first check after one.
    baseline: int | None = 0
    over_limit: bool = False  # at the last check


class MessageSizeGuard:
    def __init__(self, sdk_socket: zmq.asyncio.Socket) -> None:
        endpoint = sdk_socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._port = endpoint.rpartition(":")[2]
        self._events = sdk_socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._measurable = endpoint.startswith("tcp://") and sys.platform == "linux"
        self._plaintext = not sdk_socket.curve_server  # with CURVE, no frame is tiny
        self._counts: dict[int, _ByteCount] = {}  # by file descriptor

    def note_message(self, descriptor: int) -> None:
        """Record that this connection has completed a message."""
        if self._measurable:
            self._counts[descriptor] = _ByteCount(None)

    async def run(self) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while True:
            if await self._events.poll(int(CHECK_SECONDS * 1000) if self._counts else None):
                change = parse_monitor_message(await self._events.recv_multipart())
                if change["event"] == zmq.EVENT_ACCEPTED and self._measurable:
                    self._counts[change["value"]] = _ByteCount()
                else:
                    self._counts.pop(change["value"], None)
            if loop.time() >= due:
                due = loop.time() + CHECK_SECONDS
                self._counts = {fd: n for fd, n in self._counts.items() if self._check(fd, n)}

    def _check(self, descriptor: int, count: _ByteCount) -> bool:
        """Reset the connection if it stays over the limit. Return False if it can't be watched."""
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as tcp,
        ):
            info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            if str(tcp.getsockname()[1]) != self._port or len(info) < _BYTES_RECEIVED.size:
                return False  # the descriptor has been reused, or the kernel lacks this counter
            (received,) = _BYTES_RECEIVED.unpack(info)
            if count.baseline is None:
                count.baseline = received
            # If it was over the limit, the server has had time to read, and got no whole message.
            if count.over_limit or (self._plaintext and _sends_tiny_frames(tcp)):
                event(logging.INFO, "Oversized SDK message")
                tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                tcp.shutdown(socket.SHUT_RDWR)
            count.over_limit = received - count.baseline > MAX_MESSAGE_BYTES
            return True
        return False


def _sends_tiny_frames(tcp: socket.socket) -> bool:
    """Even the shortest calls have `_MORE` only once in 24 bytes, or twice if it is a length."""
    try:
        waiting = tcp.recv(_PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    return waiting.count(_MORE) > _PEEK_BYTES // 8
