"""The HTTP server: routing, authentication, request bodies, reply headers and SSE."""

import asyncio
import functools
import itertools
import re
import secrets
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from aiohttp import web

from ....protocol.errors import Failure, RequestError
from ....protocol.sdk import MAX_BODY_BYTES
from ..bodies import BodyReader, RawBody, Value
from ..images.loader import LoadedImage
from ..service import Service
from . import STALL_SECONDS, json_reply
from .cors import enable_cors
from .errors import error_body, failure_of, record_refusal

SSE_DONE = b"data: [DONE]\n\n"

_VISIBLE_ASCII = "".join(map(chr, range(33, 127)))
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TOO_LARGE = Failure(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes.")


def sse_event(data: Any) -> Iterable[bytes]:
    return json_reply.pieces(data, b"data: %b\n\n")


def sse_events(items: Iterable[Any], done: bool = False) -> Iterable[bytes]:
    """Encode each item only when its turn comes. `done` ends the stream."""
    if not done and isinstance(items, list) and len(items) == 1:  # nearly every streamed token
        return sse_event(items[0])
    events = itertools.chain.from_iterable(map(sse_event, items))
    return itertools.chain(events, [SSE_DONE] * done)


def _error_events(failure: Failure) -> Iterable[bytes]:
    return sse_events([error_body(failure)], done=True)


class HttpCall:
    """One HTTP request, and the means to answer it. A route's handler receives it."""

    def __init__(self, request: web.Request, service: Service) -> None:
        self.request = request
        self.service = service
        given = request.headers.get("X-Request-Id", "")
        self._id_from_header = bool(given)
        self.request_id = quote(given, _VISIBLE_ASCII, errors="replace")[:256] or secrets.token_hex(
            16
        )
        self.ignored: list[str] = []  # the names of the fields that its body's reader ignored
        self.unenforced: Collection[str] = ()  # `Generation.unenforced`, to be named in a header
        self._images: list[LoadedImage] = []

    async def receive(self) -> bytes:
        data = await self._body()
        encoding = self.request.headers.get("Content-Encoding", "identity").lower()
        if encoding != "identity":
            data = await asyncio.to_thread(_decompress, data, encoding)
        return data

    async def read(self, reader: BodyReader[Value], data: bytes | None = None) -> Value:
        """Return what `reader` makes of `data`, which by default is the body."""
        if data is None:
            data = await self.receive()
        body = RawBody(data, self._id_from_header, self.request_id)
        try:
            return await self.service.read(reader, body, self._images)
        finally:
            self.request_id, self.ignored = body.request_id, body.ignored

    def json(self, data: Any, status: int = 200) -> web.Response:
        return self.reply(msgspec.json.encode(data), "application/json", status)

    async def send_json(self, data: Any) -> web.StreamResponse:
        """Answer with JSON of any size, which may hold the values that `json_reply` lists."""
        blocks = json_reply.blocks(json_reply.pieces(data))
        if len(first := next(blocks)) < json_reply.BLOCK_BYTES:
            return self.reply(first, "application/json")
        return await self._send(self._headers("application/json"), itertools.chain([first], blocks))

    def reply(self, body: bytes = b"", kind: str = "text/plain", status: int = 200) -> web.Response:
        return web.Response(body=body, status=status, headers=self._headers(kind))

    async def stream(
        self,
        events: AsyncIterator[Iterable[bytes]],
        on_failure: Callable[[Failure], Iterable[bytes]] = _error_events,
    ) -> web.StreamResponse:
        """Send server-sent events. Each item of `events` is the pieces of all that are ready.

        The status line waits for the first event, so that an early failure is an HTTP error.
        A later failure ends the stream with the events that `on_failure` returns.
        """
        first = await anext(events)
        headers = self._headers("text/event-stream")
        headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return await self._send(headers, first, events, on_failure)

    async def _send(
        self,
        headers: dict[str, str],
        first: Iterable[bytes],
        rest: AsyncIterator[Iterable[bytes]] | None = None,
        on_failure: Callable[[Failure], Iterable[bytes]] = _error_events,
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=headers)
        transport = self.request.transport
        if transport is None:
            return response
        try:
            await response.prepare(self.request)
            await _write(response, transport, first)
            if rest:
                await _write_events(response, transport, rest, on_failure)
        except (ConnectionError, TimeoutError):
            transport.abort()
        return response

    def _headers(self, content_type: str) -> dict[str, str]:
        headers = {"Content-Type": content_type, "X-Request-Id": self.request_id}
        if "anthropic-version" in self.request.headers:
            headers["Request-Id"] = self.request_id
        if self.ignored:
            names = ", ".join(quote(name, safe="") for name in self.ignored)
            headers["X-Stretto-Ignored"] = names[:2048]  # proxies and clients limit headers
        if self.unenforced:
            pointers = (quote(pointer, '"#/[]$~') for pointer in self.unenforced)
            headers["X-Stretto-Unenforced"] = ", ".join(pointers)[:2048]
        return headers

    async def _body(self) -> bytes:
        try:
            if (self.request.content_length or 0) <= MAX_BODY_BYTES:
                return await self.request.read()
        except web.HTTPRequestEntityTooLarge:
            pass
        except (web.RequestPayloadError, ConnectionError) as error:
            raise RequestError(f"The body can't be read: {error!r:.200}") from None
        raise RequestError.of(_TOO_LARGE)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise RequestError("Content-Encoding must be gzip or deflate.", status=415)
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # accepts a gzip or a zlib header
    with suppress(zlib.error):
        if len(body := stream.decompress(body, MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
            raise RequestError.of(_TOO_LARGE)
        if stream.eof and not stream.unused_data:
            return body
    raise RequestError(f"The body can't be read: it is not one whole {encoding} stream.")


async def _write(
    response: web.StreamResponse, transport: asyncio.Transport, pieces: Iterable[bytes]
) -> None:
    is_one_piece = isinstance(pieces, tuple) and len(pieces) == 1
    for block in pieces if is_one_piece else json_reply.blocks(pieces):
        # A timeout costs as much as the write itself, so only writes that may block get one.
        if len(block) > 16384 or transport.get_write_buffer_size():
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(block)
            await asyncio.sleep(0)  # a write that needn't wait doesn't let others run
        else:
            await response.write(block)


async def _write_events(
    response: web.StreamResponse,
    transport: asyncio.Transport,
    events: AsyncIterator[Iterable[bytes]],
    on_failure: Callable[[Failure], Iterable[bytes]],
) -> None:
    try:
        async for pieces in events:
            await _write(response, transport, pieces)
    except (ConnectionError, TimeoutError):
        raise
    except Exception as error:
        await _write(response, transport, on_failure(failure_of(error)))


class Route(NamedTuple):
    methods: str  # separated by spaces
    path: str
    handler: Callable[[HttpCall], Awaitable[web.StreamResponse]]
    summary: str  # for the OpenAPI document
    body: type[msgspec.Struct] | None = None  # the struct that the handler's reader validates
    keyless: bool = False  # needs no API key, which probes and scrapers don't have
    error_body: Callable[[Failure], dict[str, Any]] = error_body


def application(routes: list[Route], service: Service) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    if service.settings.allowed_origins:
        enable_cors(app, service.settings)
    fallback = Route("*", "/{path:.*}", functools.partial(_refuse_unrouted, routes), "")
    for route in [*routes, fallback]:
        for method in route.methods.split():
            app.router.add_route(method, route.path, _aiohttp_handler(route, service))
    return app


async def _refuse_unrouted(routes: list[Route], call: HttpCall) -> web.Response:
    path = call.request.rel_url.raw_path[:200]
    matching = (r for r in routes if re.fullmatch(re.sub(r"{.*?}", "[^/]+", r.path), path))
    if methods := [method for route in matching for method in route.methods.split()]:
        raise RequestError(f"{path} takes {' or '.join(methods)}.", status=405)
    raise RequestError(f"There is no route {path}.", status=404)


def _check_key(request: web.Request, service: Service) -> None:
    """Anthropic's clients use `x-api-key`. Some send both headers, with the key in only one."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    with suppress(RequestError):
        return service.keys.check(bearer.strip() if scheme.lower() == "bearer" else "")
    service.keys.check(request.headers.get("X-Api-Key", "").strip())


def _aiohttp_handler(
    route: Route, service: Service
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    """Wrap a route's handler, to check the API key and to turn exceptions into HTTP errors."""

    async def handle(request: web.Request) -> web.StreamResponse:
        call = HttpCall(request, service)
        try:
            if service.keys.required and not route.keyless:
                _check_key(request, service)
            return await route.handler(call)
        except Exception as error:
            failure = failure_of(error)
            record_refusal(service.engine, call.request_id, failure)
            response = call.json(route.error_body(failure), failure.status)
            response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
            return response

    return handle
