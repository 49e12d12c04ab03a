"""The compiler process. It meets each new grammar first, and is killed if that goes badly."""

import os
import resource
import sys
from pathlib import Path

from ..protocol.control import Directory, ProcessConfig
from ..protocol.errors import Failure, RequestError
from ..protocol.grammars import CompilerResult, TryGrammar, TryValidation
from ..protocol.logs import log
from ..protocol.mailbox import ProcessMailbox
from .engines import Engines
from .validation import validate

Incoming = Directory | TryGrammar | TryValidation

_MEMORY_ALLOWANCE = 4 << 30  # beyond what the warm process has


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + _MEMORY_ALLOWANCE
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _try(engines: Engines, order: TryGrammar | TryValidation, me: str) -> CompilerResult:
    try:
        if isinstance(order, TryValidation):
            validate(order.constraint, order.text)
            return CompilerResult(me)
        grammar_source, grammar = engines.choose(order.constraint)
        accepted = [engines.accepts(grammar, text) for text in order.samples]
        return CompilerResult(me, None, grammar_source, accepted, grammar.size)
    except RequestError as error:
        return CompilerResult(me, error.failure)
    except Exception as error:
        log.warning("A grammar raised %s", type(error).__name__)
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        return CompilerResult(me, Failure(400, f"the grammar can't be processed ({cause})"))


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
            mailbox.send(message.reply_to, _try(engines, message, mailbox.address))
        else:
            mailbox.follow(message)
