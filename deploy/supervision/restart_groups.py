"""Groups of processes that are restarted together, with exponential backoff and a limit."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.control import Peer, ProcessConfig
from ..launchers.local import Process

MAX_DEATHS = 6  # in a row
_FIRST_BACKOFF = 0.5
_STABLE_SECONDS = 60  # a group that has been up for this long gets its count of deaths reset


class ProcessDied(Exception):
    """A process has died and can't be restarted, so the server must stop."""


@dataclass
class Child:
    process_config: ProcessConfig
    process: Process
    peer: Peer | None = None  # set once it has sent `Hello`

    @property
    def age(self) -> float:
        started_at = self.process.started_at
        return 0 if started_at is None else time.monotonic() - started_at


class RestartGroup:
    """A replica's scheduler and workers, or any one other process."""

    def __init__(self, start: Callable[[], list[Child]], replica: int | None = None) -> None:
        self.replica = replica
        self.children: list[Child] = []
        self.start_at: float | None = 0.0  # None unless a start is due
        self.deaths = 0
        self._start = start
        self._up_since: float | None = None
        self._start_seconds = 0.0  # how long its last successful start took

    @property
    def peers(self) -> list[Peer]:
        """Empty until all of its processes are ready."""
        peers = [child.peer for child in self.children if child.peer]
        return peers if len(peers) == len(self.children) else []

    def start_if_due(self) -> None:
        if self.start_at is not None and self.start_at <= time.monotonic():
            self.start_at, self.children = None, self._start()

    def mark_ready(self, peer: Peer) -> None:
        for child in self.children:
            if child.process_config.id == peer.id:
                child.peer = peer
                if self.peers:
                    self._up_since, self._start_seconds = time.monotonic(), child.age

    def late_child(self, timeout: float) -> Child | None:
        """A child whose restart is taking too long, if there is one.

        The limit doubles with each attempt, since a new node may just be slow.
        """
        limit = self._start_seconds + timeout * 2 ** max(self.deaths - 1, 0)
        # Check the workers first: the scheduler may only be waiting for one of them.
        return next((c for c in reversed(self.children) if not c.peer and c.age > limit), None)

    def stop(self, grace: float = 0) -> None:
        for child in self.children:
            child.process.stop(grace)
        self.children, self.start_at = [], None

    def restart(self, cause: str) -> None:
        """Stop the group and schedule its restart: at once the first time, then with backoff."""
        self.stop()
        now, up_since, self._up_since = time.monotonic(), self._up_since, None
        # Only a replica must stay up to have its count reset. Any other process just has to start,
        # since a compiler is expected to be killed now and then.
        if up_since and (self.replica is None or now - up_since > _STABLE_SECONDS):
            self.deaths = 0
        self.deaths += 1
        if self.deaths >= MAX_DEATHS:
            raise ProcessDied(f"giving up after {self.deaths} failures in a row; the last: {cause}")
        self.start_at = now + (_FIRST_BACKOFF * 2 ** (self.deaths - 2) if self.deaths > 1 else 0)
