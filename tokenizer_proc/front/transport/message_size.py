"""Cuts SDK connections whose message never ends.

ZeroMQ limits the size of a frame but not their number, and holds all of a message's frames, out
of our sight, until the last has come. So the kernel is asked what each connection has received.
"""

import asyncio
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ....protocol.sdk import MAX_BODY_BYTES

CHECK_SECONDS = 0.1
MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 2**20

_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info


@dataclass
class _ByteCount:
    settled: int | None = 0  # bytes received as of its last whole message; None if one just came
    suspect: bool = False  # it was over the limit at the last check


class MessageSizeGuard:
    def __init__(self, sdk_socket: zmq.asyncio.Socket) -> None:
        endpoint = sdk_socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._port = endpoint.rpartition(":")[2]
        self._events = sdk_socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._measurable = endpoint.startswith("tcp://") and sys.platform == "linux"
        self._counts: dict[int, _ByteCount] = {}  # by file descriptor

    def note_message(self, descriptor: int) -> None:
        if self._measurable:
            self._counts[descriptor] = _ByteCount(None)

    async def run(self) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while True:
            if await self._events.poll(int(CHECK_SECONDS * 1000) if self._counts else None):
                event = parse_monitor_message(await self._events.recv_multipart())
                if event["event"] == zmq.EVENT_ACCEPTED and self._measurable:
                    self._counts[event["value"]] = _ByteCount()
                else:
                    self._counts.pop(event["value"], None)
            if loop.time() >= due:
                due = loop.time() + CHECK_SECONDS
                self._counts = {d: i for d, i in self._counts.items() if self._check(d, i)}

    def _check(self, descriptor: int, count: _ByteCount) -> bool:
        """False once the connection is gone."""
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as tcp,
        ):
            info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            if str(tcp.getsockname()[1]) != self._port or len(info) < _BYTES_RECEIVED.size:
                return False  # the descriptor has been reused, or this kernel doesn't count
            (received,) = _BYTES_RECEIVED.unpack(info)
            if count.settled is None:
                count.settled = received
            if count.suspect:  # the door has had a turn since, and found no whole message
                tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                tcp.shutdown(socket.SHUT_RDWR)
            count.suspect = received - count.settled > MAX_MESSAGE_BYTES
            return True
        return False
