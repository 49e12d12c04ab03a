"""A first start's compiles: they run side by side, and their progress is reported."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from ...protocol.cores import usable_cores

_INTERVAL = 5  # seconds
_OUR_KERNELS = __name__.partition("kernels")[0]  # the worker's package; a plug-in's must run
# Torch and Humming read the indices that these write, so a dry run must launch them.
_WRITE_INDICES = {"_prepare_inputs", "_route", "_sort_by_expert"}


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Within it, our kernels are compiled in threads and not launched, so results are garbage."""
    run = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
        skips = kernel.__module__.startswith(_OUR_KERNELS) and kernel.__name__ not in _WRITE_INDICES
        return run(kernel, *arguments, warmup=warmup or skips, **options)

    with ThreadPoolExecutor(usable_cores()) as threads, triton.AsyncCompileMode(threads):
        triton.JITFunction.run = compile_only
        try:
            yield
        finally:
            triton.JITFunction.run = run


def report_compiles(say: Callable[[str], None]) -> None:
    count, last_said = 0, time.monotonic()

    def listen(*, cache_hit: bool, **_: object) -> None:
        nonlocal count, last_said
        count += not cache_hit
        if not cache_hit and time.monotonic() > last_said + _INTERVAL:
            last_said = time.monotonic()
            say(f"Kernels compiled so far: {count}")

    triton.knobs.compilation.listener = listen
