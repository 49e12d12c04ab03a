"""The SDK's ZeroMQ server: framing, authentication, limits for each client, and backpressure.

`protocol/sdk.py` defines the wire format, and `api/sdk.py` the methods.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from ....protocol.errors import Failure, RequestError, StartError
from ....protocol.logs import event
from ....protocol.sdk import MAX_BODY_BYTES, Header, Reply
from ..bodies import BodyReader, RawBody, Value
from ..images.loader import LoadedImage
from ..service import Service
from . import STALL_SECONDS, json_reply
from .errors import failure_of, record_refusal
from .message_size import MessageSizeGuard

PROBE_SECONDS = 0.25  # a ROUTER learns that a client has gone only by sending to it
MAX_OPEN_CALLS = 65536  # for each client
MAX_OPEN_BYTES = 2**30  # in the bodies of one client's open calls
MAX_HEADER_BYTES = 2**16

_USAGE = 'Send two JSON frames: {"id": integer, "method": string}, then the body.'
_HEADERS = msgspec.json.Decoder(Header)


def bind(endpoint: str, curve_secret: bytes | None = None) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context().socket(zmq.ROUTER)
    socket.router_mandatory = True  # report a full queue or a lost client, instead of dropping
    socket.maxmsgsize = MAX_BODY_BYTES + 64  # with room for the overhead of CURVE encryption
    socket.rcvhwm = 16
    socket.sndhwm = 256
    socket.ipv6 = "[" in endpoint
    if curve_secret:
        socket.curve_server, socket.curve_secretkey = True, curve_secret
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        socket.context.destroy(linger=0)
        raise StartError(f"--zmq-endpoint {endpoint} can't be bound: {error}") from None
    return socket


class _ZmqClient:
    """A client that has open calls."""

    def __init__(self, identity: bytes) -> None:
        self.identity = identity
        self.calls: dict[int, asyncio.Task[None]] = {}
        self.open_bytes = 0
        self.lock = asyncio.Lock()


class ZmqCall:
    """One call from an SDK client, and the means to answer it. The server's handler receives it."""

    def __init__(
        self, server: "ZmqServer", client: _ZmqClient, header: Header, body: bytes
    ) -> None:
        self.method = header.method
        self.body = RawBody(body, False, secrets.token_hex(16))
        # A client's calls run concurrently. Those that take this lock do so in order of arrival.
        self.client_lock = client.lock
        self._server, self._identity, self._id = server, client.identity, header.id
        self._images: list[LoadedImage] = []

    def read(
        self,
        reader: BodyReader[Value],
        before_images: Callable[[], Awaitable[object]] | None = None,
    ) -> Awaitable[Value]:
        return self._server.service.read(reader, self.body, self._images, before_images)

    def send(self, data: Any, more: bool = False) -> Awaitable[None]:
        """Send one reply, as `json_reply` encodes it. `more` says that others will follow."""
        return self._server.send(self._identity, Reply(self._id, data, more))


class ZmqServer:
    def __init__(
        self,
        socket: zmq.asyncio.Socket,
        service: Service,
        handler: Callable[[ZmqCall], Awaitable[None]],
    ) -> None:
        self._socket = socket
        self.service = service
        self._clients: dict[bytes, _ZmqClient] = {}
        self._handler = handler
        self._has_clients = asyncio.Event()
        # A synchronous view of the socket, so that reading a frame doesn't cost a future.
        self._frames: zmq.Socket[bytes] = zmq.Socket.shadow(socket.underlying)
        self._size_guard = MessageSizeGuard(socket)
        self._tasks = list(
            map(asyncio.create_task, (self._read(), self._probe(), self._size_guard.run()))
        )

    async def close(self) -> None:
        """Close, once open calls have had a moment to send the errors of the engine's shutdown."""
        if calls := [call for client in self._clients.values() for call in client.calls.values()]:
            await asyncio.wait(calls, timeout=0.5)
        for task in (*self._tasks, *calls):
            task.cancel()
        self._socket.context.destroy(linger=500)

    async def _read(self) -> None:
        while True:
            identity = await self._socket.recv()
            if call := self._read_call():
                try:
                    self._accept(identity, *call)
                except RequestError as error:
                    record_refusal(self.service.engine, f"sdk-{call[0].id}", error.failure)
                    self._try_send(identity, Reply(call[0].id, error=error.failure))
            else:
                event(logging.INFO, "Malformed SDK message")
                self._try_send(identity, Reply(error=Failure(400, _USAGE)))
                await self._discard_frames()
            await asyncio.sleep(0)  # `recv` doesn't yield to the loop while messages are queued

    def _read_call(self) -> tuple[Header, bytes] | None:
        """Read the frames after the identity, which arrive together. Return None if malformed."""
        frames = self._frames
        header = frames.recv(copy=False)
        self._size_guard.note_message(int(header.get(zmq.SRCFD)))
        if not header.more:
            return None
        body = frames.recv(copy=False)
        with suppress(ValueError, RecursionError):
            if not body.more and len(header) <= MAX_HEADER_BYTES:
                return _HEADERS.decode(header.bytes), body.bytes
        return None

    async def _discard_frames(self) -> None:
        """Read the rest of a malformed message, which ZeroMQ has no call to drop."""
        frames, count = self._frames, 0
        more = frames.get(zmq.RCVMORE)
        while more:
            more = frames.recv(copy=False).more
            if (count := count + 1) % 4096 == 0:
                await asyncio.sleep(0)

    def _accept(self, identity: bytes, header: Header, body: bytes) -> None:
        self.service.keys.check(header.api_key)
        client, size = self._clients.get(identity) or _ZmqClient(identity), len(body)
        if header.method == "cancel":
            if call := client.calls.get(header.id):
                call.cancel()
        elif header.id in client.calls:
            self._try_send(identity, Reply(error=Failure(400, f"Call {header.id} is still open.")))
        elif len(client.calls) >= MAX_OPEN_CALLS or client.open_bytes + size > MAX_OPEN_BYTES:
            limits = f"{MAX_OPEN_CALLS} open calls, of {MAX_OPEN_BYTES} bytes in all"
            raise RequestError(f"A client may have {limits}.", status=429)
        else:
            client.open_bytes += size
            self._clients[identity] = client
            call = client.calls[header.id] = asyncio.create_task(self._serve(client, header, body))
            call.add_done_callback(lambda _: self._remove_call(client, header.id, size))
            self._has_clients.set()

    def _remove_call(self, client: _ZmqClient, call_id: int, size: int) -> None:
        del client.calls[call_id]
        client.open_bytes -= size
        if not client.calls:
            del self._clients[client.identity]
        if not self._clients:
            self._has_clients.clear()

    async def _probe(self) -> None:
        """Send empty replies to clients with open calls, to find those that have disconnected."""
        while await self._has_clients.wait():
            await asyncio.sleep(PROBE_SECONDS)
            for identity in list(self._clients):
                self._try_send(identity, Reply())

    async def _serve(self, client: _ZmqClient, header: Header, body: bytes) -> None:
        call = ZmqCall(self, client, header, body)
        try:
            await self._handler(call)
        except Exception as error:
            failure = failure_of(error)
            record_refusal(self.service.engine, call.body.request_id, failure)
            await self.send(client.identity, Reply(header.id, error=failure))

    async def send(self, identity: bytes, reply: Reply) -> None:
        """Send a reply, once the client's queue has room. A client that stalls is dropped."""
        blocks = []
        for block in json_reply.blocks(json_reply.pieces(reply)):
            blocks.append(block)
            if len(block) >= json_reply.BLOCK_BYTES:
                await asyncio.sleep(0)
        # Joining many bytes releases the GIL.
        frame = blocks[0] if len(blocks) == 1 else await asyncio.to_thread(b"".join, blocks)
        deadline = self.service.engine.loop.time() + STALL_SECONDS
        while not self._try_send(identity, frame):
            if self.service.engine.loop.time() > deadline:
                self._cancel_calls(identity)
            await asyncio.sleep(PROBE_SECONDS)

    def _try_send(self, identity: bytes, reply: Reply | bytes) -> bool:
        frame = reply if isinstance(reply, bytes) else msgspec.json.encode(reply)
        with suppress(zmq.Again):
            try:
                sent: Any = self._socket.send_multipart(
                    [identity, frame], zmq.DONTWAIT, copy=len(frame) < json_reply.BLOCK_BYTES
                )
                sent.result()
                return True
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._cancel_calls(identity)
        return False

    def _cancel_calls(self, identity: bytes) -> None:
        if client := self._clients.get(identity):
            for call in client.calls.values():
                call.cancel()
