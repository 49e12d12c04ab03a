"""Gives LoRA adapters the workers' slots. A request waits here until its adapter has one."""

import heapq
from collections import defaultdict

from ..protocol.metrics import Meter
from .request import Request, WaitingQueue


class AdapterSlots:
    """A request holds its adapter's slot from entering the waiting queue until it ends.

    When all slots are held, the one that was claimed longest ago takes no request that comes after
    the first without a slot. So it empties, and no adapter starves. Adapters go by their serials.
    """

    def __init__(self, count: int, waiting: WaitingQueue, meter: Meter) -> None:
        self.slots: dict[int, int] = {}  # by serial, the least recently claimed first
        self.to_fetch: list[int] = []  # they have a slot, which the caller must fill
        self._waiting, self._meter = waiting, meter
        self._free = list(range(count, 0, -1))  # slot 0 stands for the base model
        self._loading: set[int] = set()
        self._holders = defaultdict[int, set[int]](set)  # sequence ids
        self._parked: dict[int, list[Request]] = {}  # heaps, which ended requests leave lazily
        self._suspended: list[Request] = []
        self._changed = False

    @property
    def num_waiting(self) -> int:
        lists = [*self._parked.values(), self._suspended]
        return sum(not request.ended for requests in lists for request in requests)

    def hold(self, request: Request) -> None:
        heapq.heappush(self._parked.setdefault(request.sequence.adapter_serial, []), request)
        self._changed = True

    def release(self, request: Request) -> None:
        if holders := self._holders.get(request.sequence.adapter_serial):
            holders.discard(request.sequence.id)
        self._changed = True

    def loaded(self, serial: int) -> None:
        self._loading.remove(serial)
        self._meter.add("adapter_loads_total")
        self._changed = True

    def lost(self, serial: int) -> list[Request]:
        """The adapter could not be fetched. Returns the requests that waited for it."""
        self._loading.remove(serial)
        self._free.append(self.slots.pop(serial))
        self._changed = True
        return self._parked.pop(serial, [])

    def suspend(self) -> None:
        """Take all requests aside, so that a suspect gets a slot. None may hold a row."""
        self._suspended += self._waiting.take(lambda each: each.sequence.adapter_serial > 0)
        self._suspended += [each for heap in self._parked.values() for each in heap]
        self._parked.clear()
        self._holders.clear()

    def resume(self) -> None:
        while self._suspended:
            self.hold(self._suspended.pop())

    def assign(self) -> None:
        """Hand out slots, and move the requests that may use theirs to the waiting queue."""
        if not self._changed:
            return
        self._changed = False
        for serial, heap in list(self._parked.items()):
            while heap and heap[0].ended:
                heapq.heappop(heap)
            if not heap:
                del self._parked[serial]
        closed: set[int] = set()  # an earlier request waits for their slots
        for serial in sorted(self._parked.keys() - self.slots, key=lambda s: self._parked[s][0]):
            if not self._free:
                self._make_room(self._parked[serial][0], closed)
            if self._free:
                self.slots[serial] = self._free.pop()
                self._loading.add(serial)
                self.to_fetch.append(serial)
        for serial in self._parked.keys() & (self.slots.keys() - self._loading - closed):
            self.slots[serial] = self.slots.pop(serial)
            for request in self._parked.pop(serial):
                if not request.ended:
                    self._holders[serial].add(request.sequence.id)
                    self._waiting.push(request)

    def _make_room(self, first: Request, closed: set[int]) -> None:
        """Free a slot for this request, or else close one to later requests."""
        candidates = [
            serial
            for serial in self.slots
            if serial not in closed
            and serial not in self._loading
            and not (serial in self._parked and self._parked[serial][0] < first)
        ]
        if idle := next((serial for serial in candidates if not self._holders[serial]), None):
            self._free.append(self.slots.pop(idle))
            del self._holders[idle]
        else:
            closed.update(candidates[:1])
