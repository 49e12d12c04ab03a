"""Threads for matcher work. A native call can't be interrupted, so a slow one is left behind."""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from ...grammar.engines import Engines, Filler, Grammar, Matcher

MASK_TIMEOUT = 0.02  # seconds that one mask may hold up other rows
_TIMEOUT_PER_MASK = 0.001  # seconds, shared among the threads
ROWS_PER_THREAD = 24  # waking one more costs as much as several masks
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


class Runs(NamedTuple):
    """One entry for each matcher."""

    matchers: list[Matcher]
    unfed: list[list[int]]  # committed tokens that it has yet to take
    drafts: list[list[int]]  # empty if none has a draft

    def part(self, start: int, stop: int) -> "Runs":
        return Runs(self.matchers[start:stop], self.unfed[start:stop], self.drafts[start:stop])


class DraftMask(NamedTuple):
    run: int
    depth: int  # how many of its draft tokens come before
    line: int  # of `BatchedMaskFiller.bits`


@dataclass
class RowMask:
    matcher: Matcher
    bits: np.ndarray | None  # None if the matcher failed
    seconds: float


def _allows(mask: np.ndarray, token_ids: list[int]) -> bool:
    """Whether there is a first token, and the mask has it."""
    return bool(token_ids and mask[token_ids[0] // 32] >> token_ids[0] % 32 & 1)


class _MaskThread:
    """A thread that stays. An executor's futures would cost more than its share of the masks."""

    def __init__(self) -> None:
        self.jobs = SimpleQueue[Callable[[], Any] | None]()
        self.results = SimpleQueue[Any]()
        self._thread = threading.Thread(target=self._work, name="masks", daemon=True)
        self._thread.start()
        self._core = -1

    def pin_to_current_core(self) -> None:
        """To the core of the caller, who is about to wait. An idle one takes 0.1 ms to wake."""
        if (core := _current_core()) != self._core and self._thread.native_id:
            self._core = core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._thread.native_id, {core})

    def _work(self) -> None:
        while job := self.jobs.get():
            try:
                result = job()
            except BaseException as error:  # a Rust panic is no Exception
                result = error
            del job  # or freeing its arguments would hold up the next
            self.results.put(result)


class BatchedMaskFiller:
    """Advances many matchers and fills their masks, a share on each thread.

    Its methods raise if a share is late or breaks. The lane must then be abandoned.
    """

    def __init__(self, engines: Engines, threads: int, size: tuple[int, int], pinned: bool) -> None:
        self.bits = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        self.lines = self.bits.numpy()
        self._filler = engines.filler(threads)
        self._threads = [_MaskThread() for _ in range(threads)]

    def fill(self, runs: Runs) -> tuple[list[int], list[DraftMask]]:
        """Line i of `bits` is for run i. Returns the runs that failed, and the masks of drafts.

        A draft has masks for as long as the grammar allows its tokens.
        """
        jobs, parts, spare, masks = [], self._parts(runs), len(runs.matchers), list[DraftMask]()
        for start, part in parts:
            job = functools.partial(self._fill, part, start, spare, masks)
            jobs.append(self._prepared(part, start) or job)
            spare += sum(map(len, part.drafts))
        results = zip(parts, self._run(jobs, spare), strict=True)
        return [start + i for (start, _), failed in results for i in failed], masks

    def forced_text(self, runs: Runs) -> list[bytes]:
        jobs = [functools.partial(self._force, part) for _, part in self._parts(runs)]
        return [text for texts in self._run(jobs, len(runs.matchers)) for text in texts]

    def abandon(self) -> None:
        for thread in self._threads:
            thread.jobs.put(None)

    def _parts(self, runs: Runs) -> list[tuple[int, Runs]]:
        count = len(runs.matchers)
        size = -(-count // min(-(-count // ROWS_PER_THREAD), len(self._threads)))
        return [(start, runs.part(start, start + size)) for start in range(0, count, size)]

    def _prepared(self, runs: Runs, first: int) -> Callable[[], Iterable[int]] | None:
        """The usual share, with its Python done here. Threads that run any queue for the GIL."""
        if any(runs.drafts) or set(map(len, runs.unfed)) != {1}:
            return None
        token_ids = [token_id for (token_id,) in runs.unfed]
        return self._filler.prepare(runs.matchers, token_ids, self.lines[first:])

    def _run(self, jobs: Sequence[Callable[[], Any]], masks: int) -> list[Any]:
        deadline = time.monotonic() + MASK_TIMEOUT + _TIMEOUT_PER_MASK * masks / len(jobs)
        self._threads[0].pin_to_current_core()
        for i in reversed(range(len(jobs))):
            self._threads[i].jobs.put(jobs[i])
        results = []
        for thread in self._threads[: len(jobs)]:
            results.append(thread.results.get(timeout=max(deadline - time.monotonic(), 0)))
            if isinstance(results[-1], BaseException):
                raise results[-1]
        return results

    def _feed(self, matchers: list[Matcher], unfed: list[list[int]]) -> set[int]:
        single = [i for i, token_ids in enumerate(unfed) if len(token_ids) == 1]
        failed = {i for i, ids in enumerate(unfed) if len(ids) > 1 and not matchers[i].advance(ids)}
        refused = self._filler.advance([matchers[i] for i in single], [unfed[i][0] for i in single])
        return failed | {single[i] for i in refused}

    def _force(self, runs: Runs) -> list[bytes]:
        failed = self._feed(runs.matchers, runs.unfed)
        return [b"" if i in failed else m.forced_text() for i, m in enumerate(runs.matchers)]

    def _fill(self, runs: Runs, first: int, spare: int, masks: list[DraftMask]) -> set[int]:
        """The runs are numbered from `first`. Their drafts add `masks`, in lines from `spare`."""
        (matchers, unfed, drafts), lines = runs, self.lines
        failed = self._feed(matchers, unfed).union(self._filler.fill(matchers, lines[first:]))
        depths = dict[int, int]()
        going = {i: first + i for i, draft in enumerate(drafts) if draft}  # with their last lines
        for depth in itertools.count():
            walking = [
                i
                for i, line in going.items()
                if i not in failed and _allows(lines[line], drafts[i][depth:])
            ]
            if not walking:
                break
            walkers = [matchers[i] for i in walking]
            broken = self._filler.advance(walkers, [drafts[i][depth] for i in walking])
            broken += self._filler.fill(walkers, lines[spare:])
            failed |= {walking[number] for number in broken}
            going = {i: spare + number for number, i in enumerate(walking)}
            masks += [DraftMask(first + i, depth + 1, line) for i, line in going.items()]
            depths |= dict.fromkeys(walking, depth + 1)
            spare += len(walking)
        for i in depths.keys() - failed:
            matchers[i].rollback(depths[i])
        return failed


class PerRowMaskFiller:
    """Works on one row at a time. A row that keeps the thread too long may keep it for good."""

    def __init__(self, engines: Engines, words: int) -> None:
        self._engines = engines
        self._words = words
        self._queue: deque[tuple[Future[RowMask], Grammar, Matcher | None, list[int]]] = deque()
        self._newest: threading.Thread | None = None
        self._last_start = 0.0

    def submit(
        self, grammar: Grammar, matcher: Matcher | None, token_ids: list[int]
    ) -> Future[RowMask]:
        """Feed the tokens to the matcher, or to a new one, and fill its mask."""
        future = Future[RowMask]()
        self._queue.append((future, grammar, matcher, token_ids))
        return future

    def keep_moving(self) -> None:
        now = time.monotonic()
        working = self._newest and self._newest.is_alive() and now - self._last_start < MASK_TIMEOUT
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

    def _fill(self, filler: Filler, matcher: Matcher, token_ids: list[int]) -> RowMask:
        bits = np.empty((1, self._words), np.int32)
        replayed = matcher.advance(token_ids[:-1])
        start = time.monotonic()
        failed = not (replayed and matcher.advance(token_ids[-1:])) or filler.fill([matcher], bits)
        return RowMask(matcher, None if failed else bits[0], time.monotonic() - start)
