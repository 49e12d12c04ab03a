"""A cache of the grammars that have failed, so that asking for one again costs no compile."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from ...protocol.errors import Failure

_CAPACITY = 4096


@dataclass
class _CachedFailure:
    failure: Failure
    until: float
    timeouts: int = 0


class NegativeCache:
    def __init__(self, timeout: float, max_timeouts: int) -> None:
        self._timeout = timeout
        self._max_timeouts = max_timeouts
        self._by_key: OrderedDict[bytes, _CachedFailure] = OrderedDict()

    def get(self, key: bytes, now: float) -> Failure | None:
        entry = self._by_key.get(key)
        if entry is None or entry.until <= now:
            return None
        self._by_key.move_to_end(key)
        return entry.failure

    def add_invalid(self, key: bytes, failure: Failure) -> None:
        self._add(key, _CachedFailure(failure, math.inf))

    def add_timeout(self, key: bytes, now: float, task: str) -> Failure:
        """Refuse the grammar for a while, and permanently after `max_timeouts`.

        It gets more than one try because a timeout may be due to the machine's load.
        """
        timeouts = 1 + (self._by_key[key].timeouts if key in self._by_key else 0)
        final = timeouts >= self._max_timeouts
        outlook = "it stays refused" if final else f"it is refused for {self._timeout:g} s"
        failure = Failure(400, f"the grammar did not {task} within {self._timeout:g} s; {outlook}")
        self._add(
            key, _CachedFailure(failure, math.inf if final else now + self._timeout, timeouts)
        )
        return failure

    def forget(self, key: bytes) -> None:
        self._by_key.pop(key, None)

    def flush(self) -> None:
        self._by_key.clear()

    def _add(self, key: bytes, entry: _CachedFailure) -> None:
        self._by_key[key] = entry
        self._by_key.move_to_end(key)
        if len(self._by_key) > _CAPACITY:
            self._by_key.popitem(last=False)
