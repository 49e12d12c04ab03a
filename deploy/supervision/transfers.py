"""Collects a trainer's tensors into updates. protocol/transfers.py has the messages.

Nothing reaches the model before an update has ended, so one that breaks off changes nothing.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...protocol.control import Directory, Message
from ...protocol.errors import Failure
from ...protocol.metrics import Meter
from ...protocol.recoveries import recovered
from ...protocol.sequences import Answer, Call
from ...protocol.transfers import (
    BeginTransfer,
    CheckTensors,
    FinishTransfer,
    JoinTrainer,
    LeaveTrainer,
    ReceiverStatus,
    ReceiveTensors,
    ReceiveWeights,
    SentTensor,
    TensorsChecked,
    TrainerGroup,
    WeightsReceived,
)
from .receivers import Receivers
from .weight_updates import WeightUpdates

_InTurn = BeginTransfer | ReceiveWeights | FinishTransfer | LeaveTrainer
TransferNews = _InTurn | JoinTrainer | TensorsChecked | ReceiverStatus

MAX_GROUPS = 16  # a trainer has one for each of its pipeline stages
_FILE_BYTES = 128 << 20  # files are written side by side


@dataclass
class _OpenUpdate:
    """The tensors that have come since the last update ended."""

    begun: bool = False  # by `BeginTransfer`
    files: dict[str, list[str]] = field(default_factory=dict)  # each with its tensors' names
    groups: set[str] = field(default_factory=set)
    version: str | None = None
    problem: str | None = None  # some were lost, so only a whole model can still be loaded


@dataclass
class _Receipt:
    """A `ReceiveWeights` call that is under way: it is checked first, and then received."""

    call: ReceiveWeights
    receivers: Receivers
    check: CheckTensors
    deadline: float  # for the check
    asked: set[int] = field(default_factory=set)  # workers, by id
    checked: dict[int, TensorsChecked] = field(default_factory=dict)
    files: dict[str, tuple[int, int]] | None = None  # None while it is being checked
    failure: Failure | None = None


class Transfers:
    def __init__(
        self,
        folder: str,
        updates: WeightUpdates,
        start: Callable[[TrainerGroup], Receivers],
        meter: Meter,
        send: Callable[[str, Message], None],
    ) -> None:
        self.groups: dict[str, Receivers] = {}
        self._folder, self._updates, self._start = folder, updates, start
        self._meter, self._send = meter, send
        self._joining: dict[str, JoinTrainer] = {}
        self._queue: deque[_InTurn] = deque()
        self._receipt: _Receipt | None = None
        self._open = _OpenUpdate()
        self._written: set[str] = set()  # every file that may exist
        self._serials = itertools.count(1)

    def handle(self, message: TransferNews) -> None:
        if isinstance(message, JoinTrainer):
            self._join(message)
        elif isinstance(message, ReceiverStatus):
            for receivers in self.groups.values():
                if message.sender in receivers.processes:
                    receivers.note(message)
        elif not isinstance(message, TensorsChecked):
            self._queue.append(message)
        elif self._receipt and self._receipt.check.serial == message.serial:
            self._receipt.checked[message.sender] = message

    def before_resume(self) -> None:
        """SGLang's trainers mark the end of an update only by resuming."""
        self._follow_groups()
        if not (self._open.begun or self._receipt or self._queue):
            self._end_update(None)

    def tend(self, directory: Directory, paused: bool, starting: bool) -> None:
        self._follow_groups()
        while self._advance(directory, paused) if self._receipt else self._take_call(directory):
            pass
        if not starting:  # a replica that starts may be reading older files
            self._delete_unused_files()

    def close(self) -> None:
        for receivers in self.groups.values():
            receivers.stop(None)

    def _follow_groups(self) -> None:
        for name, receivers in list(self.groups.items()):
            if name in self._joining and not receivers.is_busy:
                failure = Failure(409, f"The trainer's group wasn't joined: {receivers.problem}")
                self._answer(self._joining.pop(name), failure if receivers.lost else None)
            if receivers.lost:
                self._forget(name)

    def _join(self, call: JoinTrainer) -> None:
        if (name := call.group.name) in self.groups:
            self.groups[name].stop("another group took its name")
            if earlier := self._joining.pop(name, None):
                self._answer(earlier, Failure(409, "Another group took this one's name."))
            self._forget(name)
        if len(self.groups) >= MAX_GROUPS:
            return self._answer(
                call, Failure(409, f"The server is in {MAX_GROUPS} groups already.")
            )
        if not self.groups and not self._receipt:  # a new trainer starts afresh
            self._open = _OpenUpdate()
        self.groups[name], self._joining[name] = self._start(call.group), call

    def _forget(self, name: str) -> None:
        problem = self.groups.pop(name).problem
        if name in self._open.groups and problem:
            self._spoil(problem)

    def _take_call(self, directory: Directory) -> bool:
        if not self._queue:
            return False
        match call := self._queue[0]:
            case BeginTransfer():
                self._open = _OpenUpdate(begun=True)
                self._answer(call)
            case FinishTransfer() if not self._open.begun:
                self._answer(call, Failure(409, "No weight update was started."))
            case FinishTransfer():
                self._open.version = call.version or self._open.version
                self._end_update(call)
            case _ if call.group in self._joining:
                return False
            case LeaveTrainer():  # it may have left already, since it noticed the trainer go
                if receivers := self.groups.pop(call.group, None):
                    receivers.stop(None)
                self._answer(call)
            case ReceiveWeights() if call.group not in self.groups:
                message = f"The server is in no group {call.group!r}, or the trainer has left it."
                self._answer(call, Failure(409, message))
            case ReceiveWeights():
                tensors = msgspec.msgpack.decode(call.tensors, type=list[SentTensor])
                earlier = [*itertools.chain.from_iterable(self._open.files.values())]
                check = CheckTensors(next(self._serials), directory.weights, tensors, earlier)
                deadline = time.monotonic() + directory.engine.settings.restart_timeout
                self._receipt = _Receipt(call, self.groups[call.group], check, deadline)
        self._queue.popleft()
        return True

    def _advance(self, directory: Directory, paused: bool) -> bool:
        """Returns whether the receipt has left its phase."""
        receipt = self._receipt
        assert receipt
        if receipt.files is None and not receipt.receivers.lost:
            if not self._is_checked(receipt, directory):
                return False
            self._receive(receipt)
        if receipt.receivers.is_busy:
            return False
        self._receipt, call, update = None, receipt.call, self._open
        ends = call.is_last and not paused and not update.begun
        failure = receipt.failure
        if not failure and (problem := receipt.receivers.problem):
            failure = _not_changed(409, problem)
        if failure:
            self._spoil(failure.message.partition(": ")[2])
            self._open = _OpenUpdate() if ends else update
            self._answer(call, failure)
            return True
        tensors = receipt.check.tensors
        self._meter.add("weight_transfer_bytes_total", sum(each.nbytes for each in tensors))
        for path, (first, end) in (receipt.files or {}).items():
            update.files[path] = [each.name for each in tensors[first:end]]
        update.groups.add(call.group)
        update.version = call.version or update.version
        missing = max(each.missing for each in receipt.checked.values())
        # Tensors that the check counted on may have been lost since.
        if not missing and len(receipt.check.earlier) + len(tensors) == _count(update):
            update.problem, ends = None, not update.begun
        if ends:
            self._end_update(call)
        else:
            self._send(call.reply_to, WeightsReceived(call_id=call.call_id, missing=missing))
        return True

    def _is_checked(self, receipt: _Receipt, directory: Directory) -> bool:
        """Replicas are alike, so the answers of one's ranks will do."""
        replicas: dict[int | None, list[int]] = {}
        for worker in directory.find("worker"):
            replicas.setdefault(worker.replica, []).append(worker.id)
            if worker.id not in receipt.asked:
                receipt.asked.add(worker.id)
                self._send(worker.address, receipt.check)
        if any(receipt.checked.keys() >= set(ids) for ids in replicas.values()):
            problem = next(filter(None, (each.problem for each in receipt.checked.values())), None)
            receipt.failure = _not_changed(400, problem) if problem else None
            return True
        if time.monotonic() > receipt.deadline:
            receipt.failure = _not_changed(503, "no replica was up within --restart-timeout")
        return receipt.failure is not None

    def _receive(self, receipt: _Receipt) -> None:
        """Refused tensors are received too, and dropped, since the trainer is sending them."""
        call, tensors, receivers = receipt.call, receipt.check.tensors, receipt.receivers
        receipt.files, first, size = {}, 0, 0
        for end, tensor in enumerate([] if receipt.failure else tensors, 1):
            if (size := size + tensor.nbytes) >= _FILE_BYTES or end == len(tensors):
                path = f"{self._folder}/{receipt.check.serial}-{first}.safetensors"
                receipt.files[path], first, size = (first, end), end, 0
        self._written |= receipt.files.keys()
        files, count = [*receipt.files.items()], len(receivers.processes)
        packing = call.packing or receivers.group.packing
        shares = (dict(files[i::count]) for i in range(count))
        receivers.send([ReceiveTensors(tensors, packing, call.source, each) for each in shares])

    def _spoil(self, problem: str) -> None:
        recovered("weight_transfer_dropped", f"Dropping a trainer's unfinished update: {problem}")
        self._open.files, self._open.groups, self._open.problem = {}, set(), problem

    def _end_update(self, call: Call | None) -> None:
        update, self._open = self._open, _OpenUpdate()
        if update.problem and call:
            self._answer(call, _not_changed(409, f"part of the update was lost: {update.problem}"))
        elif not update.problem and (call or update.files):
            self._updates.add_received(call, update.files, update.version)

    def _delete_unused_files(self) -> None:
        receiving = (self._receipt and self._receipt.files) or {}
        unused = self._written.difference(self._updates.files_in_use, self._open.files, receiving)
        if unused:
            self._written -= unused
            threading.Thread(target=_delete, args=[unused], daemon=True).start()

    def _answer(self, call: Call, failure: Failure | None = None) -> None:
        self._send(call.reply_to, Answer(call_id=call.call_id, failure=failure))


def _count(update: _OpenUpdate) -> int:
    return sum(map(len, update.files.values()))


def _not_changed(status: int, reason: str) -> Failure:
    return Failure(status, f"The weights were not changed: {reason}")


def _delete(paths: set[str]) -> None:
    """It takes a second or so for each 10 GB."""
    for path in paths:
        Path(path).unlink(missing_ok=True)
