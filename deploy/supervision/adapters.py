"""Holds the LoRA adapters, and loads and unloads them in turn. See protocol/adapters.py."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from ...protocol.adapters import (
    AdapterPart,
    AdaptersInUse,
    FetchAdapter,
    LoadAdapter,
    LoraMatrices,
    UnloadAdapter,
)
from ...protocol.control import Adapter, AdapterList, Directory, EngineInfo, Message
from ...protocol.errors import Failure
from ...protocol.model import ModelInfo
from ...protocol.sequences import Answer
from ...protocol.settings import Settings
from ..config.adapters import StoredAdapter, base_names, read_adapter
from .weight_updates import READING_POLL_SECONDS, allowed_folder

AdapterNews = LoadAdapter | UnloadAdapter | AdaptersInUse | FetchAdapter

_PART_BYTES = 2 << 20  # a part ends with the module that reaches this, so that no step waits long


@dataclass
class _Change:
    call: LoadAdapter | UnloadAdapter
    reading: Future[StoredAdapter] | None = None
    deadline: float = 0.0  # for reading
    listed: bool = False  # it waits only for the fronts to have seen it


class AdapterStore:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        first: list[StoredAdapter],
        send: Callable[[str, Message], None],
    ) -> None:
        self.listed = AdapterList()
        self._settings, self._model, self._send = settings, model, send
        self._first = first
        self._parts: dict[int, list[list[LoraMatrices]]] = {}  # by serial
        self._in_use: dict[int, AdaptersInUse] = {}  # by front
        self._queue: deque[_Change] = deque()

    def start(self, engine: EngineInfo) -> None:
        """List those of --lora-modules. Only a worker knows which modules the model has."""
        self._modules = engine.spec.lora_modules
        while self._first:
            (adapter := self._first.pop(0)).check_modules(self._modules)
            self._add(adapter)

    @property
    def next_deadline(self) -> float | None:
        reading = self._queue and not self._queue[0].listed
        return time.monotonic() + READING_POLL_SECONDS if reading else None

    def handle(self, message: AdapterNews) -> None:
        match message:
            case FetchAdapter(reply_to, serial, index):
                parts = self._parts.get(serial, [])
                matrices = parts[index] if parts else []
                self._send(reply_to, AdapterPart(serial, index, len(parts), matrices))
            case AdaptersInUse(sender):
                self._in_use[sender] = message
            case _:
                self._queue.append(_Change(message))

    def tend(self, directory: Directory) -> None:
        """Go on with the first change. Publish `listed` afterwards."""
        if self._queue and not self._queue[0].listed:
            self._advance(self._queue[0])
        elif self._queue or len(self._parts) > len(self.listed.adapters):
            self._follow_fronts([front.id for front in directory.find("front")])

    def _follow_fronts(self, fronts: list[int]) -> None:
        self._in_use = {front: self._in_use[front] for front in fronts if front in self._in_use}
        reports = [each for each in self._in_use.values() if each.version == self.listed.version]
        if len(reports) == len(fronts):
            kept = {each.serial for each in self.listed.adapters}
            kept = kept.union(*(report.unlisted for report in reports))
            self._parts = {serial: parts for serial, parts in self._parts.items() if serial in kept}
            if self._queue:
                self._answer(None)

    def _advance(self, change: _Change) -> None:
        call = change.call
        exists = any(each.name == call.name for each in self.listed.adapters)
        if isinstance(call, UnloadAdapter):
            if not exists:
                return self._answer(
                    Failure(404, f"No adapter is named {call.name!r}.", "lora_name")
                )
            self._list_instead(call.name)
            change.listed = True
        elif call.name in base_names(self._settings) or (exists and not call.replaces):
            hint = " Send `load_inplace` to replace that adapter." * exists
            self._answer(Failure(400, f"The name {call.name!r} is taken.{hint}", "lora_name"))
        elif change.reading is None:
            change.reading = Future()
            change.deadline = time.monotonic() + self._settings.restart_timeout
            # On a thread, since a network file system may hang.
            threading.Thread(target=self._read, args=[call, change.reading], daemon=True).start()
        elif not change.reading.done():
            if time.monotonic() > change.deadline:
                self._answer(Failure(503, "The adapter was not read within --restart-timeout."))
        elif error := change.reading.exception():
            self._answer(Failure(400, f"The adapter was not loaded: {error}", "lora_path"))
        else:
            self._add(change.reading.result())
            change.listed = True

    def _read(self, call: LoadAdapter, result: Future[StoredAdapter]) -> None:
        try:
            folder = allowed_folder(self._settings, call.path, "lora_path")
            adapter = StoredAdapter(call.name, call.path, read_adapter(folder, self._model))
            adapter.check_rank(self._settings.max_lora_rank or 0)
            adapter.check_modules(self._modules)
            result.set_result(adapter)
        except Exception as error:  # no file, however malformed, may end the supervisor
            result.set_exception(error)

    def _add(self, adapter: StoredAdapter) -> None:
        serial, size = self.listed.version + 1, _PART_BYTES
        parts = self._parts[serial] = []
        for each in adapter.matrices:
            if size >= _PART_BYTES:
                parts.append([])
                size = 0
            parts[-1].append(each)
            size += each.a.nbytes + each.b.nbytes
        self._list_instead(adapter.name, Adapter(adapter.name, adapter.path, serial))

    def _list_instead(self, name: str, *new: Adapter) -> None:
        others = (each for each in self.listed.adapters if each.name != name)
        self.listed = AdapterList((*others, *new), self.listed.version + 1)

    def _answer(self, failure: Failure | None) -> None:
        call = self._queue.popleft().call
        self._send(call.reply_to, Answer(call_id=call.call_id, failure=failure))
