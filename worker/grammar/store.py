"""This rank's compiled grammars, and its side of the consensus that admits them."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch.distributed import ProcessGroupGloo

from ...grammar.engines import Grammar
from ...protocol.consensus import Status, agree
from ...protocol.grammars import Compile, GrammarSource, Round
from ...protocol.mailbox import Mailbox


def _give_way() -> None:
    """Steps and masks come before compiles. Only on Linux has a thread a priority of its own."""
    if sys.platform == "linux":
        os.nice(5)


class GrammarStore:
    """Its thread only reports what is ready. The rounds decide, and the scheduler evicts."""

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
        self._threads = ThreadPoolExecutor(threads, "compile", _give_way)
        self._compiles: dict[int, Future[Grammar]] = {}
        self.address = self._mailbox.address
        threading.Thread(target=self._run, name="admission", daemon=True).start()

    def __getitem__(self, grammar_id: int) -> Grammar:
        """For a grammar that has been admitted."""
        return self._compiles[grammar_id].result(timeout=0)

    def evict(self, grammar_id: int) -> None:
        self._compiles.pop(grammar_id).cancel()

    def _run(self) -> None:
        while True:
            match self._mailbox.receive():
                case Compile(grammar_id, grammar_source):
                    self._compiles[grammar_id] = self._threads.submit(self._compile, grammar_source)
                case Round(number, grammar_ids):
                    self._take_part(number, grammar_ids)

    def _take_part(self, number: int, grammar_ids: list[int]) -> None:
        verdicts = agree(self._group, number, [self._status(i) for i in grammar_ids])
        for grammar_id, verdict in zip(grammar_ids, verdicts, strict=True):
            if verdict >= Status.FAILED:
                self.evict(grammar_id)  # even if it finishes here a moment later

    def _status(self, grammar_id: int) -> Status:
        compiling = self._compiles[grammar_id]
        if not compiling.done():
            return Status.PENDING
        return Status.FAILED if compiling.exception() else Status.READY
