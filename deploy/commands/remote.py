"""The tools' HTTP client for a running server."""

import argparse
import contextlib
import errno
import os
import re
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from ...protocol.sdk import API_KEY_VARIABLE
from . import CommandError

DEFAULT_URL = "http://127.0.0.1:8000"


class Unreachable(CommandError):
    """No complete response arrived."""


class Refused(CommandError):
    def __init__(self, url: str, response: aiohttp.ClientResponse, body: bytes) -> None:
        self.status, self.headers, self.body = response.status, response.headers, body
        self.reason = _reason(body)
        hint = " (set --api-key or STRETTO_API_KEY)" if self.status == 401 else ""
        super().__init__(f"{url} answered {self.status}: {self.reason}{hint}")


def server_url(text: str) -> str:
    """Also takes a bare host and port, and the base URL that OpenAI's clients are given."""
    url = re.sub(r"(/v1|/metrics)?/*$", "", text if "://" in text else f"http://{text}", count=1)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a URL like {DEFAULT_URL}")
    if "@" in parts.netloc:
        raise argparse.ArgumentTypeError("a URL can't hold a password here: use --api-key")
    return url


class _StoreUrl(argparse.Action):
    def __call__(self, _: Any, arguments: argparse.Namespace, url: Any, __: Any = None) -> None:
        if url:
            arguments.url = url


def add_server(
    parser: argparse.ArgumentParser, default: str | None = DEFAULT_URL, positional: bool = False
) -> None:
    """Add --url and --api-key. With `positional`, the URL may also come without its flag."""
    about = "A running server." + (f" Default: {default}." if default else "")
    parser.add_argument("--url", type=server_url, default=default, metavar="URL", help=about)
    if positional:
        parser.add_argument(
            "bare_url", type=server_url, nargs="?", action=_StoreUrl, metavar="URL", help="Same."
        )
    parser.add_argument("--api-key", metavar="KEY", help="Default: $STRETTO_API_KEY.")


class Remote:
    def __init__(self, url: str, api_key: str | None, silence: float = 600) -> None:
        """A request fails after `silence` seconds without a byte."""
        self.url = url
        self._silence = silence
        self._headers = {"Content-Type": "application/json"}
        if key := (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip():
            if not key.isprintable():
                raise CommandError("the API key has characters that can't be sent")
            self._headers["Authorization"] = f"Bearer {key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self._silence),
            read_bufsize=2**22,  # also the limit for one event of a stream
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def request(self, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if there is a body. Only a 200 is yielded."""
        method, data = ("GET", None) if body is None else ("POST", _encode(body))
        url = self.url + path
        try:
            async with self._session.request(
                method, url, data=data, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise Refused(url, response, await response.read())
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = (
                "is the server running?" if error.errno == errno.ECONNREFUSED else error.os_error
            )
            raise Unreachable(f"can't connect to {self.url}: {cause}") from None
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError) as error:
            raise Unreachable(f"no whole answer from {url}: {error}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise CommandError(f"can't understand the answer of {url}: {error}") from None

    async def model(self) -> str:
        async with self.request("/v1/models") as response:
            models = msgspec.json.decode(await response.read(), type=_Models).data
        if not models:
            raise CommandError(f"{self.url} lists no model")
        return models[0].id

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator["StreamChunk"]:
        finished = False
        async with self.request(path, body | {"stream": True}) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data in (b"", b"[DONE]"):
                    continue
                chunk = msgspec.json.decode(data, type=StreamChunk)
                if chunk.error:
                    raise CommandError(f"the reply failed: {_reason(data)}")
                finished = finished or any(choice.finish_reason for choice in chunk.choices or ())
                yield chunk
        if not finished:
            raise Unreachable(f"the stream from {self.url}{path} ended before its reply did")


class _ListedModel(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_ListedModel]


class StreamDelta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class StreamChoice(msgspec.Struct):
    text: str | None = None
    delta: StreamDelta = msgspec.field(default_factory=StreamDelta)
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class StreamChunk(msgspec.Struct):
    """What the tools read of a streamed event, from either of OpenAI's completion routes."""

    choices: list[StreamChoice] | None = None
    usage: Usage | None = None
    error: Any = None


def _encode(body: Any) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeError:
        raise CommandError("the text is not valid UTF-8") from None


def _reason(body: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return " ".join(body[:200].decode(errors="replace").split())
