"""Stops the work on a thread whose client has left. Long loops call `check_cancelled`."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from ....protocol.errors import RequestError

Value = TypeVar("Value")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def run_until_cancelled(cancelled: threading.Event, work: Callable[[], Value]) -> Value:
    _cancelled.set(cancelled)
    return work()


def check_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise RequestError("The client has left.")
