"""The scheduler's side of the consensus rounds, on its own thread so that no step waits for it."""

import itertools
import queue
import threading
import time

from torch.distributed import ProcessGroupGloo

from ...protocol.consensus import ROUND_SLOTS, Status, agree
from ...protocol.grammars import Compile, Round, Verdicts
from ...protocol.mailbox import Mailbox

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


class Rounds:
    """Sends `Verdicts` to `report_to`. Runs rounds only while some grammar is undecided."""

    def __init__(self, group: ProcessGroupGloo | None, ranks: list[str], report_to: str) -> None:
        """`group` is None on a server that takes no grammars."""
        self._group = group
        self._ranks = ranks
        self._report_to = report_to
        self._proposals: queue.SimpleQueue[tuple[Compile, float]] = queue.SimpleQueue()
        self._seconds_left: dict[int, float] = {}  # of undecided grammars, by id, oldest first
        self._round_seconds: list[float] = []
        self._mailbox = Mailbox[None](f"inproc://{id(self)}", None)
        threading.Thread(target=self._run, name="admission", daemon=True).start()

    def propose(self, message: Compile, seconds: float) -> None:
        """The verdict is EXPIRED if it is still pending after so long as the oldest grammar."""
        self._proposals.put((message, seconds))

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        for number in itertools.count():
            while not self._seconds_left or not self._proposals.empty():
                message, seconds = self._proposals.get()
                self._seconds_left[message.grammar_id] = seconds
                self._tell_ranks(message)
                pause = _FIRST_PAUSE
            time.sleep(pause)
            # Only our own sleeps count, so that no time passes while a process is paused. And only
            # for the oldest grammar, since the others may still be in a rank's queue.
            self._seconds_left[next(iter(self._seconds_left))] -= pause
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            self._run_round(number)

    def _run_round(self, number: int) -> None:
        assert self._group
        ids = list(itertools.islice(self._seconds_left, ROUND_SLOTS))
        self._tell_ranks(Round(number, ids))
        now = time.monotonic()
        own = [Status.EXPIRED if self._seconds_left[i] < 0 else Status.READY for i in ids]
        verdicts = zip(ids, agree(self._group, number, own), strict=True)
        self._round_seconds.append(time.monotonic() - now)
        if decided := {i: int(verdict) for i, verdict in verdicts if verdict != Status.PENDING}:
            for grammar_id in decided:
                del self._seconds_left[grammar_id]
            self._mailbox.send(self._report_to, Verdicts(decided, self._round_seconds))
            self._round_seconds = []

    def _tell_ranks(self, message: Compile | Round) -> None:
        for rank in self._ranks:
            self._mailbox.send(rank, message)
