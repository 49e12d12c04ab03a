"""The compiler process, which compiles each new grammar before any worker does.

A grammar may stall or crash an engine. Here that costs only this process, which is replaced.
"""

import os
import resource
import sys
import time
from pathlib import Path

from ..protocol.control import Directory, ProcessConfig
from ..protocol.errors import Failure, RequestError
from ..protocol.grammars import CompilerResult, CompilerStarted, TryGrammar, TryValidation
from ..protocol.mailbox import ProcessMailbox
from ..protocol.recoveries import recovered
from .engines import Engines
from .validation import validate

Incoming = Directory | TryGrammar | TryValidation

_MEMORY_ALLOWANCE = 4 << 30  # bytes, beyond what the process uses once the engines are loaded


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + _MEMORY_ALLOWANCE
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _handle(engines: Engines, message: TryGrammar | TryValidation, address: str) -> CompilerResult:
    try:
        if isinstance(message, TryValidation):
            validate(message.constraint, message.text)
            return CompilerResult(address)
        grammar_source, grammar = engines.choose(message.constraint)
        accepted = [engines.accepts(grammar, text) for text in message.samples]
        return CompilerResult(address, None, grammar_source, accepted, grammar.size)
    except RequestError as error:
        return CompilerResult(address, error.failure)
    except Exception as error:
        # Without the traceback, whose message may quote a reply that is being validated.
        recovered("internal_error", f"A grammar raised {type(error).__name__}")
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        return CompilerResult(address, Failure(400, f"the grammar can't be processed ({cause})"))


def run(process_config: ProcessConfig) -> None:
    mailbox = ProcessMailbox[Incoming](process_config, Incoming)
    backend = process_config.settings.grammar_backend
    assert backend != "none"
    engines = Engines(process_config.model, backend)
    _cap_memory()
    os.nice(5)  # a runaway compile must not take a core from a step
    engines.warm_up()
    mailbox.say_hello()
    while True:
        if not isinstance(message := mailbox.receive(), Directory):
            mailbox.send(message.reply_to, CompilerStarted(mailbox.address, time.process_time()))
            mailbox.send(message.reply_to, _handle(engines, message, mailbox.address))
        else:
            mailbox.follow(message)
