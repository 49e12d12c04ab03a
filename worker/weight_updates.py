"""A rank's side of weight updates: it checks them beside its steps, and loads between them."""

import threading
from collections.abc import Callable

from ..protocol.control import Message, ProcessConfig, Weights
from ..protocol.errors import StartError
from ..protocol.mailbox import SharedSender
from ..protocol.transfers import CheckTensors, TensorsChecked
from ..protocol.weights import LoadProgress, WeightsChecked, WeightsLoaded
from .loading.loader import WeightLoader
from .loading.received import ReceivedLoader


def folder_of(weights: Weights, process_config: ProcessConfig) -> str | None:
    """Where this node has them, apart from those received. None for dummy weights."""
    if not weights.in_first_folder:
        return weights.folder
    return None if process_config.settings.load_format == "dummy" else process_config.model.folder


class RankWeights:
    def __init__(
        self,
        process_config: ProcessConfig,
        loader: WeightLoader,
        tell_scheduler: Callable[[Message], None],
    ) -> None:
        assert process_config.weights
        self._config, self._loader, self._tell_scheduler = process_config, loader, tell_scheduler
        self._supervisor = SharedSender(process_config.supervisor)
        self._serial: int | None = process_config.weights.serial  # None while they are mixed

    def check(self, weights: Weights) -> None:
        def work() -> None:
            problem = _problem_with(lambda: self._loader.check(weights.folder))
            self._supervisor.send(WeightsChecked(self._config.id, weights.serial, problem))

        threading.Thread(target=work, name="weights", daemon=True).start()

    def check_tensors(self, check: CheckTensors) -> None:
        def work() -> None:
            loader = ReceivedLoader(self._loader, folder_of(check.weights, self._config))
            problem = _problem_with(lambda: loader.check(check.tensors))
            missing = loader.count_missing([*check.earlier, *(each.name for each in check.tensors)])
            self._supervisor.send(TensorsChecked(self._config.id, check.serial, problem, missing))

        threading.Thread(target=work, name="weights", daemon=True).start()

    def load(self, weights: Weights) -> None:
        """Going back to weights that a failed load hasn't touched costs nothing."""
        problem = None
        if weights.serial != self._serial:
            problem = _problem_with(lambda: self._read(weights))
        self._tell_scheduler(WeightsLoaded(self._config.id, weights.serial, problem))

    def _read(self, weights: Weights) -> None:
        folder = folder_of(weights, self._config)
        if received := weights.received:
            only_fresh = received.follows == self._serial
            ReceivedLoader(self._loader, folder).load(received, only_fresh, self._before_copy)
        elif folder is None:
            self._loader.load_dummy()
        else:
            self._loader.load(folder, self._before_copy)
        self._serial = weights.serial

    def _before_copy(self, size: int) -> None:
        self._serial = None
        self._tell_scheduler(LoadProgress(self._config.id, size))


def _problem_with(work: Callable[[], object]) -> str | None:
    try:
        work()
    except StartError as error:
        return str(error)
    return None
