"""One socket to the server, shared by any number of calls."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ..protocol.sdk import MAX_BODY_BYTES, Header, Reply
from .errors import (
    BadRequestError,
    RequestTimeoutError,
    ServerUnavailableError,
    StrettoError,
    error_for,
)

_replies = msgspec.json.Decoder(Reply)


def _connect(socket: zmq.asyncio.Socket, endpoint: str, server_key: str | None) -> None:
    if server_key is not None:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        try:
            socket.curve_serverkey = server_key.strip().encode()
        except zmq.ZMQError:
            raise StrettoError("`server_key` must be 40 characters of Z85.") from None
    try:
        socket.connect(endpoint)
    except zmq.ZMQError as error:
        raise StrettoError(
            f"{endpoint!r} is not a ZeroMQ endpoint such as tcp://127.0.0.1:5555: {error}"
        ) from None


class Connection:
    """Belongs to the event loop that makes it. Reconnects by itself for later calls."""

    def __init__(
        self, endpoint: str, api_key: str, server_key: str | None, connect_timeout: float
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed = ""  # empty while open; then the reason for closing
        self._endpoint = endpoint
        self._api_key = api_key
        self._connect_timeout = connect_timeout
        self._handshake_failed = False  # though something listens at the endpoint
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Queue[Reply | StrettoError]] = {}
        self._connected_or_closed = asyncio.Event()
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        # Heartbeats detect a host that loses power or its network, and so never closes the socket.
        self._socket.heartbeat_ivl = 2_000
        self._socket.heartbeat_timeout = 10_000
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        try:
            _connect(self._socket, endpoint, server_key)
        except BaseException:  # left to the garbage collector, the context could hang it
            self._context.destroy(linger=0)
            raise
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]
        for task in self._tasks:  # `asyncio.run` cancels them when it ends
            task.add_done_callback(lambda _: self.close())

    async def call(
        self, method: str, body: bytes, answer: Any, timeout: float | None
    ) -> AsyncGenerator[Any]:
        """Yield each reply's data, converted to the type `answer`.

        Closing early cancels the call.
        """
        if len(body) > MAX_BODY_BYTES:
            raise BadRequestError(f"The request is over the limit of {MAX_BODY_BYTES} bytes.", 413)
        deadline = None if timeout is None else self.loop.time() + timeout
        await self._wait_connected(timeout)
        call_id = next(self._ids)
        replies = self._calls[call_id] = asyncio.Queue()
        self._send(call_id, method, body)
        more = True
        try:
            while more:
                try:
                    async with asyncio.timeout_at(deadline):
                        reply = await replies.get()
                except TimeoutError:
                    raise RequestTimeoutError(f"The request took over {timeout} s.") from None
                if isinstance(reply, StrettoError):
                    raise reply
                more = reply.more
                if reply.error:
                    raise error_for(reply.error)
                yield msgspec.convert(reply.data, answer, str_keys=True)
        finally:
            if self._calls.pop(call_id, None) and more:
                self._send(call_id, "cancel", b"{}")

    def close(self, reason: str = "The client was closed.") -> None:
        if self.closed:
            return
        self.closed = reason
        self._fail_calls(reason)
        for task in self._tasks:
            task.cancel()
        self._context.destroy(linger=0)
        self._connected_or_closed.set()

    async def _wait_connected(self, timeout: float | None) -> None:
        if not self._connected_or_closed.is_set():
            seconds = min(self._connect_timeout, float("inf") if timeout is None else timeout)
            try:
                await asyncio.wait_for(self._connected_or_closed.wait(), seconds)
            except TimeoutError:
                message = f"No server answered at {self._endpoint} within {seconds} s."
                if self._handshake_failed:
                    message += (
                        " The handshake failed: is this the --zmq-endpoint, and does `server_key`"
                        " match the server's CURVE key, or its lack of one?"
                    )
                    # ZeroMQ may have stopped retrying, so the next call makes a new connection.
                    self.close(message)
                raise ServerUnavailableError(message) from None
        if self.closed:
            raise ServerUnavailableError(self.closed)

    def _send(self, call_id: int, method: str, body: bytes) -> None:
        header = Header(call_id, method, self._api_key)
        # The socket has no high-water mark, so the send completes at once and needs no await.
        self._socket.send_multipart([msgspec.json.encode(header), body])

    def _deliver(self, frame: bytes) -> None:
        try:
            reply = _replies.decode(frame)
        except ValueError as error:
            return self._fail_calls(f"{self._endpoint} sent what is no Stretto reply: {error}")
        if reply.id is not None and (replies := self._calls.get(reply.id)):
            replies.put_nowait(reply)

    async def _read(self) -> None:
        while True:
            self._deliver(await self._socket.recv())

    async def _watch(self) -> None:
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._handshake_failed = False
                self._connected_or_closed.set()
            elif not self._connected_or_closed.is_set():
                self._handshake_failed = True
            else:
                self._connected_or_closed.clear()
                await asyncio.sleep(0.05)  # the server's last replies may still be unread
                self._fail_calls(f"The server at {self._endpoint} has gone away.")

    def _fail_calls(self, message: str) -> None:
        for replies in self._calls.values():
            replies.put_nowait(ServerUnavailableError(message))
        self._calls.clear()
