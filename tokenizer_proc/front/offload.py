"""Runs a body's reader where it can't hold up other requests: inline, on a thread or in a process.

A thread is not enough for a large body. Decoding, encoding or just freeing millions of values is
one native call, which holds the GIL for seconds.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.control import EngineInfo
from ...protocol.errors import Failure, RequestError
from ...protocol.mailbox import decoder, encode
from ...protocol.model import ModelInfo
from ...protocol.recoveries import Recovery, recovered
from .bodies import BodyReader, RawBody, Value
from .pipes import PipedProcess
from .prepare.cancellation import run_until_cancelled
from .prepare.preparer import RequestPreparer
from .read_journal import ReadJournal
from .request import ImagesNeeded, ImageSource

INLINE_BYTES = 8192  # a larger body is read on a thread
THREAD_BYTES = 2**20  # a larger one in a helper process
WORKERS = 4  # threads, and at most as many helpers
HELPER_SECONDS = 600  # after this long over one body, a helper counts as hung


class HelperSetup(Struct):
    """The first frame that a helper gets. Then each job is a `HelperJob`, and the body's data."""

    engine: EngineInfo
    model: ModelInfo


class HelperJob(Struct):
    reader: str  # its name
    body: RawBody  # without its data
    adapters: list[str]  # the names of those that are loaded


class HelperOutcome(Struct):
    """A job's first frame of answer. The second is the reader's encoded result."""

    body: RawBody  # without its data
    failure: Failure | None
    needed: list[ImageSource] = []  # see `ImagesNeeded`


class Offloader:
    def __init__(self, preparer: RequestPreparer, setup: HelperSetup, journal: str) -> None:
        self._journal = ReadJournal(journal, WORKERS + 1)
        self._preparer = preparer
        self._setup = encode(setup)
        self._threads = ThreadPoolExecutor(WORKERS, "read")
        self._free_helpers = asyncio.Semaphore(WORKERS)
        self._idle: list[PipedProcess] = []  # helpers start on first use

    async def read(self, reader: BodyReader[Value], body: RawBody) -> Value:
        """If the caller is cancelled, the work stops too."""
        if self._journal.suspects(body.data):
            recovered("quarantine", "A front died over this body", request_id=body.request_id)
        elif len(body.data) <= INLINE_BYTES:
            return self._read_here(reader, body)
        elif len(body.data) <= THREAD_BYTES:
            return await self._read_on_thread(reader, body)
        async with self._free_helpers:
            outcome, result = await self._read_in_helper(reader.name, body)
        body.request_id, body.ignored = outcome.body.request_id, outcome.body.ignored
        if outcome.needed:
            raise ImagesNeeded(outcome.needed)
        if outcome.failure:
            if outcome.failure.status == 500:  # a helper logs its traceback, but keeps no counts
                recovered("internal_error", "A front's helper raised", request_id=body.request_id)
            raise RequestError.of(outcome.failure)
        # The decoder calls Python for each prompt's array, so other threads get the GIL meanwhile.
        return await asyncio.to_thread(reader.decode, result)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()

    def _read_here(self, reader: BodyReader[Value], body: RawBody) -> Value:
        return self._journal.record(body.data, lambda: reader.read(body, self._preparer))

    async def _read_on_thread(self, reader: BodyReader[Value], body: RawBody) -> Value:
        cancelled = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads,
                lambda: run_until_cancelled(cancelled, lambda: self._read_here(reader, body)),
            )
        finally:
            cancelled.set()

    async def _read_in_helper(self, reader: str, body: RawBody) -> tuple[HelperOutcome, bytes]:
        """A helper's death may not be this body's fault, so it is tried again in a new one."""
        adapters = [*self._preparer.model_names.adapters()]
        job = encode(HelperJob(reader, replace(body, data=b""), adapters))
        for retry in (False, True):
            helper = self._idle.pop() if self._idle and not retry else self._new_helper()
            try:
                async with asyncio.timeout(HELPER_SECONDS):
                    outcome, result = await asyncio.to_thread(helper.ask, job, body.data)
            except BaseException as error:
                helper.stop()
                if not isinstance(error, EOFError | OSError):  # a timeout is an OSError
                    raise
                kind: Recovery = "crashing_request" if retry else "helper_restart"
                recovered(kind, "A front's helper died or hung", request_id=body.request_id)
            else:
                self._idle.append(helper)
                return decoder(HelperOutcome).decode(outcome), result
        raise RequestError("The process that reads this body died or hung, twice.", status=500)

    def _new_helper(self) -> PipedProcess:
        return PipedProcess(f"{__package__}.helper", self._setup)
