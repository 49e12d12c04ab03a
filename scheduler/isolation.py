"""Lends the replica to one front at a time, for the requests that it suspects of crashes."""

from ..protocol.grammars import CheckGrammar
from ..protocol.quarantine import Isolate
from ..protocol.sequences import AbortRequests, Drop, Submit

Work = Submit | CheckGrammar | Drop | AbortRequests


class Isolation:
    """Other work is not even looked at meanwhile, since that may be what crashes the scheduler."""

    def __init__(self) -> None:
        self.calls: list[Isolate] = []  # in order; the first has the replica, or gets it next
        self.granted = False
        self._deferred: list[Work] = []

    def defers(self, message: Work) -> bool:
        """Whether the message must wait. Aborts apply at once, and again after what they follow."""
        from_holder = isinstance(message, Submit) and message.route.front == self.calls[0].reply_to
        if self.granted and from_holder:
            return False
        self._deferred.append(message)
        return isinstance(message, Submit | CheckGrammar)

    def end(self, fronts: set[str]) -> list[Work]:
        """These fronts are done, or dead. Returns the deferred messages, if none is left."""
        if self.calls and self.calls[0].reply_to in fronts:
            self.granted = False
        self.calls = [call for call in self.calls if call.reply_to not in fronts]
        if self.calls:
            return []
        deferred, self._deferred = self._deferred, []
        return deferred
