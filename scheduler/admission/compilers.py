"""The pool of compiler processes. A bad grammar stalls or crashes one of them, and not a worker.

A task is blamed only for the CPU time that it uses, and for crashes that come from within. If its
compiler is frozen or killed, it goes to another.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ...protocol.control import Message
from ...protocol.grammars import (
    CompilerCrashed,
    CompilerResult,
    CompilerStarted,
    CompilerUsage,
    MeasureCompiler,
    ReplaceCompiler,
    TryGrammar,
    TryValidation,
)
from ...protocol.recoveries import recovered

CompileError = Literal["no compiler", "timeout", "crash", "lost"]
CompilerNews = CompilerResult | CompilerStarted | CompilerUsage | CompilerCrashed

_MAX_CRASHES, _MAX_ATTEMPTS = 2, 3
_MEASURE_SECONDS = 1.0  # between two looks at a late compiler's CPU time
_BUSY_SHARE = 0.9  # of the time limit: so much CPU time counts as all of it
_SWEEPS_PER_TIMEOUT = 20


@dataclass(eq=False)
class Task:
    message: TryGrammar | TryValidation
    finish: Callable[["Task", CompilerResult | CompileError], None]
    wanted: Callable[[], bool] = lambda: True  # someone still waits for it
    # It is for a request that was accepted earlier, and so must not fail for a busy server.
    owed: Callable[[], bool] = lambda: False
    since: float = 0.0  # when it joined the queue, and then when a compiler took it
    measure_at: float = 0.0
    cpu_at_start: float | None = None  # None until its compiler has begun
    cpu_at_last_look: float | None = None
    attempts: int = 0  # that a compiler began, and didn't finish
    crashes: int = 0


class CompilerPool:
    def __init__(
        self,
        timeout: float,
        send: Callable[[str, Message], None],
        inbox: str,
        supervisor: str,
        clock: Callable[[], float],
    ) -> None:
        self._timeout = timeout
        self._send = send
        self._inbox = inbox
        self._supervisor = supervisor
        self._clock = clock
        self._known: set[str] = set()  # compilers, by address
        self._idle: list[str] = []
        self._busy: dict[str, Task] = {}
        self._measured: set[str] = set()  # whose `CompilerUsage` is on its way
        self._queue: deque[Task] = deque()
        self._progress_at = self._sweep_at = clock()

    @property
    def busy(self) -> bool:
        return bool(self._busy or self._queue)

    def submit(self, task: Task) -> None:
        task.since = self._clock()
        self._queue.append(task)
        self._assign()

    def receive(self, news: CompilerNews) -> None:
        if (task := self._busy.get(news.compiler)) is None:
            return
        match news:
            case CompilerStarted():
                task.cpu_at_start = news.cpu_seconds
            case CompilerCrashed():
                task.crashes += 1
            case CompilerUsage() if news.compiler in self._measured:
                self._judge(task, news)
            case CompilerResult():
                self._take_task(news.compiler)
                self._idle.append(news.compiler)
                self._progress_at = self._clock()
                self._assign()
                task.finish(task, news)

    def meet(self, compilers: list[str]) -> None:
        """Update the list of live compilers, and retry or fail the tasks of those that died."""
        if not self._known:
            self._progress_at = self._clock()  # the queue has waited for a restart
        self._idle = [c for c in compilers if c in self._idle or c not in self._known]
        self._known = set(compilers)
        for compiler in [c for c in self._busy if c not in self._known]:
            self._retry(self._take_task(compiler))
        self._assign()

    def next_deadline(self) -> float | None:
        times = [task.measure_at for c, task in self._busy.items() if c not in self._measured]
        return min([*times, self._sweep_at] if self._queue else times, default=None)

    def expire(self) -> None:
        now = self._clock()
        for compiler, task in self._busy.items():
            if task.measure_at <= now and compiler not in self._measured:
                self._measured.add(compiler)
                self._send(self._supervisor, MeasureCompiler(compiler, self._inbox))
        if self._queue and self._sweep_at <= now:
            self._sweep_at = now + self._timeout / _SWEEPS_PER_TIMEOUT
            if expired := {task: None for task in self._queue if self._has_expired(task, now)}:
                self._queue = deque(task for task in self._queue if task not in expired)
                for task in expired:
                    task.finish(task, "no compiler")

    def _has_expired(self, task: Task, now: float) -> bool:
        """A task waits for as long as the queue moves."""
        if now < task.since + self._timeout:
            return False
        blocked = bool(self._known) and now >= self._progress_at + self._timeout
        return not task.wanted() or (blocked and not task.owed())

    def _judge(self, task: Task, usage: CompilerUsage) -> None:
        """Its compiler is late: because of the task, because it is frozen, or on a busy host."""
        compiler, now = usage.compiler, self._clock()
        self._measured.remove(compiler)
        limit = self._timeout * (2 if task.owed() else 1)
        if task.cpu_at_start is None or usage.cpu_seconds == task.cpu_at_last_look:
            self._send(self._supervisor, ReplaceCompiler(compiler, "does not answer"))
            self._retry(self._take_task(compiler))
            self._assign()
        elif min(now - task.since, (usage.cpu_seconds - task.cpu_at_start) / _BUSY_SHARE) >= limit:
            self._send(self._supervisor, ReplaceCompiler(compiler, "is past its deadline"))
            task.finish(self._take_task(compiler), "timeout")
        else:
            task.cpu_at_last_look, task.measure_at = usage.cpu_seconds, now + _MEASURE_SECONDS

    def _take_task(self, compiler: str) -> Task:
        self._measured.discard(compiler)
        return self._busy.pop(compiler)

    def _retry(self, task: Task) -> None:
        task.attempts += task.cpu_at_start is not None
        if task.crashes >= _MAX_CRASHES:
            task.finish(task, "crash")
        elif task.attempts >= _MAX_ATTEMPTS:
            task.finish(task, "lost")
        else:
            recovered("compile_retry", "A compiler was lost, and another will do its task")
            task.since = self._progress_at = self._clock()
            self._queue.appendleft(task)

    def _assign(self) -> None:
        while self._idle and self._queue:
            compiler, task = self._idle.pop(), self._queue.popleft()
            task.since, task.cpu_at_start, task.cpu_at_last_look = self._clock(), None, None
            task.measure_at = task.since + self._timeout
            self._busy[compiler] = task
            self._send(compiler, replace(task.message, reply_to=self._inbox))
