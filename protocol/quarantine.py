"""How a front gets a replica to itself, to find out whether a request is what crashes it."""

from .control import Message
from .sequences import Call


class Isolate(Call, frozen=True):
    """Answered once the replica does no other work. It then runs only what this front submits."""


class EndIsolation(Message, frozen=True):
    front: str  # its inbox
