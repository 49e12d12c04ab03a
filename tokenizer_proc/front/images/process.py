"""An image process: it decodes and resizes files for one front, which may kill it at any time."""

import os
import sys
import warnings
from contextlib import suppress

from ....protocol.errors import RequestError
from ....protocol.mailbox import decoder, encode
from ....protocol.vision import VisionSpec
from ..pipes import read_frame, write_frames
from .jobs import ImageJob, ImageOutcome, from_base64


def main() -> None:
    # transformers would import torch if it found it, which costs seconds and 500 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    warnings.simplefilter("ignore")  # Pillow's, about each odd file
    from .decoding import decode
    from .processors import ImageProcessor

    jobs, answers = sys.stdin.buffer, sys.stdout.buffer
    processor = ImageProcessor(decoder(VisionSpec).decode(read_frame(jobs)))
    os.nice(5)  # an image must not take a core from a step
    while True:
        job, data = decoder(ImageJob).decode(read_frame(jobs)), read_frame(jobs)
        try:
            pixels = processor(decode(from_base64(data) if job.is_base64 else data), job.salt)
        except RequestError as error:
            write_frames(answers, encode(ImageOutcome(problem=error.failure.message)), b"")
        else:
            outcome = ImageOutcome(
                "", pixels.digest, pixels.tokens, pixels.grid, pixels.patches.shape
            )
            write_frames(answers, encode(outcome), pixels.patches.tobytes())


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the front has gone
        main()
