"""Messages that pause the server, and that release and restore the GPU's memory.

The supervisor publishes each change in `Directory.pause`, in two stages. First the fronts deal with
their open requests. Then the schedulers stop, and have their workers release or restore memory.
Each process confirms the stage's serial with `PauseConfirmed`.
"""

from typing import Literal

from .control import MemoryTag, Message
from .sequences import Call

PauseMode = Literal["wait", "abort", "keep"]  # for the requests that have started
ALL_MEMORY: tuple[MemoryTag, ...] = ("kv_cache", "weights")


class PauseServer(Call, frozen=True):
    mode: PauseMode
    clears_cache: bool  # kept requests then compute their KV again


class ResumeServer(Call, frozen=True):
    """Answered once the weight updates that are under way have ended."""


class SleepServer(Call, frozen=True):
    mode: PauseMode
    tags: tuple[MemoryTag, ...]


class WakeServer(Call, frozen=True):
    tags: tuple[MemoryTag, ...] | None  # None for all


class PauseConfirmed(Message, frozen=True):
    sender: int
    serial: int
    problem: str | None = None  # why a replica can't wake


class SetMemory(Message, frozen=True):
    """To workers: release the memory of these tags, and restore that of all others."""

    released: tuple[MemoryTag, ...]


class MemorySet(Message, frozen=True):
    sender: int
    problem: str | None
