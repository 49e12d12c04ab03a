"""The SDK for asyncio."""

import asyncio
import functools
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self

from ..protocol.sdk import API_KEY_VARIABLE, Result
from .batch import DEFAULT_WINDOW, RequestWindow
from .connection import Connection
from .errors import ServerUnavailableError, StrettoError
from .requests import EncodedRequest, encode_batch_item, encode_body, encode_request

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Messages = Sequence[dict[str, Any]]
Texts = str | Sequence[str]
Requests = Iterable[Mapping[str, Any]]

_jitter = random.Random()  # the caller may have seeded the global one
PauseMode = Literal["wait", "abort", "keep"]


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
        options["prompt"] = prompt
        return await self._send(encode_request("generate", options, self._timeout))

    async def chat(self, messages: Messages, **options: Any) -> Any:
        """Return a `Result`; for `n` above 1, a list of them."""
        options["messages"] = messages
        return await self._send(encode_request("chat", options, self._timeout))

    async def embed(self, input: Prompt | Messages, **options: Any) -> Any:
        """Return a `PoolingResult` with an `embedding`; for a list of inputs, a list of them."""
        return await self._send(encode_request("embed", options | {"input": input}, self._timeout))

    async def classify(self, input: Prompt | Messages, **options: Any) -> Any:
        """Return a `PoolingResult` with `probs`; for a list of inputs, a list of them."""
        options["input"] = input
        return await self._send(encode_request("classify", options, self._timeout))

    async def score(self, queries: Texts, documents: Texts, **options: Any) -> Any:
        """Return a `PoolingResult` with a `score`; for a list of documents, a list of them."""
        options |= {"queries": queries, "documents": documents}
        return await self._send(encode_request("score", options, self._timeout))

    async def rerank(self, query: str, documents: Texts, **options: Any) -> Any:
        """Return a `PoolingResult` for each document, the most relevant first."""
        options |= {"query": query, "documents": documents}
        return await self._send(encode_request("rerank", options, self._timeout))

    async def batch(
        self,
        requests: Requests | AsyncIterable[Mapping[str, Any]],
        *,
        window: int = DEFAULT_WINDOW,
        progress: bool = True,
    ) -> AsyncGenerator[Any]:
        """Yield for each request, in order, what its method returns, or its error.

        At most `window` requests are held at once. Closing the generator cancels them.
        """
        source = _each(requests)
        with RequestWindow[asyncio.Future[Any]](window, requests, progress) as started:
            while True:
                try:
                    item = encode_batch_item(await anext(source), self._timeout)
                except Exception as end:  # even if `requests` fails, no earlier result is lost
                    while started.futures:
                        yield started.pop(await started.futures[0])
                    if isinstance(end, StopAsyncIteration):
                        return
                    raise
                started.futures.append(asyncio.create_task(batch_outcome(self, item)))
                if started.must_yield:
                    yield started.pop(await started.futures[0])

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

    async def pause(self, mode: PauseMode = "keep", clear_cache: bool = True) -> None:
        """Stop generating until `resume`. New requests wait.

        Running ones finish ("wait"), end ("abort"), or go on later ("keep"): with their KV computed
        again if `clear_cache`, and otherwise as it is.
        """
        await self.call("pause", mode=mode, clear_cache=clear_cache)

    async def resume(self) -> None:
        await self.call("resume")

    async def sleep(self, tags: Sequence[str] = (), mode: PauseMode = "keep") -> None:
        """Release the GPU's memory: that of "weights", of "kv_cache", or by default of both."""
        await self.call("sleep", tags=tags, mode=mode)

    async def wake_up(self, tags: Sequence[str] = ()) -> None:
        await self.call("wake_up", tags=tags)

    async def call(self, method: str, /, **body: Any) -> Any:
        """Call one of the wire protocol's methods that has a single reply."""
        return await self._ask(method, Any, **body)

    async def close(self) -> None:
        """Calls that are still open raise `ServerUnavailableError`."""
        if self._connection:
            self._connection.close()
        self._closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connected(self) -> Connection:
        if self._closed:
            raise ServerUnavailableError("The client was closed.")
        if self._connection is None or self._connection.closed:
            self._connection = self._connect()
        if self._connection.loop is not asyncio.get_running_loop():
            raise StrettoError("This AsyncClient is in use on another event loop.")
        return self._connection

    def _call(self, method: str, answer: Any, body: dict[str, Any]) -> AsyncGenerator[Any]:
        timeout = body.pop("timeout", self._timeout)
        return self._connected().call(method, encode_body(body), answer, timeout)

    async def _ask(self, method: str, answer: Any, /, **body: Any) -> Any:
        async with aclosing(self._call(method, answer, body)) as replies:
            return await anext(replies)

    async def _send(self, request: EncodedRequest) -> Any:
        call = self._connected().call(request.method, request.body, request.answer, request.timeout)
        async with aclosing(call) as replies:
            return request.outcome(await anext(replies))

    async def _stream(self, method: str, /, **body: Any) -> AsyncGenerator[Result]:
        async with aclosing(self._call(method, list[Result], body | {"stream": True})) as replies:
            async for deltas in replies:
                for delta in deltas:
                    yield delta


async def batch_outcome(client: AsyncClient, request: EncodedRequest | StrettoError) -> Any:
    """Return the result or the error. A full queue is waited out: the batch may fill it."""
    if isinstance(request, StrettoError):
        return request
    started, timeout, pause = time.monotonic(), request.timeout, 0.05
    while True:
        try:
            return await client._send(request)
        except StrettoError as error:
            left = None if timeout is None else timeout - (time.monotonic() - started) - pause
            if error.status != 429 or (left is not None and left <= 0):
                return error
        await asyncio.sleep(pause * _jitter.uniform(0.5, 1))
        request, pause = request._replace(timeout=left), min(pause * 2, 2)


async def _each(requests: Requests | AsyncIterable[Mapping[str, Any]]) -> AsyncGenerator[Any]:
    if isinstance(requests, AsyncIterable):
        async for request in requests:
            yield request
    else:
        for request in requests:
            yield request
            await asyncio.sleep(0)  # send it now, since the next may be slow to come
