"""Starts the processes, tells them each other's addresses, restarts them and stops them."""

import contextlib
import functools
import itertools
import signal
import socket
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import psutil
import zmq
from msgspec.structs import replace

from ...protocol.control import (
    CannotStart,
    Directory,
    EngineInfo,
    Hello,
    Listening,
    Message,
    ProcessConfig,
    Progress,
    ReplicaHealthy,
    Role,
    Shutdown,
)
from ...protocol.errors import StartError
from ...protocol.grammars import CompilerCrashed, CompilerUsage, MeasureCompiler, ReplaceCompiler
from ...protocol.logs import log
from ...protocol.mailbox import Mailbox, inbox_address, use_keys
from ...protocol.metrics import Meter, Samples, Scrape, Series
from ...protocol.model import ModelInfo
from ...protocol.pauses import ResumeServer
from ...protocol.recoveries import Recovered, Recovery, count_recoveries_with, recovered
from ...protocol.settings import Settings
from ...protocol.transfers import TrainerGroup
from ..config.adapters import StoredAdapter
from ..launchers.local import Launcher, LocalProcess
from .adapters import AdapterNews, AdapterStore
from .listeners import url_of
from .pauses import PauseNews, Pauses
from .polling import Polling
from .receivers import Receivers
from .restart_groups import Child, ProcessDied, RestartGroup
from .transfers import TransferNews, Transfers
from .weight_updates import WeightNews, WeightUpdates

Lifecycle = Hello | Progress | CannotStart | Listening | ReplicaHealthy | Recovered
Compilers = MeasureCompiler | ReplaceCompiler
Administration = WeightNews | AdapterNews | PauseNews | TransferNews
Incoming = Lifecycle | Compilers | Samples | Scrape | Administration

_STOPPING = "The server is shutting down."
_FRONT_GRACE = 2  # seconds for a front to send its clients their errors
_RESTARTS: dict[Role, Recovery] = {
    "scheduler": "replica_restart",
    "worker": "replica_restart",
    "front": "front_restart",
    "detokenizer": "detokenizer_restart",
    "compiler": "compiler_restart",
}


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        adapters: list[StoredAdapter],
        folder: str,
        received_folder: str,  # for a trainer's tensors
        launcher: Launcher,
        listeners: list[socket.socket],
        on_ready: Callable[[Directory], None],
    ) -> None:
        self._api_key = settings.api_key  # only fronts get it
        # The user's settings. Once all processes have started, these become the resolved ones.
        self._settings = replace(settings, api_key=None)
        self._model = model
        self._folder = folder
        self._launcher = launcher
        self._listeners = listeners
        self._on_ready = on_ready
        use_keys(launcher.network)
        address = inbox_address(launcher.network, folder, "supervisor")
        self._mailbox = Mailbox[Incoming](address, Incoming)
        self._polling = Polling(settings, self._mailbox.send)
        self._meter = meter = Meter(None)
        # These wait for the directory, so that a caller who gets an answer also sees its effect.
        self._after_directory: list[tuple[str, Message]] = []
        self._weights = WeightUpdates(settings, model, meter, self._send_later)
        self._pauses = Pauses(meter, self._send_later)
        self._transfers = Transfers(
            received_folder, self._weights, self._start_receivers, meter, self._send_later
        )
        self._adapters = AdapterStore(settings, model, adapters, self._mailbox.send)
        # Links recover on a thread of their own, so the counts go through a queue.
        self._recoveries = SimpleQueue[Recovered]()
        count_recoveries_with(self._recoveries.put)
        self._ids = itertools.count(1)
        self._fronts: list[RestartGroup] = []
        self._groups = list(self._plan_groups())
        self._engine: EngineInfo | None = None
        self._directory: Directory | None = None  # None until all have started once
        self._fronts_not_listening = len(listeners)
        self._drain_until: float | None = None

    def run(self) -> None:
        signals, signalled = socket.socketpair()
        signalled.setblocking(False)
        signal.set_wakeup_fd(signalled.fileno())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        reason = _STOPPING
        try:
            while self._run_once(signals):
                pass
        except ProcessDied as error:
            reason = f"The server is stopping: {error}"
            raise
        finally:
            signal.set_wakeup_fd(-1)
            self._tell_fronts(Shutdown(reason))
            self._transfers.close()
            for group in self._groups:
                serving = self._directory and group in self._fronts and group.peers
                group.stop(_FRONT_GRACE if serving else 0)
            self._mailbox.close()

    def _plan_groups(self) -> Iterator[RestartGroup]:
        replicas = range(self._settings.data_parallel_size)
        for replica in replicas:
            yield RestartGroup(functools.partial(self._start_replica, replica), replica)
        for rank in range(len(self._listeners)):
            self._fronts.append(
                RestartGroup(functools.partial(self._start_local, "front", None, rank))
            )
            yield self._fronts[-1]
            yield RestartGroup(functools.partial(self._start_local, "detokenizer", None, rank))
        if self._settings.grammar_backend != "none":
            for place in itertools.product(replicas, range(self._settings.grammar_compilers or 0)):
                yield RestartGroup(functools.partial(self._start_local, "compiler", *place))

    def _process_config(self, role: Role, replica: int | None, rank: int) -> ProcessConfig:
        return ProcessConfig(
            id=next(self._ids),
            role=role,
            replica=replica,
            rank=rank,
            settings=replace(self._settings, api_key=self._api_key if role == "front" else None),
            model=self._model,
            supervisor=self._mailbox.address,
            folder=self._folder,
            network=self._launcher.network,
            weights=self._weights.current,
            is_restart=self._directory is not None,
            http_fd=self._listeners[rank].fileno() if role == "front" else None,
        )

    def _start_local(self, role: Role, replica: int | None, rank: int) -> list[Child]:
        process_config = self._process_config(role, replica, rank)
        return [Child(process_config, LocalProcess(process_config))]

    def _members(self, replica: int) -> list[ProcessConfig]:
        ranks = range(self._settings.tensor_parallel_size)
        members = [self._process_config("scheduler", replica, 0)]
        return members + [self._process_config("worker", replica, rank) for rank in ranks]

    def _start_replica(self, replica: int) -> list[Child]:
        members = self._members(replica)
        return list(map(Child, members, self._launcher.start_replica(members)))

    def _start_receivers(self, group: TrainerGroup) -> Receivers:
        ranks = range(self._settings.tensor_parallel_size * self._settings.data_parallel_size)
        configs = [replace(self._process_config("receiver", None, i), gpu=i) for i in ranks]
        return Receivers(group, configs, self._mailbox)

    def _send_later(self, address: str, message: Message) -> None:
        self._after_directory.append((address, message))

    def _startable_groups(self) -> list[RestartGroup]:
        """While a trainer has the GPU's memory, a replica that has died stays down."""
        asleep = self._pauses.weights_released
        return [group for group in self._groups if group.replica is None or not asleep]

    def _children(self) -> Iterator[tuple[RestartGroup, Child]]:
        """Iterate over all children.

        If a group restarts meanwhile, its old children are skipped.
        """
        for group in self._groups:
            yield from ((group, child) for child in list(group.children) if child in group.children)

    def _run_once(self, signals: socket.socket) -> bool:
        """Wait for events and handle them. Returns False when it is time to stop."""
        for group in self._startable_groups():
            group.start_if_due()
        poller = zmq.Poller()
        exits = [child.process.exit_fd for _, child in self._children()]
        exits += [fd for each in self._transfers.groups.values() for fd in each.exit_fds]
        for source in (self._mailbox.inbox, signals.fileno(), *exits):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(self._milliseconds_to_wait()))
        if signals.fileno() in ready and not self._begin_drain(signals.recv(1)[0]):
            return False
        for group, child in self._children():
            if child.process.exit_fd in ready:
                self._on_failure(group, child, child.process.stop(grace=1))
        for receivers in self._transfers.groups.values():
            receivers.check(ready)
        for message in self._mailbox.drain():
            self._handle(message)
        while not self._recoveries.empty():
            self._handle(self._recoveries.get())
        self._publish_directory()
        if self._directory:
            hanging = self._polling.tend(self._directory)
            for group, child in self._children():
                if child.process_config.id in hanging:
                    self._on_failure(group, child, "does not answer")
            for group in self._groups:
                if late := group.late_child(self._settings.restart_timeout):
                    self._on_failure(group, late, f"is not ready after {late.age:.0f} s")
            self._tend_administration(self._directory)
        if self._drain_until is None:
            return True
        return (
            any(group.children for group in self._fronts) and time.monotonic() < self._drain_until
        )

    def _tend_administration(self, directory: Directory) -> None:
        replicas = (group for group in self._groups if group.replica is not None)
        starting = any(group.children and not group.peers for group in replicas)
        self._weights.tend(directory)
        self._transfers.tend(directory, self._pauses.paused, starting)
        self._pauses.tend(directory, self._weights.is_busy, starting)
        self._adapters.tend(directory)
        self._publish_directory()
        self._polling.totals.add(self._meter.take())
        for address, message in self._after_directory:
            self._mailbox.send(address, message)
        self._after_directory.clear()

    def _milliseconds_to_wait(self) -> int | None:
        if self._directory is None:
            return None
        times = [
            self._polling.next_deadline,
            self._weights.next_deadline,
            self._adapters.next_deadline,
            self._drain_until,
            *(c.start_at for c in self._startable_groups()),
        ]
        return int(max(min(t for t in times if t is not None) - time.monotonic(), 0) * 1000) + 1

    def _begin_drain(self, signal_number: int) -> bool:
        """Start a graceful shutdown on a first SIGTERM. Returns False to stop at once instead."""
        if signal_number != signal.SIGTERM or self._drain_until or not self._directory:
            return False
        grace = self._settings.shutdown_timeout
        log.info("Finishing open requests, for at most %g s", grace)
        self._drain_until = time.monotonic() + grace
        self._tell_fronts(Shutdown(_STOPPING, drain=True))
        for group in self._fronts:
            # A front that is still starting has no requests, and must not accept any.
            if not group.peers:
                group.stop()
        return True

    def _tell_fronts(self, message: Shutdown) -> None:
        for front in self._directory.find("front") if self._directory else []:
            self._mailbox.send(front.address, message)

    def _on_failure(self, group: RestartGroup, child: Child, reason: str) -> None:
        cause = f"{child.process} {reason}"
        if self._directory is None:
            raise ProcessDied(cause)
        if self._drain_until and group in self._fronts:
            group.stop()
            return
        role, replica = child.process_config.role, child.process_config.replica
        recovered(_RESTARTS[role], f"Restarting: {cause}")
        crashed = isinstance(child.process, LocalProcess) and child.process.crashed
        if role == "compiler" and crashed and child.peer:
            for scheduler in self._directory.find("scheduler", replica):
                self._mailbox.send(scheduler.address, CompilerCrashed(child.peer.address))
        if group.replica is not None:
            if group.peers:
                self._weights.note_crash(group.replica)
            self._polling.totals.replica_down(group.replica)
            self._polling.totals.add([Series("replica_restarts_total", group.replica, (), 1)])
        group.restart(cause)
        self._publish_directory()
        self._polling.follow(self._directory)

    def _handle(self, message: Incoming) -> None:
        match message:
            case Progress(text):
                log.info("%s", text)
            case CannotStart(sender, reason):
                if self._directory is None:
                    raise StartError(reason)
                for group, child in self._children():
                    if child.process_config.id == sender:
                        self._on_failure(group, child, f"can't start: {reason}")
            case Hello():
                self._on_hello(message)
            case Listening():
                self._fronts_not_listening -= 1
                if self._directory and self._fronts_not_listening == 0:
                    self._on_ready(self._directory)
            case ReplicaHealthy(replica):
                self._groups[replica].deaths = 0
            case Recovered(kind):
                self._polling.totals.add([Series("recoveries_total", None, (kind,), 1)])
            case MeasureCompiler():
                self._measure_compiler(message)
            case ReplaceCompiler(address, reason):
                for group, child in self._children():
                    if child.peer and child.peer.address == address:
                        self._on_failure(group, child, reason)
            case Samples():
                self._polling.receive(message)
            case Scrape() if self._directory:
                self._polling.scrape(message, self._directory)
            case _ if isinstance(message, WeightNews):
                self._weights.handle(message)
            case _ if isinstance(message, PauseNews):
                if isinstance(message, ResumeServer) and self._pauses.paused:
                    self._transfers.before_resume()
                self._pauses.handle(message)
            case _ if isinstance(message, TransferNews):
                self._transfers.handle(message)
            case _ if isinstance(message, AdapterNews):
                self._adapters.handle(message)

    def _measure_compiler(self, call: MeasureCompiler) -> None:
        """A compiler that has died gets no answer: the next directory says so."""
        for _, child in self._children():
            if child.peer and child.peer.address == call.compiler:
                with contextlib.suppress(psutil.NoSuchProcess):
                    seconds = sum(psutil.Process(child.peer.pid).cpu_times()[:2])
                    self._mailbox.send(call.reply_to, CompilerUsage(call.compiler, seconds))

    def _on_hello(self, hello: Hello) -> None:
        for group in self._groups:
            group.mark_ready(hello.peer)
        if self._directory:
            return
        if hello.zmq_endpoint:
            self._settings = replace(self._settings, zmq_endpoint=hello.zmq_endpoint)
        if engines := [engine for engine in (self._engine, hello.engine) if engine]:
            # Use the smallest KV cache, since any request must fit any replica.
            self._engine = min(engines, key=lambda engine: engine.settings.kv_cache_tokens)

    def _publish_directory(self) -> None:
        """Send everyone the directory, if it has changed."""
        if self._directory is None:
            if self._engine is None or not all(group.peers for group in self._groups):
                return
            in_force = replace(self._engine.settings, zmq_endpoint=self._settings.zmq_endpoint)
            self._engine = replace(self._engine, settings=in_force)
            self._settings = replace(in_force, sampling_backend=self._settings.sampling_backend)
            self._adapters.start(self._engine)
        assert self._engine
        peers = tuple(peer for group in self._groups for peer in group.peers)
        url, weights = url_of(self._listeners[0]), self._weights
        directory = Directory(
            peers, self._engine, url, weights.current, *weights.state, self._adapters.listed
        )
        directory = replace(directory, pause=self._pauses.pause)
        if directory != self._directory:
            self._directory = directory
            self._mailbox.follow(directory)
            for peer in peers:
                self._mailbox.send(peer.address, directory)
            if self._settings.spare_processes and all(group.peers for group in self._groups):
                self._launcher.keep_spares(self._members(0))
