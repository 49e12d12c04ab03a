"""The supervisor's entry point under `launch()`.

It reads its settings from standard input, and reports the outcome of the start on a pipe.
"""

import os
import signal
import sys
import threading

import msgspec

from ..protocol.errors import StartError
from ..protocol.settings import Settings
from .serving import serve
from .supervision.restart_groups import ProcessDied


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGHUP)


def _report(**outcome: str | None) -> None:
    os.write(int(sys.argv[1]), msgspec.json.encode(outcome) + b"\n")


def main() -> None:
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        serve(settings, lambda directory: _report(endpoint=directory.engine.settings.zmq_endpoint))
    except StartError as error:
        _report(error=str(error))
        sys.exit(1)
    except ProcessDied as error:
        _report(error=str(error))
        sys.exit(f"stretto: {error}")


if __name__ == "__main__":
    main()
