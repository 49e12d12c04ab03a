"""The state machine of weight updates, which run in turn. protocol/weights.py has its messages."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ...protocol.control import Directory, Message, ReceivedWeights, Role, ServerState, Weights
from ...protocol.errors import Failure, StartError
from ...protocol.metrics import Meter
from ...protocol.model import ModelInfo
from ...protocol.recoveries import recovered
from ...protocol.sequences import Answer, Call
from ...protocol.settings import Settings
from ...protocol.transfers import RenameWeights
from ...protocol.weights import (
    CheckWeights,
    Drained,
    UpdateWeights,
    WeightsChecked,
    WeightsLoaded,
    WeightsUpdated,
)
from ...worker.models import registry
from ..config.checkpoint import describe

WeightNews = UpdateWeights | RenameWeights | WeightsChecked | Drained | WeightsLoaded
Phase = Literal["queued", "reading", "checking", "draining", "loading"]

# Who must confirm each phase. It ends when all such processes that are up have done so.
_CONFIRMED_BY: dict[Phase, Role] = {
    "checking": "worker",
    "draining": "front",
    "loading": "scheduler",
}
_MAX_CRASHES = 2  # of one replica, while it checks or loads
READING_POLL_SECONDS = 0.005


@dataclass
class _Update:
    call: Call | None
    weights: Weights  # its folder is as the caller gave it, until it has been read
    # A trainer's files, each with its tensors' names. They were checked as they came.
    files: dict[str, list[str]] | None = None
    queued_at: float = field(default_factory=time.monotonic)
    phase: Phase = "queued"
    deadline: float = 0.0  # for reading and checking
    folder: Future[str] = field(default_factory=Future)
    asked: set[int] = field(default_factory=set)  # workers, by id
    confirmed: set[int] = field(default_factory=set)
    crashes: Counter[int] = field(default_factory=Counter)  # by replica


class WeightUpdates:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        meter: Meter,
        send: Callable[[str, Message], None],
    ) -> None:
        self.current = Weights(model.folder)  # what a replica that starts now loads
        self._settings, self._model, self._send = settings, model, send
        self._serials = itertools.count(1)
        self._queue: deque[_Update] = deque()
        self._meter = meter
        self._files: dict[str, list[str]] = {}  # as in `_Update`, for the current weights

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    @property
    def files_in_use(self) -> set[str]:
        return set(self._files).union(*(update.files or () for update in self._queue))

    @property
    def state(self) -> tuple[ServerState, Weights | None]:
        """`Directory.state` and `Directory.next_weights`."""
        if self._queue and (phase := self._queue[0].phase) in ("draining", "loading"):
            return phase, self._queue[0].weights
        return "serving", None

    @property
    def next_deadline(self) -> float | None:
        reading = self._queue and self._queue[0].phase in ("queued", "reading")
        return time.monotonic() + READING_POLL_SECONDS if reading else None

    def handle(self, message: WeightNews) -> None:
        if isinstance(message, UpdateWeights):
            self._queue.append(_Update(message, self._named(message.folder, message.version)))
        elif isinstance(message, RenameWeights):
            self.add_received(message, {}, message.version)
        elif self._queue and self._queue[0].weights.serial == message.serial:
            self._queue[0].confirmed.add(message.sender)
            if not isinstance(message, Drained) and message.problem:
                self._give_up(400, message.problem)

    def add_received(
        self, call: Call | None, files: dict[str, list[str]], version: str | None
    ) -> None:
        self._queue.append(_Update(call, self._named("", version), files))

    def note_crash(self, replica: int) -> None:
        """The replica restarts with the old weights, and tries the update once more."""
        if self._queue and (update := self._queue[0]).phase in ("checking", "loading"):
            update.crashes[replica] += 1
            if update.crashes[replica] >= _MAX_CRASHES:
                self._give_up(503, "a replica died or hung twice while it read them")

    def tend(self, directory: Directory) -> None:
        """Go on as far as possible."""
        while self._queue and self._advance(self._queue[0], directory):
            pass

    def _named(self, folder: str, version: str | None) -> Weights:
        serial = next(self._serials)
        return Weights(folder, version or str(serial), serial)

    def _lay_over_current(self, update: _Update, fresh: dict[str, list[str]]) -> None:
        """Keep only the files that have a tensor which no later one replaces."""
        needed, seen, current = {}, set[str](), self.current
        for path, names in reversed((self._files | fresh).items()):
            if not seen.issuperset(names):
                needed[path] = names
                seen.update(names)
        update.files = dict(reversed(needed.items()))
        count = len(needed.keys() & fresh)
        received = ReceivedWeights(
            tuple(update.files), current.serial, count, current.in_first_folder
        )
        update.weights = replace(update.weights, folder=current.folder, received=received)

    def _advance(self, update: _Update, directory: Directory) -> bool:
        """Returns whether the update has left its phase."""
        if update.phase in ("reading", "checking") and time.monotonic() > update.deadline:
            self._give_up(503, "they could not be checked within --restart-timeout")
        elif update.phase == "queued" and update.files is not None:
            self._lay_over_current(update, update.files)
            update.phase = "draining"
        elif update.phase == "queued":
            update.phase = "reading"
            update.deadline = time.monotonic() + self._settings.restart_timeout
            # On a thread, since a network file system may hang.
            threading.Thread(target=self._read, args=[update], daemon=True).start()
        elif update.phase == "reading":
            if not update.folder.done():
                return False
            if error := update.folder.exception():
                self._give_up(400, str(error))
            else:
                update.weights = replace(update.weights, folder=update.folder.result())
                update.phase = "checking"
        elif not self._is_confirmed(update, directory):
            return False
        elif update.phase == "loading":
            self.current, self._files = update.weights, update.files or {}
            self._meter.observe("weight_update_seconds", time.monotonic() - update.queued_at)
            if call := self._end("done"):
                updated = WeightsUpdated(call_id=call.call_id, version=update.weights.version)
                self._send(call.reply_to, updated)
        else:
            update.phase = "draining" if update.phase == "checking" else "loading"
        return True

    def _is_confirmed(self, update: _Update, directory: Directory) -> bool:
        peers = directory.find(_CONFIRMED_BY[update.phase])
        if update.phase == "checking":
            for worker in (peer for peer in peers if peer.id not in update.asked):
                update.asked.add(worker.id)
                self._send(worker.address, CheckWeights(update.weights))
        # Replicas that are down while the weights are released start only after a wake.
        excused = update.phase == "loading" and directory.pause and directory.pause.released
        return bool(peers or excused) and all(peer.id in update.confirmed for peer in peers)

    def _give_up(self, status: int, reason: str) -> None:
        update = self._queue[0]
        if update.phase == "loading":
            recovered("weight_rollback", f"Going back to the old weights: {reason}")
        param = "model_path" if status == 400 and update.files is None else None
        failure = Failure(status, f"The weights were not changed: {reason}", param)
        if call := self._end("failed"):
            self._send(call.reply_to, Answer(call_id=call.call_id, failure=failure))

    def _end(self, outcome: str) -> Call | None:
        update = self._queue.popleft()
        source = "disk" if update.files is None else "trainer"
        self._meter.add("weight_updates_total", 1, source, outcome)
        return update.call

    def _read(self, update: _Update) -> None:
        try:
            update.folder.set_result(self._check_folder(update.weights.folder))
        except Exception as error:  # no file, however malformed, may end the supervisor
            update.folder.set_exception(error)

    def _check_folder(self, given: str) -> str:
        folder = allowed_folder(self._settings, given, "model_path")
        model = describe(folder, replace(self._settings, skip_tokenizer_init=True))
        if model.pooling != self._model.pooling:
            raise StartError("it pools otherwise than the served model")
        ours, theirs = (
            registry.parse_config(each.config).summary() for each in (self._model, model)
        )
        for name in ours | theirs:
            if (ours.get(name) or None) != (theirs.get(name) or None):  # absent is the same as off
                raise StartError(
                    f"{name} is {theirs.get(name)} there, and {ours.get(name)} in the served model"
                )
        return str(folder)


def allowed_folder(settings: Settings, given: str, field: str) -> Path:
    """Links are followed first, so that none leads out of the folder of --allow-weight-updates."""
    assert settings.allow_weight_updates
    root = Path(settings.allow_weight_updates).resolve()
    folder = (root / given).resolve()
    if not folder.is_relative_to(root) or not all(
        entry.resolve().is_relative_to(root) for entry in folder.iterdir()
    ):
        raise StartError(f"`{field}` leads outside the folder of --allow-weight-updates")
    return folder
