"""Threads for matcher work. A native call can't be interrupted, so a slow one is left behind."""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ...grammar.engines import Engines, Filler, Grammar, Matcher

PATIENCE = 0.02  # seconds that one mask may hold up other rows


@dataclass
class SoloMask:
    matcher: Matcher
    bits: np.ndarray | None  # None if the matcher failed
    seconds: float


class FastLane:
    """Advances many matchers and fills their masks, with one native parallel call for each."""

    def __init__(self, engines: Engines, threads: int, size: tuple[int, int], pinned: bool) -> None:
        self.bits = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        self._filler = engines.filler(threads)
        self._thread = ThreadPoolExecutor(1, "masks")

    def submit(self, matchers: list[Matcher], token_ids: list[int]) -> Future[set[int]]:
        """`token_ids` advance the first so many matchers. The result is the indices that failed."""

        def work() -> set[int]:
            failed = self._filler.advance(matchers[: len(token_ids)], token_ids)
            return {*failed, *self._filler.fill(matchers, self.bits.numpy())}

        return self._thread.submit(work)

    def abandon(self) -> None:
        self._thread.shutdown(wait=False)


class SlowLane:
    """Works on one row at a time. A row that keeps the thread too long may keep it for good."""

    def __init__(self, engines: Engines, words: int) -> None:
        self._engines = engines
        self._words = words
        self._queue: deque[tuple[Future[SoloMask], Grammar, Matcher | None, list[int]]] = deque()
        self._newest: threading.Thread | None = None
        self._last_start = 0.0

    def submit(
        self, grammar: Grammar, matcher: Matcher | None, token_ids: list[int]
    ) -> Future[SoloMask]:
        """Feed the tokens to the matcher, or to a new one, and fill its mask."""
        future = Future[SoloMask]()
        self._queue.append((future, grammar, matcher, token_ids))
        return future

    def keep_moving(self) -> None:
        now = time.monotonic()
        working = self._newest and self._newest.is_alive() and now - self._last_start < PATIENCE
        if self._queue and not working:
            self._last_start = now
            self._newest = threading.Thread(target=self._work, name="slow masks", daemon=True)
            self._newest.start()

    def _work(self) -> None:
        filler = self._engines.filler(1)
        while True:
            try:
                future, grammar, matcher, token_ids = self._queue.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                self._last_start = time.monotonic()
                try:
                    future.set_result(self._fill(filler, matcher or grammar.matcher(), token_ids))
                except BaseException as error:  # a Rust panic is no Exception
                    future.set_exception(error)

    def _fill(self, filler: Filler, matcher: Matcher, token_ids: list[int]) -> SoloMask:
        bits = np.empty((1, self._words), np.int32)
        replayed = matcher.advance(token_ids[:-1])
        start = time.monotonic()
        failed = not (replayed and matcher.advance(token_ids[-1:])) or filler.fill([matcher], bits)
        return SoloMask(matcher, None if failed else bits[0], time.monotonic() - start)
