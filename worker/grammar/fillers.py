"""Threads that advance matchers and fill their masks.

A native call can't be interrupted, so a thread that is stuck in a slow one is abandoned.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from ...grammar.engines import Engines, Filler, Grammar, Matcher
from ...protocol.recoveries import recovered

MASK_TIMEOUT = 0.02  # seconds that one mask may hold up other rows
_TIMEOUT_PER_MASK = 0.001  # seconds more for each mask that a thread has to fill
ROWS_PER_THREAD = 24  # waking another thread costs as much as several masks
_REPLAYED_PER_TIMEOUT = 256  # a matcher that is rebuilt gets the timeout again for so many tokens
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


class MatcherInputs(NamedTuple):
    """Matchers and the tokens to feed them. Each list has one entry for each matcher."""

    matchers: list[Matcher]
    pending: list[list[int]]  # committed tokens that the matcher has not yet accepted
    drafts: list[list[int]]  # an empty list if no row has a draft

    def part(self, start: int, stop: int) -> "MatcherInputs":
        return MatcherInputs(
            self.matchers[start:stop], self.pending[start:stop], self.drafts[start:stop]
        )


class DraftMask(NamedTuple):
    matcher: int  # its index in the `MatcherInputs`
    depth: int  # the number of draft tokens before this mask
    line: int  # the mask's line in `BatchedMaskFiller.bits`


@dataclass
class RowMask:
    matcher: Matcher
    bits: np.ndarray | None  # None if the matcher failed
    seconds: float


def _allows(mask: np.ndarray, token_ids: list[int]) -> bool:
    """Whether `token_ids` has a first token, and the mask allows it."""
    return bool(token_ids and mask[token_ids[0] // 32] >> token_ids[0] % 32 & 1)


class Stopwatch:
    """Time that the process was running. A pause of it uses no CPU time, and so doesn't count."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), time.process_time()

    @property
    def seconds(self) -> float:
        return min(time.monotonic() - self._wall, time.process_time() - self._cpu)


class LateShare:
    """One thread's share of a batch, which was not done in time or has raised."""

    def __init__(self, indices: range, results: SimpleQueue[Any], fills: bool) -> None:
        self.indices = indices  # in the `MatcherInputs`
        self.late_at, self.stopwatch = time.monotonic(), Stopwatch()
        self._results, self._fills = results, fills
        self._intact: bool | None = None

    def intact(self, wait: float = 0) -> bool | None:
        """Whether all its matchers have accepted their tokens. None while its thread still runs."""
        if self._intact is None:
            with contextlib.suppress(Empty):
                result = self._results.get(timeout=wait)
                failed = isinstance(result, BaseException) or (self._fills and list(result))
                self._intact = not failed
        return self._intact


class _MaskThread:
    """A long-lived thread. An executor's futures would cost more than a thread's share of masks."""

    def __init__(self) -> None:
        self.jobs = SimpleQueue[Callable[[], Any] | None]()
        self.results = SimpleQueue[Any]()
        self._thread = threading.Thread(target=self._work, name="masks", daemon=True)
        self._thread.start()
        self._core = -1

    def pin_to_current_core(self) -> None:
        """Move to the core of the caller, who is about to wait.

        An idle core takes 0.1 ms to wake.
        """
        if (core := _current_core()) != self._core and self._thread.native_id:
            self._core = core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._thread.native_id, {core})

    def _work(self) -> None:
        while job := self.jobs.get():
            try:
                result = job()
            except BaseException as error:  # a Rust panic is no Exception
                recovered("internal_error", "A batch of masks raised", error)
                result = error
            del job  # free its arguments now, or that would delay the next job
            self.results.put(result)


class BatchedMaskFiller:
    """Advances many matchers and fills their masks, with the rows split among threads.

    If a call leaves any shares in `late`, the other shares' results are good, but the filler must
    be abandoned: a late thread will still write to its buffer.
    """

    def __init__(self, engines: Engines, threads: int, size: tuple[int, int], pinned: bool) -> None:
        self.bits = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        self.lines = self.bits.numpy()
        self.late: list[LateShare] = []
        self._filler = engines.filler(threads)
        self._threads = [_MaskThread() for _ in range(threads)]

    def fill(self, inputs: MatcherInputs) -> tuple[list[int], list[DraftMask]]:
        """Write matcher i's mask to line i of `bits`, and the masks of drafts to later lines.

        Returns the indices of the matchers that failed, and where the drafts' masks are. A draft
        gets masks up to its first token that the grammar rejects.
        """
        jobs, parts, next_line, masks = (
            [],
            self._parts(inputs),
            len(inputs.matchers),
            list[DraftMask](),
        )
        for start, part in parts:
            job = functools.partial(self._fill, part, start, next_line, masks)
            jobs.append(self._prepare_native_call(part, start) or job)
            next_line += sum(map(len, part.drafts))
        results = zip(parts, self._run(jobs, parts, next_line, fills=True), strict=True)
        if self.late:
            masks = [m for m in masks if not any(m.matcher in each.indices for each in self.late)]
        return [start + i for (start, _), failed in results for i in failed], masks

    def forced_text(self, inputs: MatcherInputs) -> list[bytes]:
        parts = self._parts(inputs)
        jobs = [functools.partial(self._forced_text, part) for _, part in parts]
        results = zip(parts, self._run(jobs, parts, len(inputs.matchers), fills=False), strict=True)
        return [text for (_, part), texts in results for text in texts or [b""] * len(part.pending)]

    def abandon(self) -> None:
        for thread in self._threads:
            thread.jobs.put(None)

    def _parts(self, inputs: MatcherInputs) -> list[tuple[int, MatcherInputs]]:
        count = len(inputs.matchers)
        size = -(-count // min(-(-count // ROWS_PER_THREAD), len(self._threads)))
        return [(start, inputs.part(start, start + size)) for start in range(0, count, size)]

    def _prepare_native_call(
        self, inputs: MatcherInputs, first: int
    ) -> Callable[[], Iterable[int]] | None:
        """For the usual case of one new token a row and no drafts, do a thread's Python work here.

        Threads that ran Python would have to queue for the GIL.
        """
        if any(inputs.drafts) or set(map(len, inputs.pending)) != {1}:
            return None
        token_ids = [token_id for (token_id,) in inputs.pending]
        return self._filler.prepare(inputs.matchers, token_ids, self.lines[first:])

    def _run(
        self,
        jobs: Sequence[Callable[[], Any]],
        parts: list[tuple[int, MatcherInputs]],
        masks: int,
        fills: bool,
    ) -> list[Any]:
        """Each job's result, which is empty for a late one."""
        deadline = time.monotonic() + MASK_TIMEOUT + _TIMEOUT_PER_MASK * masks / len(jobs)
        self._threads[0].pin_to_current_core()
        for i in reversed(range(len(jobs))):
            self._threads[i].jobs.put(jobs[i])
        results = []
        for thread, (start, part) in zip(self._threads, parts, strict=False):
            try:
                result = thread.results.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                result = None
            if result is None or isinstance(result, BaseException):
                if result:
                    thread.results.put(result)  # for `LateShare.intact`
                indices, result = range(start, start + len(part.matchers)), ()
                self.late.append(LateShare(indices, thread.results, fills))
            results.append(result)
        return results

    def _feed(self, matchers: list[Matcher], pending: list[list[int]]) -> set[int]:
        single = [i for i, token_ids in enumerate(pending) if len(token_ids) == 1]
        failed = {
            i for i, ids in enumerate(pending) if len(ids) > 1 and not matchers[i].advance(ids)
        }
        refused = self._filler.advance(
            [matchers[i] for i in single], [pending[i][0] for i in single]
        )
        return failed | {single[i] for i in refused}

    def _forced_text(self, inputs: MatcherInputs) -> list[bytes]:
        failed = self._feed(inputs.matchers, inputs.pending)
        return [b"" if i in failed else m.forced_text() for i, m in enumerate(inputs.matchers)]

    def _fill(
        self, inputs: MatcherInputs, first: int, next_line: int, masks: list[DraftMask]
    ) -> set[int]:
        """Fill one thread's share, whose masks start at line `first`.

        The masks of drafts start at `next_line`, and are appended to `masks`.
        """
        (matchers, pending, drafts), lines = inputs, self.lines
        failed = self._feed(matchers, pending).union(self._filler.fill(matchers, lines[first:]))
        depths = dict[int, int]()
        # The line of each draft's latest mask.
        last_lines = {i: first + i for i, draft in enumerate(drafts) if draft}
        for depth in itertools.count():
            continuing = [
                i
                for i, line in last_lines.items()
                if i not in failed and _allows(lines[line], drafts[i][depth:])
            ]
            if not continuing:
                break
            active = [matchers[i] for i in continuing]
            broken = self._filler.advance(active, [drafts[i][depth] for i in continuing])
            broken += self._filler.fill(active, lines[next_line:])
            failed |= {continuing[number] for number in broken}
            last_lines = {i: next_line + number for number, i in enumerate(continuing)}
            masks += [DraftMask(first + i, depth + 1, line) for i, line in last_lines.items()]
            depths |= dict.fromkeys(continuing, depth + 1)
            next_line += len(continuing)
        for i in depths.keys() - failed:
            matchers[i].rollback(depths[i])
        return failed


class _RowJob(NamedTuple):
    future: Future[RowMask]
    grammar: Grammar
    matcher: Matcher | None
    token_ids: list[int]


class PerRowMaskFiller:
    """Fills one row's mask at a time, in the background.

    If a row occupies the thread for too long, the other rows get a new thread. The rows of one
    grammar occupy at most `max_threads`.
    """

    def __init__(self, engines: Engines, words: int, max_threads: int) -> None:
        self._engines = engines
        self._words = words
        self._max_threads = max_threads
        self._lock = threading.Lock()
        self._queue: deque[_RowJob] = deque()
        self._running: dict[int, tuple[_RowJob, Stopwatch]] = {}  # by thread
        self._newest: threading.Thread | None = None
        self._last_start = 0.0

    def submit(
        self, grammar: Grammar, matcher: Matcher | None, token_ids: list[int]
    ) -> Future[RowMask]:
        """Feed the tokens to the matcher, or to a new one, and fill its mask."""
        job = _RowJob(Future(), grammar, matcher, token_ids)
        with self._lock:
            self._queue.append(job)
        return job.future

    def ensure_thread(self) -> None:
        now = time.monotonic()
        if self._newest and self._newest.is_alive() and now - self._last_start < MASK_TIMEOUT:
            return
        with self._lock:
            self._queue = deque(job for job in self._queue if not job.future.cancelled())
            if not self._next_job():
                return
        self._last_start = now
        self._newest = threading.Thread(target=self._work, name="slow masks", daemon=True)
        self._newest.start()

    def stuck(self, timeout: float) -> list[Grammar]:
        """The grammar of each thread that has spent longer than this on one mask."""
        return [
            job.grammar
            for job, stopwatch in list(self._running.values())
            if stopwatch.seconds > timeout * (1 + len(job.token_ids) // _REPLAYED_PER_TIMEOUT)
        ]

    def _next_job(self) -> _RowJob | None:
        threads = Counter(job.grammar for job, _ in self._running.values())
        return next((job for job in self._queue if threads[job.grammar] < self._max_threads), None)

    def _work(self) -> None:
        filler, thread = self._engines.filler(1), threading.get_ident()
        while True:
            with self._lock:
                self._running.pop(thread, None)
                if (job := self._next_job()) is None:
                    return
                self._queue.remove(job)
                self._running[thread] = job, Stopwatch()
            if job.future.set_running_or_notify_cancel():
                self._last_start = time.monotonic()
                try:
                    matcher = job.matcher or job.grammar.matcher()
                    job.future.set_result(self._fill(filler, matcher, job.token_ids))
                except BaseException as error:  # a Rust panic is no Exception
                    recovered("internal_error", "A mask raised", error)
                    job.future.set_exception(error)

    def _fill(self, filler: Filler, matcher: Matcher, token_ids: list[int]) -> RowMask:
        bits = np.empty((1, self._words), np.int32)
        replayed = matcher.advance(token_ids[:-1])
        start = time.monotonic()
        failed = not (replayed and matcher.advance(token_ids[-1:])) or filler.fill([matcher], bits)
        return RowMask(matcher, None if failed else bits[0], time.monotonic() - start)
