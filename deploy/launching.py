"""`launch()`, which runs a server for the length of a `with` block."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from ..client import Client
from ..protocol.credentials import api_key, curve_public
from ..protocol.errors import StartError
from .config.flags import settings_from
from .launchers.local import private_folder


@contextlib.contextmanager
def launch(model: str | os.PathLike[str], **settings: Any) -> Iterator[Client]:
    """Start a server and yield a client of it. `settings` are the flags of `stretto serve`.

    HTTP gets a free port unless one is given: see `client.server_info()["url"]`.
    Raises `StartError` if the server can't start. It never outlives this process.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(private_folder())
        defaults = {"port": 0, "log_level": "warning", "zmq_endpoint": f"ipc://{folder}/sdk"}
        resolved = settings_from(defaults | settings | {"model": os.fspath(model)})
        if registry := sys.modules.get("stretto.worker.sampling.registry"):
            # Workers don't know the providers registered in this process, so pass an import path.
            backend = registry.import_path(resolved.sampling_backend) or resolved.sampling_backend
            resolved = msgspec.structs.replace(resolved, sampling_backend=backend)

        outcome_fd, server_end = os.pipe()
        outcomes = stack.enter_context(open(outcome_fd, "rb"))
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "stretto.deploy.launched", str(server_end)],
            stdin=subprocess.PIPE,
            pass_fds=[server_end],
            # Plug-ins are found wherever this process would find them.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        os.close(server_end)
        stack.enter_context(server)  # on leaving, closes its standard input and waits for it
        stack.callback(server.send_signal, signal.SIGHUP)  # unlike SIGTERM, it doesn't drain
        assert server.stdin
        server.stdin.write(msgspec.json.encode(resolved) + b"\n")
        server.stdin.flush()
        outcome = msgspec.json.decode(outcomes.readline() or b"{}")
        if "endpoint" not in outcome:
            raise StartError(outcome.get("error", "the server died while starting"))
        yield stack.enter_context(
            Client(
                outcome["endpoint"], api_key=api_key(resolved), server_key=curve_public(resolved)
            )
        )
