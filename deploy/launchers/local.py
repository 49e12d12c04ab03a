"""The launcher interface, and the launcher that starts processes on this host."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import msgspec
import psutil
from msgspec.structs import replace

from ...protocol.control import Network, ProcessConfig
from ...protocol.errors import StartError
from ...protocol.sdk import API_KEY_VARIABLE
from ...protocol.settings import Settings
from ...worker.memory_saver import sleep_environment
from ...worker.requirements import tool_path

# Variables that children don't inherit. A front gets the API key on standard input.
_SECRETS = (API_KEY_VARIABLE, "RAY_AUTH_TOKEN")
_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's, which psutil doesn't show


class Process(Protocol):
    exit_fd: int  # turns readable when the process is gone, or could not be started
    started_at: float | None  # None while it waits for resources

    def stop(self, grace: float = 0) -> str:
        """Kill it unless it exits within `grace`, and say how it ended. May be called again."""


class Launcher(Protocol):
    network: Network | None  # this host's settings, if replicas may run on other hosts

    def start_replica(self, members: list[ProcessConfig]) -> list[Process]:
        """Start `members`, the scheduler and then the workers, without waiting for them.

        The launcher assigns their rendezvous and GPUs.
        """

    def keep_spares(self, members: list[ProcessConfig]) -> None:
        """Have processes ready for the next `start_replica`, if it can."""

    def close(self) -> None: ...


class LocalLauncher:
    network: Network | None = None

    def __init__(self, settings: Settings, folder: str) -> None:
        _check_host_caches(settings)
        self._ranks = settings.tensor_parallel_size
        self._folder = folder
        self._spares: list[LocalProcess] = []

    def start_replica(self, members: list[ProcessConfig]) -> list[Process]:
        rendezvous = f"{self._folder}/rendezvous-{members[0].id}"
        first_gpu = (members[0].replica or 0) * self._ranks
        configs = [replace(m, rendezvous=rendezvous, gpu=first_gpu + m.rank) for m in members]
        if not self._spares or any(spare.has_exited for spare in self._spares):
            self.close()
            return [*map(LocalProcess, configs)]
        spares, self._spares = self._spares, []
        for spare, config in zip(spares, configs, strict=True):
            spare.configure(config)
        return [*spares]

    def keep_spares(self, members: list[ProcessConfig]) -> None:
        self._spares = self._spares or [LocalProcess(each, is_spare=True) for each in members]

    def close(self) -> None:
        while self._spares:
            self._spares.pop().stop()


class LocalProcess:
    """A child process on this host. It is killed when the thread that started it exits."""

    def __init__(self, process_config: ProcessConfig, is_spare: bool = False) -> None:
        """A spare prepares for a config like this one, and waits for `configure`."""
        self._exit_reason: str | None = None
        self.exit_fd, write_fd = os.pipe()  # only the child keeps the write end open
        inherited = [
            fd for fd in (write_fd, process_config.http_fd, process_config.rendezvous_fd) if fd
        ]
        self._popen = subprocess.Popen(
            # With -P, a folder called `worker` or `tokenizers` in the working directory can't
            # shadow a package.
            [sys.executable, "-P", "-m", "stretto.deploy.child", process_config.role]
            + ["spare"] * is_spare,
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=inherited,
            env=_environment(process_config),
            # Ctrl-C goes only to the supervisor, which stops the children in order.
            process_group=0,
        )
        os.close(write_fd)
        self.configure(process_config)

    def configure(self, process_config: ProcessConfig) -> None:
        self._name = process_config.name
        self.started_at: float | None = time.monotonic()
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):  # it is already dead, as `exit_fd` will show
            self._popen.stdin.write(msgspec.json.encode(process_config) + b"\n")

    def __str__(self) -> str:
        return f"{self._name} (pid {self._popen.pid})"

    @property
    def has_exited(self) -> bool:
        return self._popen.poll() is not None

    @property
    def crashed(self) -> bool:
        """Whether it has ended by a fault of its own, and not by someone's signal."""
        status = self._popen.returncode or 0
        return status > 0 or -status in _FAULT_SIGNALS

    def stop(self, grace: float = 0) -> str:
        if self._exit_reason is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(grace)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                # Kill the whole group, which includes any compiler, such as nvcc, that it started.
                os.killpg(self._popen.pid, signal.SIGKILL)
            status = self._popen.wait()
            assert self._popen.stdin
            self._popen.stdin.close()
            os.close(self.exit_fd)
            self._exit_reason = (
                f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            )
        return self._exit_reason


def _check_host_caches(settings: Settings) -> None:
    """Workers start side by side, so each would find room for its own share."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # it is missing, or says "max"
        free = min(free, int(_MEMORY_LIMIT.read_text()))
    if (needed := settings.kv_offloading_size * settings.data_parallel_size) > free / 2**30:
        raise StartError(
            f"--kv-offloading-size needs {needed:g} GiB for all ranks and replicas, "
            f"and the host has {free / 2**30:.1f} free"
        )


def _environment(process_config: ProcessConfig) -> dict[str, str]:
    defaults = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy does no matrix work here
    if process_config.role != "worker":
        defaults["OMP_NUM_THREADS"] = "1"
    if process_config.role == "receiver":  # torch logs a stack trace whenever a trainer exits
        defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    if process_config.role == "worker":
        inherited |= sleep_environment(process_config.settings)
    return defaults | inherited | {"PATH": tool_path()}


@contextlib.contextmanager
def private_folder(parent: str | None = None) -> Iterator[str]:
    """A temporary folder. A shell removes it, so even SIGKILL leaves nothing behind."""
    folder = tempfile.mkdtemp(prefix="stretto-", dir=parent)
    script = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", script, folder],
        stdin=subprocess.PIPE,
        env={"PATH": os.defpath},
        process_group=0,
    )
    try:
        yield folder
    finally:
        # Send a line, since a fork of this process may keep the pipe open.
        cleaner.communicate(b"\n")
