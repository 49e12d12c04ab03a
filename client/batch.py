"""What `batch` has in common in both clients: its window of requests, and its progress bar."""

import asyncio
import concurrent.futures
import datetime
import shutil
import sys
import time
from collections import deque
from collections.abc import Sized
from typing import Any, Generic, Self, TypeVar

from .errors import StrettoError

DEFAULT_WINDOW = 2048  # several full batches of a GPU, so that one long reply doesn't idle it

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1

AnyFuture = TypeVar("AnyFuture", asyncio.Future[Any], concurrent.futures.Future[Any])


class RequestWindow(Generic[AnyFuture]):
    """The requests that are started and not yet yielded, in order. Leaving it cancels them."""

    def __init__(self, size: int, requests: object, progress: bool) -> None:
        if size < 1:
            raise ValueError(f"`window` must be at least 1, not {size}.")
        self.futures: deque[AnyFuture] = deque()
        self._size = size
        self._bar = None
        if progress and sys.stderr and sys.stderr.isatty():
            self._bar = _ProgressBar(len(requests) if isinstance(requests, Sized) else None)

    @property
    def must_yield(self) -> bool:
        """Whether the oldest result goes out before another request is taken."""
        return len(self.futures) >= self._size or self.futures[0].done()

    def pop(self, outcome: Any) -> Any:
        """Drop the oldest request, which has ended with `outcome`, and return that."""
        self.futures.popleft()
        if self._bar:
            self._bar.advance(failed=isinstance(outcome, StrettoError))
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self.futures:
            future.cancel()
        if self._bar:
            self._bar.draw(end="\n")


class _ProgressBar:
    """One line on standard error. It uses no library, since the SDK may need no further one."""

    def __init__(self, total: int | None) -> None:
        self._total, self._done, self._failed = total, 0, 0
        self._started = self._drawn = time.monotonic()
        self.draw()

    def advance(self, failed: bool) -> None:
        self._done += 1
        self._failed += failed
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self.draw()

    def draw(self, end: str = "") -> None:
        self._drawn = time.monotonic()
        done, total = self._done, self._total
        rate = done / max(self._drawn - self._started, 1e-9)
        line = f"{done:,} done"
        if total:
            line = f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done:,} of {total:,} done"
        line += f", {self._failed:,} failed, {rate:,.1f}/s"
        if total and 0 < done < total:
            line += f", {datetime.timedelta(seconds=round((total - done) / rate))} left"
        columns = shutil.get_terminal_size().columns - 1  # a line that wraps can't be redrawn
        print(f"\r{line[:columns]}\x1b[K", end=end, file=sys.stderr, flush=True)
