"""Runs a body's reader where it can't hold up other requests: inline, on a thread or in a process.

A thread is not enough for a large body. Decoding, encoding or just freeing millions of values is
one native call, which holds the GIL for seconds.
"""

import asyncio
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.control import EngineInfo
from ...protocol.errors import Failure, RequestError
from ...protocol.mailbox import decoder, encode
from ...protocol.model import ModelInfo
from ...protocol.recoveries import Recovery, recovered
from .bodies import BodyReader, RawBody, Value
from .prepare.cancellation import run_until_cancelled
from .prepare.preparer import RequestPreparer
from .read_journal import ReadJournal

INLINE_BYTES = 8192  # a larger body is read on a thread
THREAD_BYTES = 2**20  # a larger one in a helper process
WORKERS = 4  # threads, and at most as many helpers
HELPER_SECONDS = 600  # after this long over one body, a helper counts as hung

_FRAME_SIZE = struct.Struct("<Q")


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


class Offloader:
    def __init__(self, preparer: RequestPreparer, setup: HelperSetup, journal: str) -> None:
        self._journal = ReadJournal(journal, WORKERS + 1)
        self._preparer = preparer
        self._setup = encode(setup)
        self._threads = ThreadPoolExecutor(WORKERS, "read")
        self._free_helpers = asyncio.Semaphore(WORKERS)
        self._idle: list[_Helper] = []  # helpers start on first use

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
        job = HelperJob(reader, replace(body, data=b""), [*self._preparer.model_names.adapters()])
        for retry in (False, True):
            helper = self._idle.pop() if self._idle and not retry else _Helper(self._setup)
            try:
                async with asyncio.timeout(HELPER_SECONDS):
                    answer = await asyncio.to_thread(helper.ask, job, body.data)
            except BaseException as error:
                helper.stop()
                if not isinstance(error, EOFError | OSError):  # a timeout is an OSError
                    raise
                kind: Recovery = "crashing_request" if retry else "helper_restart"
                recovered(kind, "A front's helper died or hung", request_id=body.request_id)
            else:
                self._idle.append(helper)
                return answer
        raise RequestError("The process that reads this body died or hung, twice.", status=500)


class _Helper:
    """The front's end of a helper process. It is in the front's process group, and dies with it."""

    def __init__(self, setup: bytes) -> None:
        self._unsent = [setup]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.helper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ask(self, job: HelperJob, data: bytes) -> tuple[HelperOutcome, bytes]:
        """Blocks, without the GIL."""
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs and answers
        frames, self._unsent = self._unsent, []
        write_frames(jobs, *frames, encode(job), data)
        return decoder(HelperOutcome).decode(read_frame(answers)), read_frame(answers)

    def stop(self) -> None:
        def reap() -> None:
            with suppress(OSError), self._process:  # closes the pipes, and waits
                pass

        self._process.kill()
        threading.Thread(target=reap).start()


def write_frames(pipe: IO[bytes], *frames: bytes) -> None:
    for frame in frames:
        pipe.write(_FRAME_SIZE.pack(len(frame)))
        pipe.write(frame)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    if len(head := pipe.read(_FRAME_SIZE.size)) == _FRAME_SIZE.size:
        (size,) = _FRAME_SIZE.unpack(head)
        if len(frame := pipe.read(size)) == size:
            return frame
    raise EOFError
