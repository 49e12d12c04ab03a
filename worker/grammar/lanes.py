"""Threads for matcher work. A native call can't be interrupted, so a slow one is left behind."""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ...grammar.engines import Engines, Filler, Grammar, Matcher

PATIENCE = 0.02  # seconds that one mask may hold up other rows


class Run(NamedTuple):
    matcher: Matcher
    unfed: list[int]  # committed tokens that it has yet to take
    draft: list[int] = []


def _allows(mask: np.ndarray, token_ids: list[int]) -> bool:
    """Whether there is a first token, and the mask has it."""
    return bool(token_ids and mask[token_ids[0] // 32] >> token_ids[0] % 32 & 1)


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

    def fill(self, runs: list[Run]) -> Future[tuple[set[int], list[list[int]]]]:
        """The result is the runs that failed, and each run's masks as rows of `bits`.

        Row i is that of run i. A draft has masks for as long as the grammar allows its tokens.
        """
        return self._thread.submit(self._fill, runs)

    def forced_text(self, runs: list[Run]) -> Future[list[bytes]]:
        def work() -> list[bytes]:
            failed = self._feed(runs)
            return [b"" if i in failed else run.matcher.forced_text() for i, run in enumerate(runs)]

        return self._thread.submit(work)

    def _feed(self, runs: list[Run]) -> set[int]:
        failed = {
            i
            for i, run in enumerate(runs)
            if len(run.unfed) > 1 and not run.matcher.advance(run.unfed)
        }
        single = [i for i, run in enumerate(runs) if len(run.unfed) == 1]
        matchers, token_ids = [runs[i].matcher for i in single], [runs[i].unfed[0] for i in single]
        return failed | {single[i] for i in self._filler.advance(matchers, token_ids)}

    def _fill(self, runs: list[Run]) -> tuple[set[int], list[list[int]]]:
        bits = self.bits.numpy()
        failed = self._feed(runs).union(self._filler.fill([run.matcher for run in runs], bits))
        masks, used = [[i] for i in range(len(runs))], len(runs)
        going = [i for i, run in enumerate(runs) if run.draft and i not in failed]
        drafted = list(going)
        for depth in itertools.count():
            going = [i for i in going if _allows(bits[masks[i][-1]], runs[i].draft[depth:])]
            if not going:
                break
            step = [Run(runs[i].matcher, runs[i].draft[depth : depth + 1]) for i in going]
            broken = self._feed(step).union(
                self._filler.fill([s.matcher for s in step], bits[used:])
            )
            for number, i in enumerate(going):
                masks[i].append(used + number)
            used += len(going)
            failed |= {going[number] for number in broken}
            going = [i for i in going if i not in failed]
        for i in set(drafted) - failed:
            runs[i].matcher.rollback(len(masks[i]) - 1)
        return failed, masks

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
