"""Messages between the supervisor and its processes.

A process reads its `Assignment` from standard input, binds its inbox, gets ready and says
`Hello`. Once all have, each gets the `Directory`, and a new one whenever a process changes.
"""

from typing import Literal

import msgspec

from .model import ModelInfo
from .settings import Settings

Role = Literal["front", "scheduler", "worker", "detokenizer", "compiler"]


class Message(msgspec.Struct, frozen=True, tag=True):
    """Anything that is sent between processes. Tagged with its class name."""


class Weights(msgspec.Struct, frozen=True):
    folder: str
    version: str = "default"  # as the user names it
    serial: int = 0  # counts updates


class Assignment(Message, frozen=True, kw_only=True):
    id: int = 0  # of this process; never reused
    role: Role
    replica: int | None  # None for fronts and detokenizers, which replicas share
    rank: int  # among the processes of this role and replica; detokenizer i serves front i
    settings: Settings
    model: ModelInfo
    supervisor: str  # its inbox
    folder: str  # private, for sockets
    weights: Weights | None = None  # to load at start
    rendezvous: str = ""  # where a replica's scheduler and workers form their groups
    gpu: int = 0  # a worker's, among those visible
    http_fd: int | None = None  # fronts only: an inherited socket, bound but not yet listening


class Peer(msgspec.Struct, frozen=True):
    role: Role
    replica: int | None
    rank: int
    host: str
    pid: int
    address: str  # its inbox
    admission: str = ""  # workers only: the inbox of their admission thread


class Engine(msgspec.Struct, frozen=True):
    """What is known only once a worker has loaded the model."""

    settings: Settings  # with every default resolved
    sampling_features: frozenset[str]  # those of `options.FEATURES` that the provider supports
    observers: tuple[str, ...]


class Hello(Message, frozen=True):
    peer: Peer
    engine: Engine | None = None  # from workers
    zmq_endpoint: str | None = None  # from front 0: the SDK's door as bound


class Progress(Message, frozen=True):
    """A line for the operator during start-up."""

    text: str


class CannotStart(Message, frozen=True):
    reason: str


class Directory(Message, frozen=True):
    peers: tuple[Peer, ...]
    engine: Engine
    url: str

    def find(self, role: Role) -> list[Peer]:
        return sorted((peer for peer in self.peers if peer.role == role), key=lambda p: p.rank)


class Listening(Message, frozen=True):
    """A front has its first `Directory` and accepts requests."""


class Shutdown(Message, frozen=True):
    """To fronts: fail every open request with this reason, then exit."""

    reason: str
