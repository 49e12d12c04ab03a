"""A front's helper process, which reads large bodies. offload.py is the other end of its pipes."""

import gc
import os
import sys
from contextlib import suppress

from ...protocol.logs import configure
from ...protocol.mailbox import decoder, encode
from .api import routes, sdk  # noqa: F401 (importing them registers their readers)
from .bodies import READERS
from .offload import HelperJob, HelperOutcome, HelperSetup
from .pipes import read_frame, write_frames
from .prepare.preparer import RequestPreparer
from .prepare.prompts import PromptEncoder
from .request import ImagesNeeded
from .transport.errors import failure_of


def _answer(preparer: RequestPreparer, job: HelperJob, data: bytes) -> tuple[bytes, bytes]:
    reader, body = job.reader, job.body
    body.data, result, failure, needed = data, b"", None, []
    try:
        result = encode(READERS[reader].read(body, preparer))
    except ImagesNeeded as images:
        needed = images.sources
    except Exception as error:
        failure = failure_of(error)
    body.data = b""
    return encode(HelperOutcome(body, failure, needed)), result


def main() -> None:
    jobs, answers = sys.stdin.buffer, sys.stdout.buffer
    setup = decoder(HelperSetup).decode(read_frame(jobs))
    settings = setup.engine.settings
    configure(settings, "front helper")
    encoder, adapters = PromptEncoder(settings, setup.model), list[str]()
    preparer = RequestPreparer(setup.engine, setup.model, encoder, lambda: adapters)
    os.nice(5)  # a large body must not take a core from a step
    gc.set_threshold(1_000_000)  # a decoded body has many containers, and no cycles
    while True:
        job = decoder(HelperJob).decode(read_frame(jobs))
        adapters[:] = job.adapters
        write_frames(answers, *_answer(preparer, job, read_frame(jobs)))


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the front has gone
        main()
