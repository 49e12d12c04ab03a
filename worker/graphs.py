"""CUDA graphs, and the batch sizes that they are captured for."""

import bisect
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


class Graphs:
    """Without `enabled`, nothing is padded or captured, and callers need no second path."""

    def __init__(self, max_rows: int, enabled: bool) -> None:
        self.enabled = enabled
        ladder = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 32)]
        self.sizes = [size for size in ladder if size < max_rows] + [max_rows]
        self._pool = torch.cuda.graph_pool_handle() if enabled else None
        self._stream = torch.cuda.Stream() if enabled else None

    def padded(self, rows: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, rows)] if self.enabled else rows

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Return a callable that repeats `work`'s kernels on the same addresses.

        `work` is really run once first, so that kernels compile: point it at the padding row.
        All graphs share their scratch memory, so a tensor that `work` allocates and returns
        is valid only until the next replay of a graph captured before this one.
        """
        if not self.enabled:
            return work
        assert self._stream is not None
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        with torch.cuda.stream(self._stream):
            work()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Result:
            graph.replay()
            return result

        return replay
