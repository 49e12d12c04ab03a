"""Runs weight updates in turn: every worker checks the folder, then every replica loads it."""

import itertools
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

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
from ...worker.models import registry
from ..config.checkpoint import describe


class WeightUpdates:
    def __init__(
        self, settings: Settings, model: ModelInfo, send: Callable[[str, Message], None]
    ) -> None:
        self.current = Weights(model.folder)
        self._settings, self._model, self._send = settings, model, send
        self._serials = itertools.count(1)
        self._queue: deque[tuple[UpdateWeights, Weights]] = deque()
        self._checks: dict[
            int, bool
        ] = {}  # by worker: whether the next update has passed its check
        self._loaded: dict[int, int] = {}  # each scheduler's serial

    def handle(self, message: UpdateWeights | WeightsChecked | WeightsLoaded) -> None:
        match message:
            case UpdateWeights():
                try:
                    folder, serial = self._check_folder(message.folder), next(self._serials)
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

    def _check_folder(self, given: str) -> str:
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
            registry.parse_config(each.config).summary() for each in (self._model, model)
        )
        for name in ours | theirs:
            if (ours.get(name) or None) != (theirs.get(name) or None):  # absent is the same as off
                raise StartError(
                    f"{name} is {theirs.get(name)} there, and {ours.get(name)} in the served model"
                )
        return str(folder)
