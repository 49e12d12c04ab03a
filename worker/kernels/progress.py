"""Says now and then how many kernels Triton has compiled, so that a first start shows progress."""

import time
from collections.abc import Callable

import triton

_INTERVAL = 5  # seconds


def report_compiles(say: Callable[[str], None]) -> None:
    count, last_said = 0, time.monotonic()

    def listen(*, cache_hit: bool, **_: object) -> None:
        nonlocal count, last_said
        count += not cache_hit
        if not cache_hit and time.monotonic() > last_said + _INTERVAL:
            last_said = time.monotonic()
            say(f"Kernels compiled so far: {count}")

    triton.knobs.compilation.listener = listen
