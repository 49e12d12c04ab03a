"""Records the faults that the server gets over by itself: each leaves a log line and a count."""

import logging
from collections.abc import Callable
from typing import Any, Literal

from .control import Message
from .logs import log

Recovery = Literal[
    "replica_restart",
    "front_restart",
    "detokenizer_restart",
    "compiler_restart",
    "helper_restart",
    "link_reset",
    "quarantine",
    "crashing_request",
    "weight_rollback",
    "weight_transfer_dropped",
    "compile_retry",
    "late_masks",
    "stuck_mask",
    "internal_error",
]


class Recovered(Message, frozen=True):
    """To the supervisor, which keeps the counts."""

    kind: Recovery


_counters: list[Callable[[Recovered], None]] = []


def count_recoveries_with(counter: Callable[[Recovered], None]) -> None:
    """`counter` may be called from any thread."""
    _counters[:] = [counter]


def recovered(
    kind: Recovery, message: str, error: BaseException | None = None, **fields: Any
) -> None:
    level = logging.ERROR if kind == "internal_error" else logging.WARNING
    log.log(level, message, exc_info=error, extra={"fields": {"recovery": kind, **fields}})
    for counter in _counters:
        counter(Recovered(kind))
