"""The core of the front: it turns internal requests into a running `Generation`."""

import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...protocol.credentials import Keys
from ...protocol.errors import RequestError
from ...protocol.model import ModelInfo
from .engine.client import EngineClient
from .engine.generation import Generation
from .prepare.choices import PreparedPrompt, collect_within_limits, expand_choices
from .prepare.preparer import RequestPreparer
from .prepare.prompts import PromptEncoder
from .request import GenerationRequest

INLINE_BYTES = 8192  # larger requests are prepared on a thread

Value = TypeVar("Value")


class Service:
    """Shared by all routes and both transports. It knows no API."""

    def __init__(
        self, engine: EngineClient, model: ModelInfo, encoder: PromptEncoder, keys: Keys
    ) -> None:
        self.engine = engine
        self.model = model
        self.encoder = encoder
        self.keys = keys
        self.preparer = RequestPreparer(engine.directory.engine, model, encoder)
        self.settings = engine.directory.engine.settings
        self.model_name = self.settings.served_model_name
        seed = self.settings.seed
        self._seeds = random.Random(None if seed is None else f"{seed}/{engine.rank}")
        self._threads = ThreadPoolExecutor(4, "prepare")

    async def start(
        self, translate: Callable[[], Iterable[GenerationRequest]], size: int
    ) -> Generation:
        """Prepare the requests that `translate` makes of a body of `size` bytes, and submit them.

        They form one generation, in which they succeed or fail together. There are several only
        when the prompts of a batch have different options. `translate` is a function so that,
        for a large body, it runs off the event loop too.
        """

        def prepare() -> list[PreparedPrompt]:
            return collect_within_limits(
                prompt for request in translate() for prompt in self.preparer.prepare(request)
            )

        prompts = await self.offload(size, prepare)
        return self.engine.submit([expand_choices(prompt, self._seeds) for prompt in prompts])

    async def offload(self, size: int, work: Callable[[], Value]) -> Value:
        """Run `work`, on a thread if it would otherwise hold up the event loop.

        `size` is its cost, as the number of bytes that could be tokenized in the same time.
        """
        if size <= INLINE_BYTES:
            return work()
        return await self.engine.loop.run_in_executor(self._threads, work)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"The model {name[:200]!r} does not exist. This server has {self.model_name!r}.",
                "model",
                404,
            )
