"""Finds out whether a request is what crashes the replica, by running it alone.

The front counts crashes, and marks a sequence as quarantined after several. Such a request runs
first and alone, until it has made progress. If the replica dies meanwhile, the front fails it.
"""

from .request import Request
from .running import RunningBatch

QUARANTINE_TOKENS = 64  # that it generates alone; by then its front has seen it make progress


class Quarantine:
    def __init__(self, running: RunningBatch) -> None:
        self._running = running
        self._suspect: Request | None = None  # the last request to be added, if it was to be alone
        self._last_announced: Request | None = None

    def admits(self, request: Request) -> bool:
        return not self._occupied() and not (request.quarantined and self._running.table.requests)

    def note_added(self, request: Request) -> None:
        self._suspect = request if request.quarantined else None

    def holds_the_batch(self) -> bool:
        """Whether a suspect still runs alone. One that has made enough progress is released."""
        if not (suspect := self._occupied()):
            return False
        if self._running.table.length[suspect.row] < len(suspect.token_ids) + QUARANTINE_TOKENS:
            return True
        suspect.quarantined = False
        self._suspect = self._running.blocked_head = None
        return False

    def to_announce(self, request: Request) -> list[Request]:
        """Whom to name to their fronts as scheduled, now that `request` is about to run.

        A suspect that is named a second time is cleared. Its tokens would show that too, but they
        go through the detokenizer, and the next crash could overtake them.
        """
        cleared = [self._last_announced] if self._last_announced else []
        self._last_announced = request if request.quarantined else None
        return [*cleared, request]

    def _occupied(self) -> Request | None:
        return self._suspect if self._suspect and self._suspect.row is not None else None
