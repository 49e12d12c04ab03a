"""Starts and stops supervised processes on this host."""

import contextlib
import os
import signal
import subprocess
import sys

import msgspec

from ..protocol.control import Assignment, Peer


class Process:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.peer: Peer | None = None  # set once it has said hello
        # `exit_fd` turns readable when the process, the only holder of the other end, is gone.
        self.exit_fd, held = os.pipe()
        inherited = [held] if assignment.http_fd is None else [held, assignment.http_fd]
        self._popen = subprocess.Popen(
            # -P: a folder called `worker` or `tokenizers` in the user's directory is not ours.
            [sys.executable, "-P", "-m", "stretto.deploy.child", assignment.role],
            stdin=subprocess.PIPE,
            pass_fds=inherited,
            env=_environment(assignment),
            process_group=0,  # Ctrl-C is for the supervisor, which stops us in order
        )
        os.close(held)
        self.pid = self._popen.pid
        assert self._popen.stdin
        self._popen.stdin.write(msgspec.json.encode(assignment) + b"\n")
        self._popen.stdin.flush()

    def __str__(self) -> str:
        return f"{self.assignment.role} {self.assignment.rank} (pid {self.pid})"

    def stop(self, grace: float = 0) -> str:
        """Kill it and what it started, unless it exits within `grace`. Say how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        status = self._popen.wait()
        assert self._popen.stdin
        self._popen.stdin.close()
        os.close(self.exit_fd)
        return (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with {status}"
        )


def _environment(assignment: Assignment) -> dict[str, str]:
    defaults = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy does no matrix work here
    if assignment.role != "worker":
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults | dict(os.environ)
