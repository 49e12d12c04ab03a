"""The pool of compiler processes. A bad grammar stalls or crashes one of them, and not a worker."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ...protocol.control import Message
from ...protocol.grammars import CompilerResult, ReplaceCompiler, TryGrammar, TryValidation

CompileError = Literal["no compiler", "timeout", "crash"]


@dataclass
class Task:
    message: TryGrammar | TryValidation
    finish: Callable[["Task", CompilerResult | CompileError], None]
    # First for the wait in the queue, then reset when a compiler takes the task.
    deadline: float = 0.0
    crashed: bool = False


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
        self._queue: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        task.deadline = self._clock() + self._timeout
        self._queue.append(task)
        self._assign()

    def receive(self, result: CompilerResult) -> None:
        if task := self._busy.pop(result.compiler, None):  # else it has timed out
            self._idle.append(result.compiler)
            self._assign()
            task.finish(task, result)

    def meet(self, compilers: list[str]) -> None:
        """Update the list of live compilers, and retry or fail the tasks of those that died."""
        self._idle = [c for c in compilers if c in self._idle or c not in self._known]
        self._known = set(compilers)
        for task in [self._busy.pop(c) for c in list(self._busy) if c not in self._known]:
            if task.crashed:
                task.finish(task, "crash")
            else:  # one crash may not be the grammar's fault
                task.crashed = True
                self.submit(task)
        self._assign()

    def next_deadline(self) -> float | None:
        tasks = [*self._busy.values(), *([self._queue[0]] if self._queue else [])]
        return min((task.deadline for task in tasks), default=None)

    def expire(self) -> None:
        now = self._clock()
        for compiler in [c for c, task in self._busy.items() if task.deadline <= now]:
            task = self._busy.pop(compiler)
            self._send(self._supervisor, ReplaceCompiler(compiler))
            task.finish(task, "timeout")
        while self._queue and self._queue[0].deadline <= now:
            task = self._queue.popleft()
            task.finish(task, "no compiler")

    def _assign(self) -> None:
        while self._idle and self._queue:
            compiler, task = self._idle.pop(), self._queue.popleft()
            task.deadline = self._clock() + self._timeout
            self._busy[compiler] = task
            self._send(compiler, replace(task.message, reply_to=self._inbox))
