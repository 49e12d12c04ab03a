"""The Triton back end, with FlashInfer for the prefill chunks of large steps.

FlashInfer plans on the host, so a graph can't hold it. Large steps get piecewise graphs instead,
with a break at each layer's attention. A first start doesn't wait the minutes that FlashInfer takes
to compile: until then, our own kernel does all the prefill.
"""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch

from ...protocol.errors import StartError
from ...protocol.logs import log
from ...protocol.model import MAX_OVERLAPPED_PAIRS
from ...protocol.steps import Chunk
from ..cuda_graphs import CudaGraphs
from ..forward_batch import QKV
from ..kernels.pdl import CAPABILITY
from ..kv_cache import AttentionSpec, LayerCache
from ..requirements import flashinfer_checks, require
from ..rows import RowTables
from ..transfer import pinned, to_device
from .backend import AttentionPlan
from .triton_backend import TritonBackend, TritonPlan

# Takes queries, keys, values, the layer's KV cache and the output, all for the whole batch.
Prefill = Callable[..., None]

_LOAD_SECONDS = 2  # ample for a module that is compiled already
_HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20
# Up to this, our own kernel inside one graph is quicker than FlashInfer with its launches.
_MAX_TRITON_TOKENS = 2048
# With so many queries for a KV head, the ragged kernel gains more than gathering the KV costs.
_GATHER_FROM = 1536
_GAP = 256  # tokens: more than any of the ragged kernel's KV tiles
_MAX_GATHERED_BYTES = 512 << 20


class FlashInferBackend(TritonBackend):
    def __init__(
        self,
        spec: AttentionSpec,
        tables: RowTables,
        dtype: torch.dtype,
        graphs: CudaGraphs,
        max_graph_size: int,
    ) -> None:
        super().__init__(spec, tables, False, max_graph_size)
        self._graphs = graphs
        self._flashinfer = FlashInferPrefill(spec, tables, dtype)
        self._staged_prefills: list[Prefill] = []

    @staticmethod
    def supports(spec: AttentionSpec, page_tables: set[int]) -> bool:
        """It plans over one page table, and each option would cost minutes of compiling."""
        has_options = spec.window or spec.soft_cap or spec.has_sinks or spec.shares_kv
        has_options = has_options or spec.bidirectional
        return spec.head_dim in _HEAD_DIMS and not has_options and page_tables == {0}

    def plan(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        chunks: Sequence[Chunk] = (),
        shared: bool = False,
    ) -> AttentionPlan:
        if not self._flashinfer.is_ready:
            return super().plan(rows, positions, chunks, shared)
        num_decoding = self._plan_decoding(rows, positions, chunks, shared)
        decoding = TritonPlan(self._decode, num_decoding, self._prefill, None)
        return _FlashInferPlan(decoding, self._flashinfer.plan(num_decoding, chunks))

    def stage(self, graph_size: int, num_decoding: int, chunks: Sequence[Chunk]) -> bool:
        if graph_size > _MAX_TRITON_TOKENS:
            if is_ready := self._flashinfer.is_ready:
                self._staged_prefills = self._flashinfer.plan(num_decoding, chunks)
            return is_ready
        pairs = sum(chunk.count * (chunk.start + chunk.count // 2) for chunk in chunks)
        return pairs <= MAX_OVERLAPPED_PAIRS and super().stage(graph_size, num_decoding, chunks)

    def plan_staged(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor, shared: bool
    ) -> AttentionPlan:
        if len(rows) <= _MAX_TRITON_TOKENS:
            return super().plan_staged(rows, positions, decodes, shared)
        max_decoding = self._plan_staged_decoding(rows, positions, decodes, shared)
        decoding = TritonPlan(self._decode, max_decoding, self._prefill, None)
        between_graphs = functools.partial(self._graphs.graph_break, self._run_staged_prefills)
        return _FlashInferPlan(decoding, [between_graphs])

    def _run_staged_prefills(self, *tensors: torch.Tensor) -> None:
        for prefill in self._staged_prefills:
            prefill(*tensors)


@dataclass
class _FlashInferPlan(AttentionPlan):
    decoding: TritonPlan
    prefills: list[Prefill]

    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        out = self.decoding.run(qkv, cache, sinks)
        for prefill in self.prefills:
            prefill(*qkv[:3], cache.tensor, out)
        return out


class FlashInferPrefill:
    def __init__(self, spec: AttentionSpec, tables: RowTables, dtype: torch.dtype) -> None:
        require(flashinfer_checks())
        try:
            import flashinfer
        except ImportError as error:
            raise StartError(
                f"a GPU needs FlashInfer ({error}): install the `cuda` extra, or pass --device cpu"
            ) from None
        self._tables = tables
        self._sizes = (spec.heads, spec.kv_heads, spec.head_dim)
        self._options = {"causal": True, "q_data_type": dtype, "sm_scale": spec.scale}
        self._dtype = dtype
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=tables.device)
        # Two of each: planning overwrites a pinned buffer that the last step may still be reading.
        self._paged, self._ragged, self._gathered = (
            itertools.cycle([wrapper(workspace, "NHD") for _ in range(2)])
            for wrapper in (
                flashinfer.BatchPrefillWithPagedKVCacheWrapper,
                flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
                flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
            )
        )
        slot = spec.kv_heads, spec.head_dim
        slots = min(4 * tables.max_len, _MAX_GATHERED_BYTES // (4 * math.prod(slot)))
        self._gathered_kv = torch.empty(2, slots, *slot, dtype=dtype, device=tables.device)
        self.is_ready = False
        loader = threading.Thread(target=self._load, args=[flashinfer], daemon=True)
        loader.start()
        loader.join(_LOAD_SECONDS)
        if loader.is_alive():
            log.info("Compiling FlashInfer in the background; long prompts are slower until then")

    def _load(self, flashinfer: ModuleType) -> None:
        """The very module that the wrappers would compile at their first plan."""
        backend = "fa3" if CAPABILITY[0] == 9 else "fa2"
        types, dim = (*[self._dtype] * 3, torch.int32), self._sizes[2]
        started = time.monotonic()
        try:
            flashinfer.prefill.get_batch_prefill_module(backend, *types, dim, dim, 0, *[False] * 3)
        except Exception as error:
            log.error("FlashInfer can't be compiled, so long prompts stay slower: %s", error)
            return
        self.is_ready = True
        if (seconds := time.monotonic() - started) > _LOAD_SECONDS:
            log.info("FlashInfer is compiled, after %.0f s", seconds)

    def plan(self, first_token: int, chunks: Sequence[Chunk]) -> list[Prefill]:
        """The last chunks that start their rows use the ragged kernel, which is a fifth quicker."""
        paged = len(chunks)
        # Not in float16, where a value alone may overflow: `rope_kv` would hide that from it.
        while paged and not chunks[paged - 1].start and self._dtype == torch.bfloat16:
            paged -= 1
        parts = [(self._plan_paged, chunks[:paged])]
        if paged and self._is_worth_gathering(chunks[:paged]):
            parts = [(self._plan_gathered, chunks[:paged])]
        elif paged and self._is_worth_gathering(chunks[:1]):
            parts = [(self._plan_gathered, chunks[:1]), (self._plan_paged, chunks[1:paged])]
        elif paged and self._is_worth_gathering(last := chunks[paged - 1 : paged]):
            parts = [(self._plan_paged, chunks[: paged - 1]), (self._plan_gathered, last)]
        prefills = []
        for plan, some in (*parts, (self._plan_ragged, chunks[paged:])):
            if some:
                firsts = np.cumsum([0, *(chunk.count for chunk in some)], dtype=np.int32)
                prefills.append(plan(slice(first_token, first_token + firsts[-1]), firsts, some))
                first_token += int(firsts[-1])
        return prefills

    def _is_worth_gathering(self, chunks: Sequence[Chunk]) -> bool:
        (heads, kv_heads, _), lengths = self._sizes, [c.start + c.count for c in chunks]
        fits = sum(lengths) + _GAP * (len(chunks) - 1) <= self._gathered_kv.shape[1]
        pairs = sum(chunk.count * length for chunk, length in zip(chunks, lengths, strict=True))
        return fits and pairs * heads >= _GATHER_FROM * kv_heads * sum(lengths)

    def _plan_gathered(self, tokens: slice, firsts: np.ndarray, chunks: Sequence[Chunk]) -> Prefill:
        """The chunks' KV is copied out of its pages, for the ragged kernel.

        That kernel reads past a row's end, where another's NaN would spoil it. So a gap follows,
        which repeats the row's first token, and is planned as a row without queries.
        """
        wrapper, tables, parts = next(self._gathered), self._tables, []
        for chunk in chunks:
            length, size = chunk.start + chunk.count, tables.page_size
            pages = tables.host_pages[chunk.row, : -(-length // size), None]
            own = (pages * size + np.arange(size, dtype=np.int32)).ravel()[:length]
            parts += [own, own[:1].repeat(_GAP)]
        bounds = np.cumsum([0, *map(len, parts[:-1])], dtype=np.int32)
        wrapper.plan(
            pinned(firsts.repeat(2)[1:-1], tables.device),
            pinned(bounds, tables.device),
            *self._sizes,
            **self._options,
        )
        slots = to_device(np.concatenate(parts[:-1]), tables.device)
        keys, values = self._gathered_kv[:, : len(slots)]

        def run(*tensors: torch.Tensor) -> None:
            queries, _, _, kv_cache, out = tensors
            torch.index_select(kv_cache[0], 0, slots, out=keys)
            torch.index_select(kv_cache[1], 0, slots, out=values)
            wrapper.run(queries[tokens], keys, values, out=out[tokens])

        return run

    def _plan_ragged(self, tokens: slice, firsts: np.ndarray, _: Sequence[Chunk]) -> Prefill:
        wrapper, bounds = next(self._ragged), pinned(firsts, self._tables.device)
        wrapper.plan(bounds, bounds, *self._sizes, **self._options)

        def run(*tensors: torch.Tensor) -> None:
            queries, keys, values, _, out = tensors
            wrapper.run(queries[tokens], keys[tokens], values[tokens], out=out[tokens])

        return run

    def _plan_paged(self, tokens: slice, firsts: np.ndarray, chunks: Sequence[Chunk]) -> Prefill:
        wrapper, tables = next(self._paged), self._tables
        lengths = np.array([chunk.start + chunk.count for chunk in chunks], np.int32)
        page_counts = -(-lengths // tables.page_size)
        pages = [tables.host_pages[c.row, :n] for c, n in zip(chunks, page_counts, strict=True)]
        wrapper.plan(
            pinned(firsts, tables.device),
            pinned(np.r_[0, page_counts].cumsum(dtype=np.int32), tables.device),
            to_device(np.concatenate(pages), tables.device),
            pinned((lengths - 1) % tables.page_size + 1, tables.device),
            *self._sizes,
            tables.page_size,
            seq_lens=pinned(lengths, tables.device),
            max_token_per_sequence=max(chunk.count for chunk in chunks),
            **self._options,
        )

        def run(*tensors: torch.Tensor) -> None:
            queries, _, _, kv_cache, out = tensors
            paged = kv_cache.unflatten(1, (-1, tables.page_size))
            wrapper.run(queries[tokens], (paged[0], paged[1]), out=out[tokens])

        return run
