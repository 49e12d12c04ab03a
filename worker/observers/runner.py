"""Loads the observers, and runs them around the sampler."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import msgspec
import numpy as np
import torch

from ...protocol.errors import Failure, StartError
from ...protocol.recoveries import recovered
from ...protocol.steps import NewRequest
from ..cuda_graphs import CudaGraphs
from ..sampling import Batch
from ..transfer import to_host
from .built_in import Entropy, MaskedMass
from .contract import Commit, DeviceOutput, HostOutput, Observer

ENTRY_POINT_GROUP = "stretto.observers"


# An observer's graphs of `before_grammar` and `after_sample` for one batch size, or None if it
# skips that size.
Replays = tuple[Callable[[], Any], Callable[[], DeviceOutput]] | None


def load(paths: tuple[str, ...]) -> dict[str, Observer]:
    """The built-in observers, the installed ones and those at `paths`, by name."""
    observers: dict[str, Observer] = {cls.name: cls() for cls in (Entropy, MaskedMass)}
    installed = [point.value for point in entry_points(group=ENTRY_POINT_GROUP)]
    for path in dict.fromkeys([*installed, *paths]):
        try:
            observer = pkgutil.resolve_name(path)()
        except Exception as error:
            raise StartError(f"The observer {path!r} can't be loaded: {error!r}") from error
        name = getattr(observer, "name", None)
        if not (isinstance(observer, Observer) and isinstance(name, str) and name):
            raise StartError(f"The observer {path!r} must subclass Observer and have a `name`.")
        if type(observers.setdefault(name, observer)) is not type(observer):
            raise StartError(f"The observer {path!r} has the name {name!r}, which is taken.")
    return observers


@dataclass
class ObserverCall:
    """One observer's work in one step."""

    observer: Observer
    asked: np.ndarray  # bool, by logit row
    graphs: dict[int, Replays] | None  # by batch size; None runs the observer's Python instead
    state: Any = None
    output: HostOutput | None = None
    failure: Failure | None = None

    def before(self, logits: torch.Tensor, batch: Batch) -> None:
        if not self.observer.is_active(batch):
            return
        if self.graphs is None:
            self.state = self.observer.before_grammar(logits, batch)
        elif replays := self.graphs[len(logits)]:
            self.state = replays[0]()

    def after(self, token_ids: torch.Tensor) -> None:
        if self.state is not None:
            replays = self.graphs and self.graphs[len(token_ids)]
            output = replays[1]() if replays else _after(self.observer, self.state, token_ids)
            self.output = output.copy_to_host(to_host)

    def consume(self, commits: list[Commit | None]) -> list[Any]:
        """Returns one value for each logit row."""
        if self.output is None:
            return [None] * len(commits)
        values: list[Any] = []
        for commit, given in zip(commits, self.output.consume(commits), strict=True):
            if commit is not None and (given is None or len(given) != len(commit.token_ids)):
                raise ValueError("consume() must give one value for each committed token")
            values.append(given[0] if commit and given else None)
        # A value that msgpack or JSON can't encode must fail here, where it harms no other request.
        msgspec.json.encode(msgspec.msgpack.decode(msgspec.msgpack.encode(values)))
        return values

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = self.observer.name
            recovered("internal_error", f"The observer {name!r} failed", error)
            self.failure = Failure(500, f"The observer {name!r} failed: {error!r}", "observers")
            self.state = self.output = None


@dataclass
class StepObservers:
    """The observers of one step."""

    rows: np.ndarray
    sequence_ids: list[int]
    calls: list[ObserverCall]

    def before(self, logits: torch.Tensor, batch: Batch) -> None:
        for call in self.calls:
            with call.guarded():
                call.before(logits, batch)

    def after(self, token_ids: torch.Tensor) -> None:
        for call in self.calls:
            with call.guarded():
                call.after(token_ids)

    def consume(
        self,
        token_ids: np.ndarray,
        indices: np.ndarray,
        kept: np.ndarray,
        failures: dict[int, Failure],
    ) -> dict[str, list[Any]]:
        """Return each observer's values for the `kept` rows.

        The rows of an observer that failed are removed from `kept`, and added to `failures`.
        """
        columns = zip(self.sequence_ids, indices.tolist(), token_ids[:, None].tolist(), strict=True)
        commits = [Commit(*column) for column in columns]
        values = {}
        # Failed observers go first, so that no other observer sees the tokens of their rows.
        for call in sorted(self.calls, key=lambda call: call.failure is None):
            shown = call.asked & kept
            with call.guarded():
                own = [
                    commit if show else None for commit, show in zip(commits, shown, strict=True)
                ]
                values[call.observer.name] = call.consume(own)
            if call.failure is not None:
                values.pop(call.observer.name, None)
                failures.update(dict.fromkeys(self.rows[shown].tolist(), call.failure))
                kept &= ~shown
        index = np.flatnonzero(kept).tolist()
        return {name: [column[i] for i in index] for name, column in values.items()}


class ObserverRunner:
    """Every TP rank loads the observers for their names, but only an `enabled` one calls them."""

    def __init__(
        self, paths: tuple[str, ...], graphs: CudaGraphs, max_rows: int, enabled: bool
    ) -> None:
        observers = load(paths)
        self.names = tuple(observers)
        self._observers = list(observers.values()) if enabled else []
        self._graphs = graphs
        self._replays: list[dict[int, Replays]] = [{} for _ in self._observers]
        self._asked = np.zeros((len(self._observers), max_rows + 1), bool)  # with the padding row
        self._sequence_ids = np.zeros(max_rows + 1, np.int64)
        self._by_sequence: dict[int, list[Observer]] = {}  # by sequence id, until it ends

    def capture(self, logits: torch.Tensor, batch: Batch, token_ids: torch.Tensor) -> None:
        """Capture the observers' graphs for one batch size, before the sampler's are captured.

        Graphs share a memory pool, so one may overwrite what a graph captured later allocated. All
        must therefore be captured in the order in which they are replayed.
        """
        original = logits.clone()
        states = []
        for observer in self._observers:
            with _trial_run(observer, logits, original):
                before = self._graphs.capture(partial(observer.before_grammar, logits, batch))
                states.append((before, before()))
        for observer, replays, (before, state) in zip(
            self._observers, self._replays, states, strict=True
        ):
            replays[len(logits)] = None
            if state is not None:
                with _trial_run(observer, logits, original):
                    after = self._graphs.capture(partial(_after, observer, state, token_ids))
                    after()
                replays[len(logits)] = before, after

    def add(self, new_requests: list[NewRequest]) -> None:
        self._asked[:, [request.row for request in new_requests]] = False
        for request in new_requests:
            self._sequence_ids[request.row] = request.sequence_id
            if request.observers:
                asked = [observer.name in request.observers for observer in self._observers]
                self._asked[:, request.row] = asked
                self._by_sequence[request.sequence_id] = [
                    self._observers[i] for i in np.flatnonzero(asked)
                ]

    def end(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            for observer in self._by_sequence.pop(sequence_id, ()):
                try:
                    observer.on_end(sequence_id)
                except Exception as error:  # there is no request left to fail
                    recovered("internal_error", f"The observer {observer.name!r} failed", error)

    def for_step(self, rows: np.ndarray) -> StepObservers | None:
        """The observers that these table rows ask for, or None if there are none."""
        if not self._by_sequence or not (asked := self._asked[:, rows]).any():
            return None
        calls = [
            ObserverCall(
                self._observers[i], asked[i], self._replays[i] if self._graphs.enabled else None
            )
            for i in np.flatnonzero(asked.any(1))
        ]
        return StepObservers(rows, self._sequence_ids[rows].tolist(), calls)


def _after(observer: Observer, state: Any, token_ids: torch.Tensor) -> DeviceOutput:
    return observer.after_sample(state, token_ids.clamp(min=0).long())


@contextmanager
def _trial_run(observer: Observer, logits: torch.Tensor, original: torch.Tensor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StartError(f"The observer {observer.name!r} failed its trial: {error!r}") from error
    if not torch.equal(logits, original):
        raise StartError(f"The observer {observer.name!r} changes the logits, which it may not.")
