"""The ZMQ door. `protocol/sdk.py` has its wire."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from ....protocol.errors import Failure, RequestError, StartError
from ....protocol.logs import event
from ....protocol.sdk import MAX_BODY_BYTES, Header, Reply
from ....protocol.sequences import Delta
from ..api.fields import (
    ChatRequest,
    CompletionRequest,
    NativeLogprobs,
    RequestId,
    UpdateWeightsRequest,
)
from ..api.logprobs import native_columns
from ..api.openai import tool_call_id
from ..engine.generation import Choice, Generation
from ..service import Service
from . import validation
from .http_server import STALL_SECONDS, failure_of
from .message_size import MessageSizeGuard

PROBE_SECONDS = 0.25  # a ROUTER learns that a client has gone only by sending to it
MAX_OPEN_CALLS = 65536  # of one client
MAX_OPEN_BYTES = 2**30  # in the bodies of those calls
MAX_HEADER_BYTES = 2**16

_USAGE = 'Send two JSON frames: {"id": integer, "method": string}, then the body.'
_HEADERS = msgspec.json.Decoder(Header)


def bind(endpoint: str, curve_secret: bytes | None = None) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context().socket(zmq.ROUTER)
    socket.router_mandatory = True  # report a full queue or a lost client, rather than drop
    socket.maxmsgsize = MAX_BODY_BYTES + 64  # with room for CURVE's wrapping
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


class _Abort(msgspec.Struct):
    request_id: RequestId


class _SdkCall(msgspec.Struct):
    header: Header
    body: bytes
    request_id: str  # drawn, until the body gives one

    def parse(self) -> tuple[CompletionRequest | ChatRequest, NativeLogprobs]:
        fields = validation.decode(self.body)
        self.request_id = validation.request_id(fields) or self.request_id
        names = fields.keys() & NativeLogprobs.__struct_fields__
        native = {name: fields.pop(name) for name in names}
        kind: Any = ChatRequest if self.header.method == "chat" else CompletionRequest
        return _parse_strictly(fields, kind), _parse_strictly(native, NativeLogprobs)


class _ZmqClient:
    """A client that has open calls."""

    def __init__(self, identity: bytes) -> None:
        self.identity = identity
        self.calls: dict[int, asyncio.Task[None]] = {}
        self.open_bytes = 0
        self.starting = asyncio.Lock()  # calls start in order, so that an abort finds its target


class ZmqServer:
    def __init__(self, socket: zmq.asyncio.Socket, service: Service) -> None:
        self._socket = socket
        self._service = service
        self._callers: dict[bytes, _ZmqClient] = {}
        self._generations: set[Generation] = set()
        self._busy = asyncio.Event()
        self._frames: zmq.Socket[bytes] = zmq.Socket.shadow(socket.underlying)  # without futures
        self._size_guard = MessageSizeGuard(socket)
        self._tasks = list(
            map(asyncio.create_task, (self._read(), self._probe(), self._size_guard.run()))
        )

    async def close(self) -> None:
        """Call it once the engine has failed all requests, to let their errors out."""
        if calls := [call for caller in self._callers.values() for call in caller.calls.values()]:
            await asyncio.wait(calls, timeout=0.5)
        for task in (*self._tasks, *calls):
            task.cancel()
        self._socket.context.destroy(linger=500)

    async def _read(self) -> None:
        while True:
            identity = await self._socket.recv()
            if call := await self._read_call():
                try:
                    self._accept(identity, *call)
                except RequestError as error:
                    self._service.note_refusal(f"sdk-{call[0].id}", error.failure)
                    self._try_send(identity, Reply(call[0].id, error=error.failure))
            else:
                event(logging.INFO, "Malformed SDK message")
                self._try_send(identity, Reply(error=Failure(400, _USAGE)))
            await asyncio.sleep(0)  # receiving doesn't yield while messages are waiting

    async def _read_call(self) -> tuple[Header, bytes] | None:
        """The rest of a message, all of which has arrived. None if it is malformed."""
        frames = self._frames
        header = frames.recv(copy=False)
        self._size_guard.note_message(int(header.get(zmq.SRCFD)))
        if not header.more:
            return None
        body = frames.recv(copy=False)
        surplus = int(body.more)
        while surplus and frames.recv(copy=False).more:
            if (surplus := surplus + 1) % 4096 == 0:
                await asyncio.sleep(0)
        with suppress(ValueError, RecursionError):
            if not surplus and len(header) <= MAX_HEADER_BYTES:
                return _HEADERS.decode(header.bytes), body.bytes
        return None

    def _accept(self, identity: bytes, header: Header, body: bytes) -> None:
        self._service.keys.check(header.api_key)
        caller, size = self._callers.get(identity) or _ZmqClient(identity), len(body)
        if header.method == "cancel":
            if call := caller.calls.get(header.id):
                call.cancel()
        elif header.id in caller.calls:
            self._try_send(identity, Reply(error=Failure(400, f"Call {header.id} is still open.")))
        elif len(caller.calls) >= MAX_OPEN_CALLS or caller.open_bytes + size > MAX_OPEN_BYTES:
            limits = f"{MAX_OPEN_CALLS} open calls, of {MAX_OPEN_BYTES} bytes in all"
            raise RequestError(f"A client may have {limits}.", status=429)
        else:
            caller.open_bytes += size
            self._callers[identity] = caller
            call = caller.calls[header.id] = asyncio.create_task(self._serve(caller, header, body))
            call.add_done_callback(lambda _: self._retire(caller, header.id, size))
            self._busy.set()

    def _retire(self, caller: _ZmqClient, call_id: int, size: int) -> None:
        del caller.calls[call_id]
        caller.open_bytes -= size
        if not caller.calls:
            del self._callers[caller.identity]
        if not self._callers:
            self._busy.clear()

    async def _probe(self) -> None:
        while await self._busy.wait():
            await asyncio.sleep(PROBE_SECONDS)
            for identity in list(self._callers):
                self._try_send(identity, Reply())

    async def _serve(self, caller: _ZmqClient, header: Header, body: bytes) -> None:
        call = _SdkCall(header, body, secrets.token_hex(16))
        try:
            if header.method in ("generate", "chat"):
                await self._generate(caller, call)
            else:
                await self._send(caller, Reply(header.id, await self._answer(caller, header, body)))
        except Exception as error:
            failure = failure_of(error)
            self._service.note_refusal(call.request_id, failure)
            await self._send(caller, Reply(header.id, error=failure))

    async def _answer(self, caller: _ZmqClient, header: Header, body: bytes) -> Any:
        if header.method == "server_info":
            return await self._service.server_info()
        if header.method == "update_weights_from_disk":
            request = _parse_strictly(validation.decode(body), UpdateWeightsRequest)
            return await self._service.update_weights(request)
        if header.method != "abort":
            raise RequestError(f"There is no method {header.method[:64]!r}.", status=404)
        request_id = _parse_strictly(validation.decode(body), _Abort).request_id
        async with caller.starting:
            for generation in self._generations:
                if generation.request_id == request_id:
                    generation.abort()
        return None

    async def _generate(self, caller: _ZmqClient, call: _SdkCall) -> None:
        service, header = self._service, call.header
        async with caller.starting:
            request, native = await service.off_loop(
                len(call.body) // validation.CHEAPER_THAN_TOKENIZING, call.parse
            )
            start: Any = service.chat if header.method == "chat" else service.complete
            generation: Generation = await start(request, call.request_id, native)
        self._generations.add(generation)
        try:
            with generation:
                await self._send_results(caller, header.id, request, generation)
        finally:
            self._generations.remove(generation)

    async def _send_results(
        self,
        caller: _ZmqClient,
        call_id: int,
        request: CompletionRequest | ChatRequest,
        generation: Generation,
    ) -> None:
        opened: set[Choice] = set()

        def reply(updates: list[tuple[Choice, Delta]]) -> Reply:
            results = [
                self._result(request, *update, update[0] not in opened) for update in updates
            ]
            opened.update(choice for choice, _ in updates)
            return Reply(call_id, results, more=bool(generation.running or generation.failure))

        if not request.stream:
            return await self._send(caller, reply(await generation.results()))
        async for updates in generation.updates():
            await self._send(caller, reply(updates))

    def _result(
        self, request: CompletionRequest | ChatRequest, choice: Choice, delta: Delta, first: bool
    ) -> dict[str, Any]:
        """A `Result` as a dict, since its logprobs are JSON already."""
        sequence = choice.sequence
        result = {
            "request_id": sequence.request_id,
            "index": choice.index,
            "text": delta.text,
            "token_ids": delta.token_ids,
            "finish_reason": choice.finish_reason(delta),
            "stop_reason": self._service.stop_reason(
                delta.finish.matched if delta.finish else None
            ),
            "prompt_tokens": len(sequence.prompt_ids),
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weight_version,
            **native_columns(choice, delta),
        }
        if first and request.return_token_ids:
            result["prompt_token_ids"] = sequence.prompt_ids.tolist()
        if delta.reasoning and isinstance(request, ChatRequest) and request.include_reasoning:
            result["reasoning"] = delta.reasoning
        if delta.tool_calls:
            result["tool_calls"] = [
                msgspec.structs.asdict(call) | {"id": call.name and tool_call_id(choice, call)}
                for call in delta.tool_calls
            ]
        if sequence.observers:
            result["observations"] = choice.observations(delta)
        return result

    async def _send(self, caller: _ZmqClient, reply: Reply) -> None:
        """Wait for room in the client's queue. Meanwhile its deltas merge."""
        frame = msgspec.json.encode(reply)
        deadline = self._service.engine.loop.time() + STALL_SECONDS
        while not self._try_send(caller.identity, frame):
            if self._service.engine.loop.time() > deadline:
                self._drop(caller.identity)
            await asyncio.sleep(PROBE_SECONDS)

    def _try_send(self, identity: bytes, reply: Reply | bytes) -> bool:
        frame = reply if isinstance(reply, bytes) else msgspec.json.encode(reply)
        with suppress(zmq.Again):
            try:
                sent: Any = self._socket.send_multipart([identity, frame], zmq.DONTWAIT)
                sent.result()
                return True
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._drop(identity)
        return False

    def _drop(self, identity: bytes) -> None:
        if caller := self._callers.get(identity):
            for call in caller.calls.values():
                call.cancel()


def _parse_strictly(fields: dict[str, Any], kind: type[validation.Request]) -> validation.Request:
    """Here no header could name an ignored option, so it is refused, as Python would."""
    request, ignored = validation.parse(fields, kind)
    if unknown := [name for name in ignored if "." not in name]:
        raise RequestError(f"Unknown option `{unknown[0]}`.", unknown[0])
    return request
