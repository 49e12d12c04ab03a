"""The entry point of every supervised process: `python -m stretto.deploy.child ROLE`.

Its config comes on standard input. With `spare` after the role, it first gets a config like that,
with which it does its imports while nobody waits for it.
"""

import ctypes
import gc
import importlib
import os
import signal
import sys
import threading
from types import ModuleType

import msgspec

from ..protocol.control import CannotStart, ProcessConfig
from ..protocol.errors import Fault, StartError
from ..protocol.logs import configure, log
from ..protocol.mailbox import SharedSender, use_keys
from ..protocol.recoveries import count_recoveries_with

_MODULES = {
    "front": "tokenizer_proc.front.process",
    "detokenizer": "tokenizer_proc.detokenizer.process",
    "scheduler": "scheduler.process",
    "worker": "worker.process",
    "compiler": "grammar.compiler",
    "receiver": "worker.receiver.process",
}
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """Exit when standard input closes. The parent holds it open for as long as it lives."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # also works while native code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _die_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Exit if any thread raises, so that we are restarted and no request waits for it forever."""
    log.error("Stopping: a thread failed", exc_info=failure.exc_value)
    os._exit(1)


def _read_config() -> ProcessConfig:
    if not (line := sys.stdin.buffer.readline()):
        os._exit(1)  # the parent is gone
    return msgspec.json.decode(line, type=ProcessConfig)


def _module_of(process_config: ProcessConfig) -> ModuleType:
    return importlib.import_module(f"stretto.{_MODULES[process_config.role]}")


def main() -> None:
    threading.excepthook = _die_with_thread
    # Make garbage collections rare: with torch imported, a full one stalls a step for tens of
    # milliseconds.
    gc.set_threshold(50_000, 20, 100)
    process_config = _read_config()
    if sys.argv[2:] == ["spare"]:
        module = _module_of(process_config)
        if process_config.role == "worker":
            module.prepare(process_config)
        process_config = _read_config()
    _die_with_parent()
    configure(process_config.settings, process_config.name)
    use_keys(process_config.network)
    supervisor = SharedSender(process_config.supervisor)
    count_recoveries_with(supervisor.send)
    try:
        _module_of(process_config).run(process_config)
    except StartError as error:
        supervisor.send(CannotStart(process_config.id, str(error)))
        signal.pause()  # wait to be killed, so that the supervisor reports the reason, not our exit
    except BaseException as error:  # a Rust panic is no Exception
        log.error("Stopping: %s", error, exc_info=not isinstance(error, Fault))
        os._exit(1)  # an orderly exit could wait for ever on a stuck thread, or abort in it


if __name__ == "__main__":
    main()
