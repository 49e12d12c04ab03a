"""What a replica does while it runs no step: load weights, sleep, wake and confirm pauses."""

from collections.abc import Callable

from ..protocol.control import Directory, Message
from ..protocol.pauses import PauseConfirmed
from ..protocol.weights import WeightsLoaded
from .scheduler import Scheduler
from .workers import Workers


class Maintenance:
    def __init__(
        self,
        scheduler_id: int,
        scheduler: Scheduler,
        workers: Workers,
        tell_supervisor: Callable[[Message], None],
    ) -> None:
        self._id, self._scheduler, self._workers = scheduler_id, scheduler, workers
        self._tell_supervisor = tell_supervisor
        self._flushes = 0
        self._begun = self._confirmed = -1  # `Pause.serial`
        self._postponed = -1  # `Weights.serial`

    def stops_steps(self, directory: Directory) -> bool:
        return (
            directory.state == "loading"
            or self._workers.weights != directory.weights
            or (directory.pause is not None and directory.pause.stopped)
        )

    def advance(self, directory: Directory) -> None:
        """Call it whenever steps are stopped, and none is in flight."""
        workers = self._workers
        pause = directory.pause if directory.pause and directory.pause.stopped else None
        if pause and pause.serial != self._begun and not workers.is_busy:
            self._begun = pause.serial
            if pause.flushes != self._flushes:
                self._flushes = pause.flushes
                self._scheduler.retract_all()  # the fronts have dropped them, or soon will
                self._scheduler.cache.forget_prefixes()
            workers.set_memory(pause.released)
        if workers.is_busy:
            return
        weights = directory.next_weights if directory.state == "loading" else None
        if workers.holds_weights:
            workers.load(directory)
        elif weights and weights.serial != self._postponed:  # they are loaded when it wakes
            self._postponed = weights.serial
            self._tell_supervisor(WeightsLoaded(self._id, weights.serial))
        if pause and pause.serial != self._confirmed and not workers.is_busy:
            self._confirmed = pause.serial
            self._tell_supervisor(PauseConfirmed(self._id, pause.serial, workers.memory_problem))
