"""Starts the processes, introduces them to each other, watches them and stops them."""

import contextlib
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Callable

import msgspec
import zmq

from ..protocol.control import (
    Assignment,
    CannotStart,
    Directory,
    Engine,
    Hello,
    Listening,
    Progress,
    Role,
    Shutdown,
)
from ..protocol.errors import StartError
from ..protocol.grammars import ReplaceCompiler
from ..protocol.mailbox import Mailbox
from ..protocol.model import ModelInfo
from ..protocol.settings import Settings
from .checkpoint import read_checkpoint
from .listeners import bind_http, url_of
from .processes import Process

log = logging.getLogger("stretto")

Incoming = Hello | Progress | CannotStart | Listening | ReplaceCompiler


class ProcessDied(Exception):
    """The server can't go on."""


def serve(settings: Settings, on_ready: Callable[[Directory], None]) -> None:
    """Run until SIGINT or SIGTERM. Call it from the main thread."""
    settings = _with_host_defaults(settings)
    assert settings.api_server_count
    with contextlib.ExitStack() as stack:
        listeners = bind_http(settings.host, settings.port, settings.api_server_count)
        for listener in listeners:
            stack.enter_context(listener)
        settings = msgspec.structs.replace(settings, port=listeners[0].getsockname()[1])
        log.info("Reading %s", settings.model)
        model = read_checkpoint(settings)
        if settings.skip_tokenizer_init or not model.eos_ids:
            if settings.grammar_backend not in ("auto", "none"):
                raise StartError("--grammar-backend needs a tokenizer, and a model with an EOS id")
            settings = msgspec.structs.replace(settings, grammar_backend="none")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stretto-"))
        Supervisor(settings, model, folder, listeners, on_ready).run()


def _with_host_defaults(settings: Settings) -> Settings:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quarter = min((cores or 1) // 4, 4)
    return msgspec.structs.replace(
        settings,
        served_model_name=settings.served_model_name or settings.model,
        api_server_count=settings.api_server_count or max(quarter, 1),
        grammar_compilers=settings.grammar_compilers or max(quarter, 2),
    )


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        folder: str,
        listeners: list[socket.socket],
        on_ready: Callable[[Directory], None],
    ) -> None:
        self._settings = settings
        self._model = model
        self._folder = folder
        self._listeners = listeners
        self._on_ready = on_ready
        self._mailbox = Mailbox[Incoming](f"ipc://{folder}/supervisor", Incoming)
        self._processes: list[Process] = []
        self._engine: Engine | None = None
        self._zmq_endpoint: str | None = None
        self._directory: Directory | None = None
        self._fronts_not_listening = len(listeners)

    def run(self) -> None:
        signals, signalled = socket.socketpair()
        signalled.setblocking(False)
        signal.set_wakeup_fd(signalled.fileno())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        reason = "the server is shutting down"
        try:
            self._start("worker", replica=0)
            self._start("scheduler", replica=0)
            for rank, listener in enumerate(self._listeners):
                self._start("front", rank=rank, http_fd=listener.fileno())
                self._start("detokenizer", rank=rank)
            if self._settings.grammar_backend != "none":
                for rank in range(self._settings.grammar_compilers or 0):
                    self._start("compiler", replica=0, rank=rank)
            self._watch(until_readable=signals.fileno())
        except ProcessDied as error:
            reason = f"{reason}: {error}"
            raise
        finally:
            self._stop_all(reason)

    def _start(
        self, role: Role, replica: int | None = None, rank: int = 0, http_fd: int | None = None
    ) -> None:
        inbox = self._mailbox.address
        assignment = Assignment(
            role=role,
            replica=replica,
            rank=rank,
            settings=self._settings,
            model=self._model,
            supervisor=inbox,
            folder=self._folder,
            http_fd=http_fd,
            rendezvous=f"{self._folder}/replica",
        )
        self._processes.append(Process(assignment))

    def _watch(self, until_readable: int) -> None:
        while True:
            poller = zmq.Poller()
            for source in (
                self._mailbox.inbox,
                until_readable,
                *(p.exit_fd for p in self._processes),
            ):
                poller.register(source, zmq.POLLIN)
            ready = dict(poller.poll())
            if until_readable in ready:
                return
            for process in [p for p in self._processes if p.exit_fd in ready]:
                self._replace(process, grace=1)
            for message in self._mailbox.drain():
                self._handle(message)

    def _replace(self, process: Process, grace: float) -> None:
        self._processes.remove(process)
        obituary = f"{process} {process.stop(grace)}"
        if process.assignment.role != "compiler" or process.peer is None:
            raise ProcessDied(obituary)
        log.warning("Replacing a process: %s", obituary)
        self._mailbox.disconnect(process.peer.address)
        self._processes.append(Process(process.assignment))
        self._introduce()

    def _handle(self, message: Incoming) -> None:
        match message:
            case Progress(text):
                log.info("%s", text)
            case CannotStart(reason):
                raise StartError(reason)
            case Hello():
                self._engine = message.engine or self._engine
                self._zmq_endpoint = message.zmq_endpoint or self._zmq_endpoint
                for process in self._processes:
                    if process.pid == message.peer.pid:
                        process.peer = message.peer
                self._introduce()
            case ReplaceCompiler(address):
                for process in [p for p in self._processes if p.peer and p.peer.address == address]:
                    self._replace(process, grace=0)
            case Listening():
                self._fronts_not_listening -= 1
                if self._directory and not self._fronts_not_listening:
                    self._on_ready(self._directory)

    def _introduce(self) -> None:
        peers = tuple(process.peer for process in self._processes if process.peer)
        if self._engine is None or (not self._directory and len(peers) < len(self._processes)):
            return
        settings = msgspec.structs.replace(self._engine.settings, zmq_endpoint=self._zmq_endpoint)
        engine = msgspec.structs.replace(self._engine, settings=settings)
        self._directory = Directory(peers, engine, url_of(self._listeners[0]))
        for peer in peers:
            self._mailbox.send(peer.address, self._directory)

    def _stop_all(self, reason: str) -> None:
        """Fronts first tell their clients why."""
        serving = self._directory.find("front") if self._directory else []
        for peer in serving:
            self._mailbox.send(peer.address, Shutdown(reason))
        for process in self._processes:
            process.stop(grace=2 if process.peer in serving else 0)
        self._mailbox.close()
