"""A front's view of the LoRA adapters."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ....protocol.adapters import AdaptersInUse
from ....protocol.control import Adapter, AdapterList, Message
from ....protocol.errors import RequestError
from ....protocol.sequences import Sequence
from .generation import Choice


class AdapterTable:
    def __init__(self, front: int, tell_supervisor: Callable[[Message], None]) -> None:
        self.by_name: dict[str, Adapter] = {}  # replaced whole, so that any thread may read it
        self._tell_supervisor = tell_supervisor
        self._report = AdaptersInUse(front, 0, frozenset())

    def pin(self, sequence: Sequence) -> Sequence:
        """A sequence ends on the version that its adapter has now, whatever is loaded later."""
        if not sequence.adapter:
            return sequence
        if (adapter := self.by_name.get(sequence.adapter)) is None:
            raise RequestError(f"The adapter {sequence.adapter!r} was unloaded.", "model", 404)
        return replace(sequence, adapter_serial=adapter.serial)

    def follow(self, listed: AdapterList, live: Iterable[Choice]) -> None:
        """Tell the supervisor which unlisted adapters it must still keep, if that has changed."""
        if listed.version != self._report.version:
            self.by_name = {adapter.name: adapter for adapter in listed.adapters}
        elif not self._report.unlisted:
            return
        used = frozenset(choice.sequence.adapter_serial for choice in live)
        unlisted = used - {0, *(adapter.serial for adapter in listed.adapters)}
        report = replace(self._report, version=listed.version, unlisted=unlisted)
        if report != self._report:
            self._report = report
            self._tell_supervisor(report)
