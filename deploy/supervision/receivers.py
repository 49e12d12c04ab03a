"""The receiver processes that stand for this server in one of a trainer's groups."""

import time
from collections.abc import Container
from typing import Any

from ...protocol.control import ProcessConfig
from ...protocol.mailbox import Mailbox, inbox_address
from ...protocol.transfers import JoinGroup, ReceiverStatus, ReceiveTensors, TrainerGroup
from ..launchers.local import LocalProcess


class Receivers:
    """They do one thing at a time: first they join, and then they receive."""

    def __init__(
        self, group: TrainerGroup, configs: list[ProcessConfig], mailbox: Mailbox[Any]
    ) -> None:
        self.group = group
        self.problem: str | None = None  # with the last thing that they did
        self.lost = False  # the group can't be used again
        self.processes = {config.id: LocalProcess(config) for config in configs}
        self._mailbox, self._timeout = mailbox, configs[0].settings.weight_transfer_timeout
        self._addresses = [inbox_address(None, config.folder, config.id) for config in configs]
        self._deadlines: dict[int, float] = {}  # of those that are at work, by id
        self.send([JoinGroup(group)] * len(configs))

    @property
    def is_busy(self) -> bool:
        return bool(self._deadlines)

    @property
    def exit_fds(self) -> list[int]:
        return [] if self.lost else [process.exit_fd for process in self.processes.values()]

    def send(self, messages: list[JoinGroup] | list[ReceiveTensors]) -> None:
        """One message for each."""
        self.problem = None
        self._deadlines = dict.fromkeys(self.processes, time.monotonic() + self._timeout)
        for address, message in zip(self._addresses, messages, strict=True):
            self._mailbox.send(address, message)

    def note(self, status: ReceiverStatus) -> None:
        if status.state == "lost":
            self.stop(status.problem)
        elif status.state == "done" and not self.lost:
            del self._deadlines[status.sender]
            self.problem = self.problem or status.problem
        elif status.sender in self._deadlines:
            self._deadlines[status.sender] = time.monotonic() + self._timeout

    def check(self, readable: Container[int]) -> None:
        for process in self.processes.values():
            if not self.lost and process.exit_fd in readable:
                self.stop(f"{process} {process.stop(grace=1)}")
        if any(deadline < time.monotonic() for deadline in self._deadlines.values()):
            self.stop("nothing came from the trainer within --weight-transfer-timeout")

    def stop(self, reason: str | None) -> None:
        """Killing them is the only sure way out of a collective."""
        if not self.lost:
            self.lost, self.problem, self._deadlines = True, reason, {}
            for process, address in zip(self.processes.values(), self._addresses, strict=True):
                process.stop()
                self._mailbox.disconnect(address)
