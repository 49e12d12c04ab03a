"""What the supervisor needs of a launcher, and the one that starts processes on this host."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Protocol

import msgspec
from msgspec.structs import replace

from ...protocol.control import Network, ProcessConfig
from ...protocol.sdk import API_KEY_VARIABLE
from ...protocol.settings import Settings

_SECRETS = (API_KEY_VARIABLE, "RAY_AUTH_TOKEN")  # a front gets its key on standard input


class Process(Protocol):
    exit_fd: int  # turns readable when the process is gone, or could not be started
    started_at: float | None  # None while it waits for a place to run

    def stop(self, grace: float = 0) -> str:
        """Kill it unless it exits within `grace`, and say how it ended. May be called again."""


class Launcher(Protocol):
    network: Network | None  # of this host, if replicas may be on others

    def start_replica(self, members: list[ProcessConfig]) -> list[Process]:
        """The scheduler, then the workers. Gives them a rendezvous and GPUs, and doesn't wait."""

    def close(self) -> None: ...


class LocalLauncher:
    network: Network | None = None

    def __init__(self, settings: Settings, folder: str) -> None:
        self._ranks = settings.tensor_parallel_size
        self._folder = folder

    def start_replica(self, members: list[ProcessConfig]) -> list[Process]:
        rendezvous = f"{self._folder}/rendezvous-{members[0].id}"
        first_gpu = (members[0].replica or 0) * self._ranks
        return [
            LocalProcess(replace(member, rendezvous=rendezvous, gpu=first_gpu + member.rank))
            for member in members
        ]

    def close(self) -> None:
        pass


class LocalProcess:
    """It dies with the thread that made it."""

    def __init__(self, process_config: ProcessConfig) -> None:
        self._name = process_config.name
        self._fate: str | None = None
        self.exit_fd, held = os.pipe()  # the process is the only holder of the other end
        inherited = [
            fd for fd in (held, process_config.http_fd, process_config.rendezvous_fd) if fd
        ]
        self._popen = subprocess.Popen(
            # -P: a folder called `worker` or `tokenizers` in the user's directory is not ours.
            [sys.executable, "-P", "-m", "stretto.deploy.child", process_config.role],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=inherited,
            env=_environment(process_config),
            process_group=0,  # Ctrl-C is for the supervisor, which stops us in order
        )
        self.started_at: float | None = time.monotonic()
        os.close(held)
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):  # killed already: `exit_fd` will tell
            self._popen.stdin.write(msgspec.json.encode(process_config) + b"\n")

    def __str__(self) -> str:
        return f"{self._name} (pid {self._popen.pid})"

    def stop(self, grace: float = 0) -> str:
        if self._fate is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(grace)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)  # with any compilers that it ran
            status = self._popen.wait()
            assert self._popen.stdin
            self._popen.stdin.close()
            os.close(self.exit_fd)
            self._fate = (
                f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            )
        return self._fate


def _environment(process_config: ProcessConfig) -> dict[str, str]:
    defaults = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy does no matrix work here
    if process_config.role != "worker":
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults | {name: value for name, value in os.environ.items() if name not in _SECRETS}


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """For sockets. A shell removes it, so that even SIGKILL leaves nothing behind."""
    folder = tempfile.mkdtemp(prefix="stretto-")
    script = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", script, folder],
        stdin=subprocess.PIPE,
        env={"PATH": os.defpath},
        process_group=0,
    )
    try:
        yield folder
    finally:
        janitor.communicate(b"\n")  # a fork of this process may hold the pipe open
