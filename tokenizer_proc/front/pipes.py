"""A front's own subprocesses, and the frames in which they talk over their pipes."""

import struct
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

_FRAME_SIZE = struct.Struct("<Q")


class PipedProcess:
    """The front's end of a subprocess. It is in the front's process group, and dies with it."""

    def __init__(self, module: str, setup: bytes) -> None:
        """`setup` is the first frame that it gets."""
        self._unsent = [setup]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def send(self, *frames: bytes) -> None:
        """Blocks, without the GIL, if they don't fit the pipe."""
        assert self._process.stdin
        unsent, self._unsent = self._unsent, []
        write_frames(self._process.stdin, *unsent, *frames)

    def ask(self, job: bytes, data: bytes) -> tuple[bytes, bytes]:
        """Send two frames, and wait for two."""
        assert self._process.stdout
        self.send(job, data)
        return read_frame(self._process.stdout), read_frame(self._process.stdout)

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
