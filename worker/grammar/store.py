"""This rank's compiled grammars, and its side of the consensus rounds that admit them."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch.distributed import ProcessGroupGloo

from ...grammar.engines import Grammar
from ...protocol.consensus import Status, agree
from ...protocol.grammars import Compile, CompletionSource, GrammarSource, Round
from ...protocol.mailbox import Mailbox
from ...protocol.recoveries import recovered


def _lower_priority() -> None:
    """Let steps and masks run before compiles. Only Linux gives each thread its own priority."""
    if sys.platform == "linux":
        os.nice(5)


class GrammarStore:
    """Compiles grammars in the background, and reports their status in each consensus round.

    It decides nothing itself: the rounds admit or reject a grammar, and the scheduler evicts it.
    """

    def __init__(
        self,
        compile_grammar: Callable[[GrammarSource], Grammar],
        group: ProcessGroupGloo,
        address: str,
        threads: int = 4,
    ) -> None:
        self._compile = compile_grammar
        self._group = group
        self._mailbox = Mailbox[Compile | Round](address, Compile | Round)
        self._threads = ThreadPoolExecutor(threads, "compile", _lower_priority)
        self._compiles: dict[int, Future[Grammar]] = {}
        self.completions: dict[int | None, CompletionSource] = {}  # by grammar id, if it has one
        self.address = self._mailbox.address
        threading.Thread(target=self._run, name="admission", daemon=True).start()

    def __getitem__(self, grammar_id: int) -> Grammar:
        """The compiled grammar, which must have been admitted."""
        return self._compiles[grammar_id].result(timeout=0)

    def evict(self, grammar_id: int) -> None:
        self._compiles.pop(grammar_id).cancel()
        self.completions.pop(grammar_id, None)

    def _run(self) -> None:
        while True:
            match self._mailbox.receive():
                case Compile(grammar_id, grammar_source):
                    if grammar_source.completion:
                        self.completions[grammar_id] = grammar_source.completion
                    self._compiles[grammar_id] = self._threads.submit(self._compile, grammar_source)
                case Round(number, grammar_ids):
                    self._run_round(number, grammar_ids)

    def _run_round(self, number: int, grammar_ids: list[int]) -> None:
        verdicts = agree(self._group, number, [self._status(i) for i in grammar_ids])
        for grammar_id, verdict in zip(grammar_ids, verdicts, strict=True):
            if verdict >= Status.FAILED:
                self.evict(grammar_id)  # even if its compile succeeds here a moment later

    def _status(self, grammar_id: int) -> Status:
        compiling = self._compiles[grammar_id]
        if not compiling.done():
            return Status.PENDING
        if error := compiling.exception():
            recovered("internal_error", "A grammar that passed its trial did not compile", error)
        return Status.FAILED if error else Status.READY
