"""Polls the processes for their metrics, periodically and for each scrape.

The poll is also the watchdog: a process that stops answering counts as hung.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.control import Directory, Message
from ...protocol.metrics import Poll, Samples, Scrape, Scraped
from ...protocol.settings import Settings
from ..monitoring.exposition import Totals

_POLLED = ("front", "detokenizer", "scheduler")  # a scheduler watches its workers and compilers
_SCRAPE_TIMEOUT = 1.0  # seconds; a busy process's later answer shows in the next scrape


@dataclass
class _PendingScrape:
    call: Scrape
    poll: int
    deadline: float


class Polling:
    def __init__(self, settings: Settings, send: Callable[[str, Message], None]) -> None:
        self.totals = Totals(settings)
        self._send = send
        self._interval = min(2.0, settings.watchdog_timeout / 3)
        # The timeout is counted in polls, so that a pause of the supervisor itself is not taken for
        # another process's hang.
        self._allowed_misses = round(settings.watchdog_timeout / self._interval)
        self._number = 0
        self._next_poll = 0.0
        self._answered: dict[int, int] = {}  # the last poll that each process answered, by its id
        self._misses: dict[int, int] = {}
        self._scrapes: list[_PendingScrape] = []

    @property
    def next_deadline(self) -> float:
        return min([self._next_poll, *(scrape.deadline for scrape in self._scrapes)])

    def scrape(self, call: Scrape, directory: Directory) -> None:
        self._poll(directory)
        self._scrapes.append(_PendingScrape(call, self._number, time.monotonic() + _SCRAPE_TIMEOUT))

    def receive(self, samples: Samples) -> None:
        if samples.sender in self._answered:  # a dead replica's gauges must stay at 0
            self.totals.add(samples.series)
            self._answered[samples.sender] = samples.poll
            self._misses[samples.sender] = 0

    def tend(self, directory: Directory) -> list[int]:
        """Answer the scrapes and send the poll that are due. Returns the ids of hung processes."""
        now = time.monotonic()
        self.follow(directory)
        oldest = min(self._answered.values(), default=self._number)
        for scrape in [s for s in self._scrapes if s.poll <= oldest or s.deadline <= now]:
            self._scrapes.remove(scrape)
            text = self.totals.render(directory.engine.settings)
            self._send(scrape.call.reply_to, Scraped(call_id=scrape.call.call_id, text=text))
        if now >= self._next_poll:
            self._next_poll = now + self._interval
            self._misses = {i: self._misses.get(i, 0) + 1 for i in self._answered}
            self._poll(directory)
        return [i for i in self._answered if self._misses.get(i, 0) > self._allowed_misses]

    def follow(self, directory: Directory) -> None:
        polled = (peer.id for peer in directory.peers if peer.role in _POLLED)
        self._answered = {i: self._answered.get(i, self._number) for i in polled}

    def _poll(self, directory: Directory) -> None:
        self.follow(directory)
        self._number += 1
        for peer in directory.peers:
            if peer.id in self._answered:
                self._send(peer.address, Poll(self._number))
