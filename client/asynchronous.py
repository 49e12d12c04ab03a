"""The SDK for asyncio."""

import asyncio
import functools
import json
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self, get_origin

import msgspec

from ..protocol.sdk import API_KEY_VARIABLE, Result
from .connection import Connection
from .errors import BadRequestError, ServerUnavailableError, StrettoError

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Messages = Sequence[dict[str, Any]]


class AsyncClient:
    """Options have their HTTP names. `timeout` is in seconds, for a whole call or stream.

    `api_key` defaults to $STRETTO_API_KEY. `server_key` is the server's public CURVE key.
    """

    def __init__(
        self,
        endpoint: str,
        *,
        api_key: str | None = None,
        server_key: str | None = None,
        timeout: float | None = None,
        connect_timeout: float = 5.0,
    ) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        key = os.environ.get(API_KEY_VARIABLE, "") if api_key is None else api_key
        self._connect = functools.partial(
            Connection, endpoint, key.strip(), server_key, connect_timeout
        )
        self._connection: Connection | None = None  # made on first use, inside the event loop
        self._closed = False

    async def generate(self, prompt: Prompt, **options: Any) -> Any:
        """Return a `Result`; for a list of prompts or `n` above 1, a list of them."""
        results = await self._results("generate", prompt=prompt, **options)
        batched = not isinstance(prompt, str) and hasattr(prompt[0], "__len__")
        return results if batched or len(results) > 1 else results[0]

    async def chat(self, messages: Messages, **options: Any) -> Any:
        """Return a `Result`; for `n` above 1, a list of them."""
        results = await self._results("chat", messages=messages, **options)
        return results if len(results) > 1 else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Result]:
        """Yield each choice's deltas. Closing the generator cancels the request."""
        return self._stream("generate", prompt=prompt, **options)

    def stream_chat(self, messages: Messages, **options: Any) -> AsyncGenerator[Result]:
        return self._stream("chat", messages=messages, **options)

    async def abort(self, request_id: str) -> None:
        """End an SDK request. Its caller gets the output so far, with `finish_reason` "abort"."""
        await self._ask("abort", Any, request_id=request_id)

    async def server_info(self) -> dict[str, Any]:
        info: dict[str, Any] = await self._ask("server_info", dict)
        return info

    async def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None
    ) -> str:
        """Load weights from a path on the server.

        Returns their version once all replicas have it.
        """
        body = {"model_path": os.fspath(model_path), "weight_version": weight_version}
        version: str = await self._ask("update_weights_from_disk", str, **body)
        return version

    async def close(self) -> None:
        """Calls that are still open raise `ServerUnavailableError`."""
        if self._connection:
            self._connection.close()
        self._closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _call(self, method: str, answer: Any, body: dict[str, Any]) -> AsyncGenerator[Any]:
        if self._closed:
            raise ServerUnavailableError("The client was closed.")
        if self._connection is None or self._connection.closed:
            self._connection = self._connect()
        if self._connection.loop is not asyncio.get_running_loop():
            raise StrettoError("This AsyncClient is in use on another event loop.")
        timeout = body.pop("timeout", self._timeout)
        return self._connection.call(method, _encode(body), answer, timeout)

    async def _ask(self, method: str, answer: Any, /, **body: Any) -> Any:
        async with aclosing(self._call(method, answer, body)) as replies:
            return await anext(replies)

    async def _results(self, method: str, /, **body: Any) -> Any:
        if body.get("stream"):
            raise BadRequestError("For a stream, call `stream` or `stream_chat`.", 400, "stream")
        return await self._ask(method, list[Result], **body)

    async def _stream(self, method: str, /, **body: Any) -> AsyncGenerator[Result]:
        async with aclosing(self._call(method, list[Result], body | {"stream": True})) as replies:
            async for deltas in replies:
                for delta in deltas:
                    yield delta


def _encode(body: dict[str, Any]) -> bytes:
    if _is_type(model := body.get("response_format")):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": model}}
    try:
        # msgspec's encoder would turn NaN into null, which the server reads as "not given".
        text = json.dumps(
            body, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_to_json_value
        )
        return text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequestError(f"The request can't be written as JSON: {error}", 400) from None


def _is_type(value: Any) -> bool:
    """A class, or something like `list[City]`."""
    return isinstance(value, type) or get_origin(value) is not None


def _to_json_value(value: Any) -> Any:
    """Convert a Pydantic model or msgspec Struct to its JSON Schema, and an array to a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if _is_type(value):
        pydantic = hasattr(value, "model_json_schema")
        return value.model_json_schema() if pydantic else msgspec.json.schema(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
