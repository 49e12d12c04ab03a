"""The synchronous SDK, which runs an `AsyncClient` on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from ..protocol.sdk import Result
from .asynchronous import AsyncClient, Messages, PauseMode, Prompt, Requests, Texts, batch_outcome
from .batch import DEFAULT_WINDOW, RequestWindow
from .errors import ServerUnavailableError, StrettoError
from .requests import encode_batch_item

Value = TypeVar("Value")


class Client:
    """Has the methods of `AsyncClient`. Any number of threads may share one."""

    def __init__(
        self,
        endpoint: str,
        *,
        api_key: str | None = None,
        server_key: str | None = None,
        timeout: float | None = None,
        connect_timeout: float = 5.0,
    ) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        self._client = AsyncClient(
            endpoint,
            api_key=api_key,
            server_key=server_key,
            timeout=timeout,
            connect_timeout=connect_timeout,
        )
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()  # no work may be handed to a loop that is stopping
        self._closed = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="stretto", daemon=True)
        self._thread.start()

    def generate(self, prompt: Prompt, **options: Any) -> Any:
        return self._run(self._client.generate(prompt, **options))

    def chat(self, messages: Messages, **options: Any) -> Any:
        return self._run(self._client.chat(messages, **options))

    def embed(self, input: Prompt | Messages, **options: Any) -> Any:
        return self._run(self._client.embed(input, **options))

    def classify(self, input: Prompt | Messages, **options: Any) -> Any:
        return self._run(self._client.classify(input, **options))

    def score(self, queries: Texts, documents: Texts, **options: Any) -> Any:
        return self._run(self._client.score(queries, documents, **options))

    def rerank(self, query: str, documents: Texts, **options: Any) -> Any:
        return self._run(self._client.rerank(query, documents, **options))

    def batch(
        self, requests: Requests, *, window: int = DEFAULT_WINDOW, progress: bool = True
    ) -> Generator[Any]:
        # `requests` is read on the caller's thread: it may be a cursor, or use this client.
        source = iter(requests)
        with RequestWindow[Future[Any]](window, requests, progress) as started:
            while True:
                try:
                    item = encode_batch_item(next(source), self._timeout)
                except Exception as end:  # even if `requests` fails, no earlier result is lost
                    while started.futures:
                        yield started.pop(started.futures[0].result())
                    if isinstance(end, StopIteration):
                        return
                    raise
                started.futures.append(self._start(batch_outcome(self._client, item)))
                if started.must_yield:
                    yield started.pop(started.futures[0].result())

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Result]:
        return self._iterate(self._client.stream(prompt, **options))

    def stream_chat(self, messages: Messages, **options: Any) -> Generator[Result]:
        return self._iterate(self._client.stream_chat(messages, **options))

    def abort(self, request_id: str) -> None:
        self._run(self._client.abort(request_id))

    def server_info(self) -> dict[str, Any]:
        return self._run(self._client.server_info())

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None
    ) -> str:
        return self._run(self._client.update_weights_from_disk(model_path, weight_version))

    def pause(self, mode: PauseMode = "keep", clear_cache: bool = True) -> None:
        self._run(self._client.pause(mode, clear_cache))

    def resume(self) -> None:
        self._run(self._client.resume())

    def sleep(self, tags: Sequence[str] = (), mode: PauseMode = "keep") -> None:
        self._run(self._client.sleep(tags, mode))

    def wake_up(self, tags: Sequence[str] = ()) -> None:
        self._run(self._client.wake_up(tags))

    def call(self, method: str, /, **body: Any) -> Any:
        return self._run(self._client.call(method, **body))

    def close(self) -> None:
        with self._lock:
            if self._closed or not self._thread.is_alive():
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _shut_down(self) -> None:
        await self._client.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _start(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        with self._lock:
            if self._closed:
                work.close()
                raise ServerUnavailableError("The client was closed.")
            if not self._thread.is_alive():
                work.close()
                raise StrettoError("A Client does not survive a fork. Make one in each process.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this cancels the request

    def _iterate(self, deltas: AsyncGenerator[Result]) -> Generator[Result]:
        # Closing this generator drops the reference to `deltas`, which the event loop then closes.
        async def advance() -> Result | None:
            return await anext(deltas, None)

        while (delta := self._run(advance())) is not None:
            yield delta
