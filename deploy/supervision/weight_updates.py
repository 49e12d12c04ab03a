"""Takes weight updates through their stages, one at a time, whatever dies meanwhile."""

import itertools
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict, replace

from ...protocol.control import Directory, Message, Weights
from ...protocol.errors import Failure, StartError
from ...protocol.model import ModelInfo
from ...protocol.sequences import Answer
from ...protocol.settings import Settings
from ...protocol.weights import (
    CheckWeights,
    UpdateWeights,
    WeightsChecked,
    WeightsLoaded,
    WeightsUpdated,
)
from ..config.checkpoint import describe


class WeightUpdates:
    def __init__(
        self, settings: Settings, model: ModelInfo, send: Callable[[str, Message], None]
    ) -> None:
        self.current = Weights(model.folder)
        self._settings, self._model, self._send = settings, model, send
        self._serials = itertools.count(1)
        self._queue: deque[tuple[UpdateWeights, Weights]] = deque()
        self._checks: dict[int, bool] = {}  # by worker: whether it has passed the first in line
        self._loaded: dict[int, int] = {}  # each scheduler's serial

    def handle(self, message: UpdateWeights | WeightsChecked | WeightsLoaded) -> None:
        match message:
            case UpdateWeights():
                try:
                    folder, serial = self._vet(message.folder), next(self._serials)
                    weights = Weights(folder, message.version or str(serial), serial)
                    self._queue.append((message, weights))
                except Exception as error:  # no file, however malformed, may end the supervisor
                    self._refuse(message, str(error))
            case WeightsChecked() if self._queue and self._queue[0][1].serial == message.serial:
                self._checks[message.sender] = True
                if message.problem:
                    self._refuse(self._next(), message.problem)
            case WeightsLoaded():
                self._loaded[message.sender] = message.serial

    def tend(self, directory: Directory) -> None:
        """Afterwards, `current` may be new; it then belongs in the next directory."""
        workers, schedulers = directory.find("worker"), directory.find("scheduler")
        while self._queue and workers:
            call, weights = self._queue[0]
            if weights != self.current:
                for worker in (w for w in workers if w.id not in self._checks):
                    self._checks[worker.id] = False
                    self._send(worker.address, CheckWeights(weights))
                if all(self._checks[worker.id] for worker in workers):
                    self.current = weights
                return
            if any(self._loaded.get(scheduler.id) != weights.serial for scheduler in schedulers):
                return
            self._send(call.reply_to, WeightsUpdated(call_id=call.call_id, version=weights.version))
            self._next()

    def _next(self) -> UpdateWeights:
        self._checks = {}
        return self._queue.popleft()[0]

    def _refuse(self, call: UpdateWeights, reason: str) -> None:
        failure = Failure(400, f"The weights were not changed: {reason}", "model_path")
        self._send(call.reply_to, Answer(call_id=call.call_id, failure=failure))

    def _vet(self, given: str) -> str:
        """Links are followed first, so that none leads out of the allowed folder."""
        assert self._settings.allow_weight_updates
        root = Path(self._settings.allow_weight_updates).resolve()
        folder = (root / given).resolve()
        if not folder.is_relative_to(root) or not all(
            entry.resolve().is_relative_to(root) for entry in folder.iterdir()
        ):
            raise StartError("`model_path` leads outside the folder of --allow-weight-updates")
        model = describe(folder, replace(self._settings, skip_tokenizer_init=True))
        ours, theirs = (
            asdict(m.shape) | {"vocab_size": m.vocab_size} for m in (self._model, model)
        )
        if name := next((name for name in ours if ours[name] != theirs[name]), None):
            raise StartError(
                f"{name} is {theirs[name]} there, and {ours[name]} in the served model"
            )
        return str(folder)
