"""The state machine of serving, paused and asleep. protocol/pauses.py has its messages."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from ...protocol.control import Directory, MemoryTag, Message, Pause
from ...protocol.errors import Failure
from ...protocol.metrics import Meter
from ...protocol.pauses import PauseConfirmed, PauseServer, ResumeServer, SleepServer, WakeServer
from ...protocol.sequences import Answer

PauseCall = PauseServer | ResumeServer | SleepServer | WakeServer
PauseNews = PauseCall | PauseConfirmed

_OPERATIONS = {PauseServer: "pause", ResumeServer: "resume", SleepServer: "sleep"}


class Pauses:
    """Calls apply in order. Only a wait for running requests can be cut short by a later call."""

    def __init__(self, meter: Meter, reply: Callable[[str, Message], None]) -> None:
        self.pause: Pause | None = None
        self.paused = False  # by a call of its own; sleep alone also stops requests
        self._meter, self._reply = meter, reply
        self._queue: deque[tuple[PauseCall, float]] = deque()  # each with its time of arrival
        self._active: list[tuple[PauseCall, float]] = []  # answered when the last stage ends
        self._stage: Literal["front", "scheduler"] | None = None  # who must confirm
        self._confirmed: set[int] = set()
        self._serials = itertools.count(1)
        self._aborts = self._flushes = 0
        self._released: set[MemoryTag] = set()  # once the active calls are done
        self._released_before: set[MemoryTag] = set()
        self._problem: str | None = None

    @property
    def weights_released(self) -> bool:
        return "weights" in self._released

    def handle(self, message: PauseNews) -> None:
        if not isinstance(message, PauseConfirmed):
            self._queue.append((message, time.monotonic()))
        elif self.pause and message.serial == self.pause.serial:
            self._confirmed.add(message.sender)
            if message.problem and not self._problem:  # the replicas that did wake sleep again
                self._problem, self._released = message.problem, self._released_before
                self._stop_schedulers()

    def tend(self, directory: Directory, updating: bool, starting: bool) -> None:
        """`updating` and `starting`: a weight update or a replica's start is under way."""
        while self._take_call(updating) or self._advance(directory, starting):
            pass

    def _take_call(self, updating: bool) -> bool:
        if not self._queue or self._stage == "scheduler":
            return False
        call = self._queue[0][0]
        if isinstance(call, WakeServer) and self._stage:
            return False
        if isinstance(call, ResumeServer) and self.paused and updating:
            return False
        entry = self._queue.popleft()
        if isinstance(call, ResumeServer):
            self._resume()
            self._answer(entry)
        elif isinstance(call, WakeServer):
            self._wake(call, entry)
        else:
            self._active.append(entry)
            self._hold_requests(call)
        return True

    def _hold_requests(self, call: PauseServer | SleepServer) -> None:
        clears = isinstance(call, SleepServer) or call.clears_cache
        if isinstance(call, SleepServer):
            self._released = self._released | set(call.tags)
        else:
            self.paused = True
        running = self.pause.running if self.pause else "finish"
        if call.mode == "abort":
            self._aborts, running = self._aborts + 1, "finish"
        elif call.mode == "keep":
            running = "freeze"
        if clears and running == "freeze":
            running = "retract"
        self._flushes += clears
        pause = self.pause or Pause(0, running)
        self._publish("front", replace(pause, running=running, aborts=self._aborts))

    def _resume(self) -> None:
        self.paused = False
        for entry in [each for each in self._active if isinstance(each[0], PauseServer)]:
            self._active.remove(entry)
            self._answer(entry, Failure(409, "The server was resumed before it had paused."))
        if not self._active:
            self._settle()

    def _wake(self, call: WakeServer, entry: tuple[PauseCall, float]) -> None:
        if not self._released:
            return self._answer(entry)
        self._active.append(entry)
        self._released_before = self._released
        self._released = set() if call.tags is None else self._released - set(call.tags)
        self._stop_schedulers()

    def _advance(self, directory: Directory, starting: bool) -> bool:
        if self._stage is None:
            return False
        peers = directory.find(self._stage)
        if not all(peer.id in self._confirmed for peer in peers):
            return False
        if self._stage == "front":
            self._stop_schedulers()
            return True
        # A replica that starts takes memory, and one that is down will only start after a wake.
        wakes = isinstance(self._active[0][0], WakeServer) and not self.weights_released
        if (starting and self._released) or (wakes and not peers):
            return False
        problem, self._problem = self._problem, None
        for entry in self._active:
            self._answer(
                entry, Failure(409, f"The server can't wake: {problem}") if problem else None
            )
        self._active.clear()
        self._settle()
        return True

    def _stop_schedulers(self) -> None:
        assert self.pause
        released = tuple(sorted(self._released))
        stopped = replace(self.pause, stopped=True, flushes=self._flushes, released=released)
        self._publish("scheduler", stopped)

    def _publish(self, stage: Literal["front", "scheduler"], pause: Pause) -> None:
        self.pause = replace(pause, serial=next(self._serials))
        self._stage, self._confirmed = stage, set()

    def _settle(self) -> None:
        self._stage = None
        if not self.paused and not self._released:
            self.pause = None

    def _answer(self, entry: tuple[PauseCall, float], failure: Failure | None = None) -> None:
        call, arrived_at = entry
        operation = _OPERATIONS.get(type(call), "wake")
        self._meter.observe("pause_seconds", time.monotonic() - arrived_at, operation)
        self._reply(call.reply_to, Answer(call_id=call.call_id, failure=failure))
