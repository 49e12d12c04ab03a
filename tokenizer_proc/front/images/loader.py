"""Gets a request's images decoded and resized, in processes that may crash or be killed."""

import asyncio
import hashlib
import time
import urllib.parse
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ....protocol.cores import usable_cores
from ....protocol.errors import RequestError
from ....protocol.mailbox import decoder, encode
from ....protocol.metrics import Meter
from ....protocol.recoveries import Recovery, recovered
from ....protocol.settings import Settings
from ....protocol.vision import Pixels, VisionSpec
from ..pipes import PipedProcess
from ..request import ImageLayout, ImageSource
from .fetching import ImageFetcher
from .jobs import ImageJob, ImageOutcome

PROCESS_SECONDS = 60  # after this long over one image, a process counts as hung
MAX_REQUEST_BYTES = 2**30  # of one request's resized images
MAX_OPEN_BYTES = 2**32  # of all open requests' images. Beyond it, further requests wait.
_REQUESTS_AT_ONCE = 32  # of those with URLs to fetch, and as many without
_RETRY_SECONDS = 0.02


@dataclass(eq=False)
class LoadedImage:
    """Whoever holds one keeps its digest in `ImageLoader.by_digest`."""

    pixels: Pixels

    @property
    def layout(self) -> ImageLayout:
        return ImageLayout(self.pixels.digest, self.pixels.tokens, self.pixels.grid)


class ImageLoader:
    def __init__(
        self, spec: VisionSpec, settings: Settings, meter: Meter, open_bytes: Callable[[], int]
    ) -> None:
        self.by_digest = weakref.WeakValueDictionary[bytes, LoadedImage]()
        self._setup = encode(replace(spec, config={}))
        self._meter, self._open_bytes = meter, open_bytes
        self._fetcher = ImageFetcher(settings)
        self._count = settings.image_processes or min(max(usable_cores() // 4, 1), 8)
        self._threads = ThreadPoolExecutor(self._count, "image")
        self._free_processes = asyncio.Semaphore(self._count)
        self._idle = [self._new_process() for _ in range(self._count)]
        self._turns = [asyncio.Semaphore(_REQUESTS_AT_ONCE) for _ in range(2)]
        self._cache = OrderedDict[bytes, LoadedImage]()  # the least recently used first
        self._cache_room = int(settings.mm_processor_cache_gb * 2**30)
        self._under_way: dict[bytes, asyncio.Event] = {}

    async def load(self, sources: list[ImageSource]) -> dict[bytes, LoadedImage]:
        """Return the image of each source's key. The first that fails stops the others."""
        loaded: dict[bytes, LoadedImage] = {}
        remaining = iter(sources)

        async def work() -> None:
            for source in remaining:
                try:
                    loaded[source.key] = await self._load(source)
                except RequestError as error:
                    self._meter.add("images_total", 1, "refused")
                    raise source.refusal(error.failure.message) from None
                if sum(each.pixels.patches.nbytes for each in loaded.values()) > MAX_REQUEST_BYTES:
                    raise source.refusal(
                        f"brings the resized images over {MAX_REQUEST_BYTES} bytes."
                    )

        async with self._turns[all(source.is_inline for source in sources)]:
            while self._open_bytes() > MAX_OPEN_BYTES:
                await asyncio.sleep(_RETRY_SECONDS)
            tasks = [asyncio.create_task(work()) for _ in sources[: self._count + 1]]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        return loaded

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()
        await self._fetcher.close()

    async def _load(self, source: ImageSource) -> LoadedImage:
        """A fetched file is cached by its content, since what a URL holds can change."""
        key, data = source.key, None
        if not source.is_inline:
            data = await self._fetcher.fetch(source.url)
            key = (await asyncio.to_thread(hashlib.sha256, data)).digest() + source.salt.encode()
        while other := self._under_way.get(key):
            await other.wait()
        if image := self._cache.get(key):
            self._cache.move_to_end(key)
            self._meter.add("images_total", 1, "cached")
            return image
        self._under_way[key] = asyncio.Event()
        try:
            async with self._free_processes:
                pixels = await self._process(source, data)
        finally:
            self._under_way.pop(key).set()
        image = self._cache[key] = self.by_digest.setdefault(pixels.digest, LoadedImage(pixels))
        self._cache_room -= pixels.patches.nbytes
        while self._cache_room < 0:
            self._cache_room += self._cache.popitem(last=False)[1].pixels.patches.nbytes
        self._meter.add("images_total", 1, "processed")
        return image

    async def _process(self, source: ImageSource, data: bytes | None) -> Pixels:
        """A process's death may not be this image's fault, so it is tried again in a new one."""
        loop, started = asyncio.get_running_loop(), time.monotonic()
        for retry in (False, True):
            process = self._idle.pop() if self._idle and not retry else self._new_process()
            asked = loop.run_in_executor(self._threads, _ask, process, source, data)
            try:
                async with asyncio.timeout(PROCESS_SECONDS):
                    outcome, patches = await asyncio.shield(asked)
            except asyncio.CancelledError:  # most images take less time than a new process would
                await self._finish(process, asked)
                raise
            except (EOFError, OSError) as error:  # a timeout is an OSError
                process.stop()
                asked.cancel()
                last = retry or isinstance(error, TimeoutError)
                kind: Recovery = "crashing_request" if last else "helper_restart"
                recovered(kind, "An image process died or hung")
                if last:
                    break
                continue
            self._idle.append(process)
            if outcome.problem:
                raise RequestError(outcome.problem)
            self._meter.observe("image_processing_seconds", time.monotonic() - started)
            values = np.frombuffer(patches, np.uint8).reshape(outcome.shape)
            return Pixels(outcome.digest, outcome.tokens, outcome.grid, values)
        raise RequestError("crashes or hangs the process that decodes it.")

    async def _finish(
        self, process: PipedProcess, asked: asyncio.Future[tuple[ImageOutcome, bytes]]
    ) -> None:
        """Keep the process if it answers soon. Nobody wants that answer."""
        try:
            await asyncio.wait_for(asked, 1)
        except (EOFError, OSError, asyncio.CancelledError):
            process.stop()
        else:
            self._idle.append(process)

    def _new_process(self) -> PipedProcess:
        process = PipedProcess(f"{__package__}.process", self._setup)
        process.send()  # it fits the pipe, and the process can then get ready
        return process


def _ask(
    process: PipedProcess, source: ImageSource, data: bytes | None
) -> tuple[ImageOutcome, bytes]:
    is_base64 = False
    if data is None:
        kind, _, payload = source.url.partition(",")  # the media type is often wrong, and not read
        is_base64 = kind.rstrip().lower().endswith(";base64")
        data = payload.encode() if is_base64 else urllib.parse.unquote_to_bytes(payload)
    outcome, patches = process.ask(encode(ImageJob(source.salt, is_base64)), data)
    return decoder(ImageOutcome).decode(outcome), patches
