"""Messages between the supervisor and its processes.

A process reads its `ProcessConfig` from standard input, binds its inbox, initialises itself and
sends `Hello`. Once all have done so, each gets the `Directory` of addresses, and a new one whenever
a process starts or dies.
"""

from typing import Literal

import msgspec

from .model import ModelInfo, ModelSpec
from .settings import EngineConfig, Settings

Role = Literal["front", "scheduler", "worker", "detokenizer", "compiler", "receiver"]
ServerState = Literal["serving", "draining", "loading"]
# The last two are peers' names that stand for no memory of their own.
MemoryTag = Literal["weights", "kv_cache", "cuda_graph", "scheduling"]


class Message(msgspec.Struct, frozen=True, tag=True):
    """Anything that is sent between processes. Tagged with its class name."""


class ReceivedWeights(msgspec.Struct, frozen=True):
    """A trainer's tensors, which replace those of a folder."""

    files: tuple[str, ...]  # safetensors; a later one's tensors replace an earlier one's
    follows: int  # the serial of the weights before
    fresh: int  # how many files, at the end, those didn't have
    in_first_folder: bool


class Weights(msgspec.Struct, frozen=True):
    folder: str
    version: str = "default"  # as the user names it
    serial: int = 0  # the number of updates so far
    received: ReceivedWeights | None = None

    @property
    def in_first_folder(self) -> bool:
        """It is the served model's, which may be another on each node, or hold no weights."""
        return self.received.in_first_folder if self.received else not self.serial


class Pause(msgspec.Struct, frozen=True):
    """New requests wait in their fronts. See pauses.py."""

    serial: int
    # The requests that have started go on, or keep their rows and KV, or go back to their fronts.
    running: Literal["finish", "freeze", "retract"]
    aborts: int = 0  # each time this count grows, all open requests are aborted
    stopped: bool = False  # schedulers run no step
    flushes: int = 0  # each time this count grows, the KV cache is emptied
    released: tuple[MemoryTag, ...] = ()


class Adapter(msgspec.Struct, frozen=True):
    name: str
    path: str  # as the user gave it
    serial: int  # from 1; one that replaces it under the same name has another


class AdapterList(msgspec.Struct, frozen=True):
    """The LoRA adapters that a new request may name."""

    adapters: tuple[Adapter, ...] = ()
    version: int = 0  # the number of changes so far


class Network(msgspec.Struct, frozen=True):
    """The network settings of a server that spans hosts."""

    host: str  # the only address that this process listens on
    secret_key: str  # for CURVE: made at launch, and shared by all of the server's processes


class ProcessConfig(Message, frozen=True, kw_only=True):
    id: int = 0  # of this process; never reused
    role: Role
    replica: int | None  # None for fronts and detokenizers, which replicas share
    rank: int  # among the processes of this role and replica; detokenizer i serves front i
    settings: Settings
    model: ModelInfo
    supervisor: str  # the address of the supervisor's inbox
    folder: str  # a private folder for IPC sockets
    network: Network | None = None  # if set, inboxes use TCP and not the folder
    weights: Weights | None = None  # to load at start
    rendezvous: str = ""  # where a replica's process groups meet: a path, or tcp://HOST:PORT
    rendezvous_fd: int | None = None  # an inherited socket, for the worker that hosts a TCP store
    is_restart: bool = False  # the server is up, and requests may be waiting for this process
    gpu: int = 0  # a worker's GPU, as an index among the visible ones
    http_fd: int | None = None  # fronts only: an inherited socket, bound but not yet listening

    @property
    def name(self) -> str:
        place = self.rank if self.replica is None else f"{self.replica}.{self.rank}"
        return f"{self.role} {place}"


class Peer(msgspec.Struct, frozen=True):
    role: Role
    replica: int | None
    rank: int
    host: str
    pid: int
    address: str  # its inbox
    id: int = 0  # its `ProcessConfig.id`
    admission: str = ""  # workers only: the inbox of their admission thread


class EngineInfo(msgspec.Struct, frozen=True):
    """What is known only once a worker has loaded the model."""

    settings: EngineConfig
    sampling_features: frozenset[str]  # those of `options.FEATURES` that the provider supports
    observers: tuple[str, ...]
    spec: ModelSpec = ModelSpec()


class Hello(Message, frozen=True):
    peer: Peer
    engine: EngineInfo | None = None  # from workers
    zmq_endpoint: str | None = None  # from front 0: the address that the SDK's socket is bound to


class Progress(Message, frozen=True):
    """A line for the operator during start-up."""

    text: str


class CannotStart(Message, frozen=True):
    sender: int
    reason: str


class Directory(Message, frozen=True):
    """The address of every process. A replica is listed only while all its processes are up."""

    peers: tuple[Peer, ...]
    engine: EngineInfo
    url: str
    weights: Weights = Weights("")  # the only ones that requests may run on
    state: ServerState = "serving"  # see weights.py
    next_weights: Weights | None = None  # unless it is serving
    adapters: AdapterList = AdapterList()
    pause: Pause | None = None

    def find(self, role: Role, replica: int | None = None) -> list[Peer]:
        return [p for p in self.peers if p.role == role and replica in (None, p.replica)]


class Listening(Message, frozen=True):
    """A front has its first `Directory` and accepts requests."""


class Shutdown(Message, frozen=True):
    """To fronts: refuse requests with this reason, fail the open ones, and exit."""

    reason: str
    drain: bool = False  # let the open ones finish instead


class ReplicaHealthy(Message, frozen=True):
    """Resets a replica's crash count: it has served a request, or one may have crashed it."""

    replica: int
