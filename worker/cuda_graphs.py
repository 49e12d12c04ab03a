"""CUDA graphs, and the batch sizes that they are captured for."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TypeVar

import torch

Result = TypeVar("Result")

_PREFILL_SIZES = [16, 32, *range(64, 512, 64), *range(512, 2048, 128)]
_PREFILL_SIZES += [*range(2048, 4096, 512), *range(4096, 8193, 1024)]
# Tokens times weights that a GPU multiplies while a slow host launches one layer's kernels.
_MAX_GRAPH_WORK_PER_LAYER = 4 * 10**11


def prefill_capture_sizes(layer_weights: int, max_tokens: int) -> list[int]:
    """Only steps so small that kernel launches would be the bottleneck get graphs."""
    worthwhile = max(_MAX_GRAPH_WORK_PER_LAYER // layer_weights, 256)
    return sorted(
        size for size in {min(n, max_tokens) for n in _PREFILL_SIZES} if size <= worthwhile
    )


class CudaGraphs:
    """Without `enabled`, nothing is padded or captured, so callers need no second path."""

    def __init__(self, max_rows: int, enabled: bool, logit_rows: int = 0) -> None:
        """Only steps with drafts have more than `max_rows` logit rows. Their sizes are fewer."""
        self.enabled = enabled
        capture_sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 32)]
        self.sizes = [size for size in capture_sizes if size < max_rows] + [max_rows]
        while (size := self.sizes[-1]) < logit_rows:
            step = 1 << max(size.bit_length() - 3, 3)
            self.sizes.append(min((size // step + 1) * step, logit_rows))
        self._pool = torch.cuda.graph_pool_handle() if enabled else None
        self._stream = torch.cuda.Stream() if enabled else None
        self._capturing: torch.cuda.CUDAGraph | None = None
        self._parts: list[Callable[[], None]] = []  # of the piecewise graph being captured
        self.deferred: list[Callable[[], object]] = []  # calls that capture one graph each

    def padded(self, rows: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, rows)] if self.enabled else rows

    def capture(
        self, work: Callable[[], Result], warm_up: Callable[[], object] | None = None
    ) -> Callable[[], Result]:
        """Return a callable that repeats `work`'s kernels on the same addresses.

        `work` is really run once first, so that its kernels compile: point it at the padding row.
        If a cheaper `warm_up` launches the same kernels, that is run instead.
        All graphs share their scratch memory, so a tensor that `work` allocates and returns
        is valid only until the next replay of a graph captured before this one.
        """
        if not self.enabled:
            return work
        with self._on_own_stream():
            (warm_up or work)()
        return self._record(work)

    def capture_later(
        self, work: Callable[[], Result], warm_up: Callable[[], object]
    ) -> Callable[[], Result]:
        """Like `capture`, but the graph is made at its first use, or by its call in `deferred`."""
        with self._on_own_stream():
            warm_up()
        self.deferred.append(graph := functools.cache(lambda: self._record(work)))
        return lambda: graph()()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, work: Callable[[], Result]) -> Callable[[], Result]:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        with self._on_own_stream():
            parts = self._parts = []
            self._begin()
            try:
                result = work()
            finally:
                self._end()

        def replay() -> Result:
            for part in parts:
                part()
            return result

        return replay

    def graph_break(self, function: Callable[..., None], *tensors: torch.Tensor) -> None:
        """Make the graph piecewise: each replay calls `function` eagerly between two parts."""
        if self._capturing is None:
            function(*tensors)
            return
        self._end()
        self._parts.append(functools.partial(function, *map(_borrowed, tensors)))
        self._begin()

    def _begin(self) -> None:
        self._capturing = torch.cuda.CUDAGraph()
        self._capturing.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        graph, self._capturing = self._capturing, None
        if graph is not None:
            graph.capture_end()
            self._parts.append(graph.replay)


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same memory that doesn't keep the rest of the graph from reusing it."""
    storage = tensor.untyped_storage()
    layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
    memory = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
    whole = torch.as_tensor(memory, device=tensor.device).view(tensor.dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
