"""One HTTP request and its reply: the body, the headers that we add, errors and SSE."""

import asyncio
import logging
import secrets
import traceback
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from aiohttp import web

from ....protocol.errors import Failure, RequestError
from ....protocol.sdk import MAX_BODY_BYTES
from ..service import Service
from . import validation

STALL_SECONDS = 60.0  # for a reader that takes nothing; then its request is dropped
DONE = b"data: [DONE]\n\n"

_VISIBLE = "".join(map(chr, range(33, 127)))
_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TOO_LARGE = Failure(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
_log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def error_body(failure: Failure) -> dict[str, Any]:
    kind = "BadRequestError" if failure.status < 500 else "InternalServerError"
    return {
        "error": {
            "message": failure.message,
            "type": _ERROR_TYPES.get(failure.status, kind),
            "param": failure.param,
            "code": failure.status,
        }
    }


def failure_of(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error.failure
    # Not the exception's message, which may quote a prompt.
    _log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(500, f"The server met an internal error ({type(error).__name__}).")


class HttpCall:
    def __init__(self, request: web.Request, service: Service) -> None:
        self.request = request
        self.service = service
        given = request.headers.get("X-Request-Id", "")
        self._named = bool(given)
        self.request_id = quote(given, _VISIBLE, errors="replace")[:256] or secrets.token_hex(16)
        self.body_size = 0
        self._ignored: list[str] = []

    async def read(self, kind: type[validation.Request]) -> validation.Request:
        body = await self._body()
        encoding = self.request.headers.get("Content-Encoding", "identity").lower()
        if encoding != "identity":
            body = await self.service.off_loop(MAX_BODY_BYTES, lambda: _inflate(body, encoding))
        self.body_size = len(body)

        def parse() -> validation.Request:
            fields = validation.decode(body)
            if not self._named:
                self.request_id = validation.request_id(fields) or self.request_id
            parsed, self._ignored = validation.parse(fields, kind)
            return parsed

        return await self.service.off_loop(len(body) // validation.CHEAPER_THAN_TOKENIZING, parse)

    def json(self, data: Any, status: int = 200) -> web.Response:
        return self.reply(_encode(data), "application/json", status)

    def reply(self, body: bytes = b"", kind: str = "text/plain", status: int = 200) -> web.Response:
        return web.Response(body=body, status=status, headers=self._headers(kind))

    async def stream(
        self,
        events: AsyncIterator[bytes],
        on_failure: Callable[[Failure], bytes] = lambda failure: event(error_body(failure)) + DONE,
    ) -> web.StreamResponse:
        """The status waits for the first event, so that an early failure is a real HTTP error."""
        first = await anext(events)
        headers = self._headers("text/event-stream")
        headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        transport = self.request.transport
        if transport is None:
            return response
        try:
            await response.prepare(self.request)
            await _write_all(response, transport, first, events, on_failure)
        except (ConnectionError, TimeoutError):
            transport.abort()
        return response

    def _headers(self, content_type: str) -> dict[str, str]:
        headers = {"Content-Type": content_type, "X-Request-Id": self.request_id}
        if self._ignored:
            names = ", ".join(quote(name, safe="") for name in self._ignored)
            headers["X-Stretto-Ignored"] = names[:2048]  # proxies and clients limit headers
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


def _inflate(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise RequestError("Content-Encoding must be gzip or deflate.", status=415)
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # either header
    with suppress(zlib.error):
        if len(body := stream.decompress(body, MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
            raise RequestError.of(_TOO_LARGE)
        if stream.eof and not stream.unused_data:
            return body
    raise RequestError(f"The body can't be read: it is not one whole {encoding} stream.")


async def _write_all(
    response: web.StreamResponse,
    transport: asyncio.Transport,
    first: bytes,
    events: AsyncIterator[bytes],
    on_failure: Callable[[Failure], bytes],
) -> None:
    async def write_in_time(data: bytes) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await response.write(data)

    await write_in_time(first)
    try:
        async for data in events:
            # A timer costs as much as a write, so only writes that may have to wait get one.
            may_wait = len(data) > 16384 or transport.get_write_buffer_size()
            await (write_in_time(data) if may_wait else response.write(data))
    except (ConnectionError, TimeoutError):
        raise
    except Exception as error:
        await write_in_time(on_failure(failure_of(error)))


class Route(NamedTuple):
    methods: str
    path: str
    handler: Callable[[HttpCall], Awaitable[web.StreamResponse]]
    summary: str
    body: type[msgspec.Struct] | None = None  # what the handler reads
    keyless: bool = False  # for probes and scrapers, which have no API key


def serve(route: Route, service: Service) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        call = HttpCall(request, service)
        try:
            if service.keys.required and not route.keyless:
                scheme, _, key = request.headers.get("Authorization", "").partition(" ")
                service.keys.check(key.strip() if scheme.lower() == "bearer" else "")
            return await route.handler(call)
        except Exception as error:
            failure = failure_of(error)
            service.note_refusal(call.request_id, failure)
            response = call.json(error_body(failure), failure.status)
            response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
            return response

    return handle
