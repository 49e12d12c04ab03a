"""Runs the model over a step's tokens, from a CUDA graph if one fits, into a buffer of logits."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.model import ModelInfo, RoutingSpec
from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk
from .attention.backend import AttentionBackend, AttentionPlan
from .attention.delta_backend import DeltaBackend
from .attention.delta_torch import TorchDeltaBackend
from .attention.torch_backend import TorchBackend
from .cuda_graphs import CudaGraphs, prefill_capture_sizes
from .forward_batch import ForwardBatch, TokenInputs
from .host_cache import HostPages
from .kv_cache import AttentionSpec, KVCache
from .layers.builder import Builder, ModelParts
from .layers.cpu_ops import CpuOps
from .layers.decoder_layer import DecoderLayer
from .layers.ops import Ops
from .loading.loader import WeightLoader
from .loading.safetensors import list_tensors
from .lora import LoraSlots
from .models import registry
from .parallel import Parallel
from .pooling import HEADLESS_RENAMES, Pooler
from .quantization import formats
from .quantization.matrix import FP8
from .quantization.schemes import TO_FP8, Scheme
from .quantization.weights import Quantization
from .rows import RowTables
from .state_cache import StateCache
from .transfer import Event, to_device, upload
from .vision.configs import vision_config
from .vision.inputs import ImageInputs

# For prompt logprobs: takes a chunk's row, some of its logits, and the tokens that follow them.
ScorePrompt = Callable[[int, torch.Tensor, torch.Tensor], None]
Blocks = Sequence[DecoderLayer]
PlanTrees = Callable[[ForwardBatch], list[AttentionPlan]]

# Our GEMM has a kernel for each range of row counts. Together, these counts compile them all.
_GEMM_WARM_UP_SIZES = [16, 17, 65, *range(64, 513, 64), 768, 1024, 2048, 4096]


class HeadFeeder(Protocol):
    """A draft head, which needs the hidden states of every token that the model runs."""

    tapped_layers: tuple[int, ...]  # see `DraftHead`

    def extend(self, batch: ForwardBatch, hidden: torch.Tensor) -> None: ...


class ModelRunner:
    def __init__(
        self,
        config: EngineConfig,
        info: ModelInfo,
        parallel: Parallel,
        device: torch.device,
        folder: str | None,  # of the weights that will be loaded first; None for dummy ones
        target: "ModelRunner | None" = None,
    ) -> None:
        """A draft model's runner shares the tables, graph memory and logits of its `target`."""
        self.parallel = parallel
        self._device, self._invariant = device, config.deterministic
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        rows, logit_rows = config.table_rows, config.logit_rows
        self._is_draft = target is not None
        self.head: HeadFeeder | None = None  # set before the first forward pass
        if target:
            self.tables: RowTables = target.tables
            self.graphs: CudaGraphs = target.graphs
            self.logits: torch.Tensor = target.logits[:, : info.vocab_size]
        else:
            self.tables = RowTables(
                rows, config.max_model_len, config.block_size, device, logit_rows
            )
            self.graphs = CudaGraphs(
                rows, device.type == "cuda" and not config.enforce_eager, logit_rows
            )
            self.logits = torch.zeros(logit_rows, info.vocab_size, dtype=self._dtype, device=device)

        model_class = registry.model_class(info.architecture)
        model_config = registry.parse_config(info.config)
        ignorable, renames = model_class.ignorable_weights, model_class.weight_renames
        vision = info.vision and vision_config(registry.served_as(info.architecture), info.vision)
        if vision:
            renames = renames | vision.weight_renames
        stored_config = model_config
        if info.pooling:  # it computes no logits, so an LM head of its own is not loaded
            model_config = replace(model_config, tie_word_embeddings=True)
            renames = renames | HEADLESS_RENAMES
        scheme = model_config.scheme or (
            TO_FP8 if config.quantization == "fp8" and not target else None
        )
        self.weights, quantization = weight_loader(
            ignorable, renames, scheme, folder, config, device
        )
        drafts = config.speculative_tokens if config.proposers else 0
        keeps_updates = device.type == "cuda" and not (drafts or self._invariant)
        self.kv_cache = KVCache(
            self.tables,
            self._dtype if config.kv_cache_dtype == "auto" else FP8,
            StateCache(self.tables, self._dtype, drafts, keeps_updates),
        )
        self.lora = None  # a draft model has no adapters; the target still verifies its tokens
        if config.max_loras and config.max_lora_rank and not target:
            self.lora = LoraSlots(config, self.tables, self._dtype)
        self._ops, parts = self._choose_ops(), ModelParts(self.weights, self.kv_cache, self.lora)
        self.builder = build = Builder(
            model_config,
            self._dtype,
            self.tables,
            parallel,
            self._ops,
            parts,
            config.enable_expert_parallel,
            quantization,
            has_images=vision is not None,
        )
        self.model = model_class(model_config, build)
        self.images: ImageInputs | None = None
        if info.vision and vision:
            self.images = ImageInputs(config, info.vision, vision, build)
        self.pooler: Pooler | None = None
        if info.pooling:
            self.pooler = Pooler(info.pooling, stored_config, self.model, build, self._invariant)
        if config.enable_return_routed_experts and not target:
            self.kv_cache.routing = RoutingSpec(
                len(self.model.layers), parts.experts_per_token, model_config.expert_count
            )
        # Models that draft and routed experts use the first page table, and need all its pages.
        has_full_layers = any(spec.window is None for spec in self.kv_cache.specs)
        frees_windows = not target and (
            has_full_layers or not (config.speculator or self.kv_cache.routing)
        )
        caches = self.kv_cache.lay_out(frees_windows)
        self.spec = parts.spec(caches, self.kv_cache.lay_out_states(), self.kv_cache.routing)
        if self.images:
            self.spec = self.images.encoder.added_to(self.spec)
        if not target:
            self.tables.make_page_tables(self.spec.page_tables)

        layer_weights = parts.layer_weights // len(self.model.layers)
        self._prefill_sizes = prefill_capture_sizes(layer_weights, config.max_num_batched_tokens)
        self._backends = [self._choose_backend(spec) for spec in self.kv_cache.specs]
        self._recurrence = self._choose_delta_backend() if self.spec.state else None
        # A step with a chunk has no drafts, reads more experts, and has slower recurrent kernels.
        if self.graphs.enabled and not (drafts or model_config.expert_count or self.spec.state):
            tokens = min(each.piggyback_step_tokens for each in self._backends)
            self.spec = replace(self.spec, piggyback_step_tokens=tokens)
        self._decode_inputs = self._padding(logit_rows)
        self._decode_inputs_sent = b""
        self._prefill_inputs = {size: self._padding(size) for size in self._prefill_sizes}
        # By size, and by whether they have the kernel for shared prefixes.
        self._decode_graphs: dict[tuple[int, bool], Callable[[], None]] = {}
        self._prefill_graphs: dict[tuple[int, bool], Callable[[], torch.Tensor]] = {}
        self.host_pages: HostPages | None = None  # with --kv-offloading-size
        self.shared_tokens = 0  # of KV, which the last step's tokens read together

    def warm_up(self, tokens: int) -> None:
        """Run steps of padding, the largest first: kernels compile, and memory stays reserved."""
        row, max_len = self.tables.padding_row, self.tables.max_len
        if self.images:
            self.images.encoder.warm_up()
        counts = []
        if self._invariant or not self.graphs.enabled:  # otherwise, capturing compiles these
            counts += _GEMM_WARM_UP_SIZES
        if self.model.config.expert_count:  # grouped GEMMs have a kernel for each range of sizes
            counts += [2**power for power in range(3, tokens.bit_length())]
        for count in [tokens + 1, *(count for count in counts if count <= tokens), 2, 1]:
            size = count - 1  # beside one row that decodes
            chunks = [
                Chunk(row, 0, min(max_len, size - at), False) for at in range(0, size, max_len)
            ]
            if count == 2 and max_len > 1:  # a chunk that continues a prompt has its own kernel
                chunks = [Chunk(row, 1, 1, False)]
            self.run(np.array([row], np.int32), chunks)
            if self._invariant:
                hidden = self.logits.new_zeros(len(self.logits), self.model.config.hidden_size)
                self.model.lm_head(hidden[:count], self.logits)
            Event(self._device).wait()  # FlashInfer has only two sets of plan buffers

    def run_graph_warm_ups(self) -> None:
        """What `capture` runs before each graph, so that a dry run can compile their kernels."""
        for _, forward, size, shared in self._graphs_wanted():
            forward(size, shared, self.model.warm_up_layers)

    def capture(self, defers: bool = False) -> None:
        """With `defers`, all graphs but the first are left to `CudaGraphs.capture_later`."""
        for number, (graphs, forward, size, shared) in enumerate(self._graphs_wanted()):
            capture = self.graphs.capture_later if defers and number else self.graphs.capture
            graphs[size, shared] = capture(
                partial(forward, size, shared, self.model.layers),
                partial(forward, size, shared, self.model.warm_up_layers),
            )

    def run(
        self,
        decode_rows: np.ndarray,
        chunks: Sequence[Chunk] = (),
        score: ScorePrompt | None = None,
        offsets: np.ndarray | int = 0,
        draft_ids: np.ndarray | int = -1,
    ) -> None:
        """Leave in `logits` those of the decoding tokens, then those of the chunks that sample."""
        decoding = TokenInputs.pack_decoding(decode_rows, offsets, draft_ids)
        self.shared_tokens = max(each.stage_shared_prefixes(decode_rows) for each in self._backends)
        if self._decode_graphs and not chunks:
            if (content := decoding.tobytes()) != self._decode_inputs_sent:
                upload(self._decode_inputs, self._pack(len(self.logits), decoding, ()))
                self._decode_inputs_sent = content
            self._decode_graphs[self.graphs.padded(len(decode_rows)), self.shared_tokens > 0]()
            return

        firsts = np.cumsum([len(decode_rows), *(chunk.count for chunk in chunks)]).tolist()
        lasts = [end - 1 for chunk, end in zip(chunks, firsts[1:], strict=True) if chunk.samples]
        sampled = to_device(np.array([*range(firsts[0]), *lasts], np.int32), self._device)
        hidden = self._replay_prefill(firsts[-1], decoding, chunks)
        needs_all = not chunks or self.spec.routing or (self.head and not self.head.tapped_layers)
        if hidden is None and not (needs_all or any(chunk.scored for chunk in chunks)):
            self.model.lm_head(self._run_eager(firsts[-1], decoding, chunks, sampled), self.logits)
            return
        if hidden is None:
            hidden = self._run_eager(firsts[-1], decoding, chunks, None)
        for chunk, first in zip(chunks, firsts, strict=False):
            for logits, targets in self._prompt_logits(chunk, hidden[first:]):
                assert score
                score(chunk.row, logits, targets)
        self.model.lm_head(hidden.index_select(0, sampled), self.logits)

    def hidden_states(self, chunks: Sequence[Chunk], wanted: np.ndarray | None) -> torch.Tensor:
        """Run a step of only chunks. Returns the states of the tokens at these indices, or all."""
        count, decoding = sum(chunk.count for chunk in chunks), np.empty((4, 0), np.int32)
        indices = None if wanted is None else to_device(wanted.astype(np.int32), self._device)
        if (hidden := self._replay_prefill(count, decoding, chunks)) is None:
            return self._run_eager(count, decoding, chunks, indices)
        return hidden if indices is None else hidden.index_select(0, indices)

    def forward_decoding(self, inputs: TokenInputs) -> torch.Tensor:
        """The hidden states of tokens that decode. A graph can capture it."""
        return self._forward(self._batch(inputs, (), shared=False), self.model.layers)

    def forward_trees(
        self, inputs: TokenInputs, lifts: torch.Tensor, plan: PlanTrees
    ) -> torch.Tensor:
        """Fill `logits`, and return what the head reads. A graph can capture it.

        A token's position lies `lifts` before the one whose slot it has.
        """
        token_ids, places, *slots = self._ops.prepare_inputs(self.tables, inputs)
        batch = ForwardBatch.without_attention(inputs.rows, token_ids, places - lifts, slots)
        batch.attention = plan(batch)
        if self.images:
            self.images.apply(batch, has_chunks=False)
        hidden, for_head = self._run_model(batch, self.model.layers)
        self.model.lm_head(hidden, self.logits)
        return for_head

    def _replay_prefill(
        self, count: int, decoding: np.ndarray, chunks: Sequence[Chunk]
    ) -> torch.Tensor | None:
        """Every token's hidden state, or None if no graph suits the step."""
        if self.images:  # for an eager step too
            self.images.stage(decoding.shape[1], chunks)
        for size in self._prefill_sizes if self._prefill_graphs else ():
            if size >= count and all(
                backend.stage(size, decoding.shape[1], chunks) for backend in self._backends
            ):
                upload(self._prefill_inputs[size], self._pack(size, decoding, chunks))
                return self._prefill_graphs[size, self.shared_tokens > 0]()
        return None

    def _run_eager(
        self,
        count: int,
        decoding: np.ndarray,
        chunks: Sequence[Chunk],
        output_indices: torch.Tensor | None,
    ) -> torch.Tensor:
        packed = to_device(self._pack(count, decoding, chunks), self._device)
        batch = self._batch(
            TokenInputs(packed[:, :count]), chunks, self.shared_tokens > 0, output_indices
        )
        return self._forward(batch, self.model.layers)

    def _graphs_wanted(self) -> Iterator[tuple[dict[Any, Any], Callable[..., Any], int, bool]]:
        """The largest comes first, since it sizes the memory that all share."""
        if self.graphs.enabled:
            decodes = not (self.pooler or self._is_draft)  # a speculator has its own graphs
            can_share = decodes and any(each.can_share_prefixes for each in self._backends)
            kinds = [True, False] if can_share else [False]
            for size, shared in itertools.product(reversed(self._prefill_sizes), kinds):
                yield self._prefill_graphs, self._forward_staged, size, shared
            for size, shared in itertools.product(reversed(self.graphs.sizes), kinds * decodes):
                yield self._decode_graphs, self._forward_decode, size, shared

    def _forward_decode(self, size: int, shared: bool, blocks: Blocks) -> None:
        batch = self._batch(TokenInputs(self._decode_inputs[:, :size]), (), shared)
        self.model.lm_head(self._forward(batch, blocks), self.logits)

    def _forward_staged(self, size: int, shared: bool, blocks: Blocks) -> torch.Tensor:
        batch = self._batch(TokenInputs(self._prefill_inputs[size][:, :size]), None, shared)
        return self._forward(batch, blocks)

    def _forward(self, batch: ForwardBatch, blocks: Blocks) -> torch.Tensor:
        hidden, for_head = self._run_model(batch, blocks)
        if self.head:
            self.head.extend(batch, for_head)
        return hidden

    def _run_model(self, batch: ForwardBatch, blocks: Blocks) -> tuple[torch.Tensor, torch.Tensor]:
        """The final hidden states, and those that a draft head reads, side by side."""
        tapped = None
        if self.head and (indices := self.head.tapped_layers):
            size = len(indices) * self.model.config.hidden_size
            tapped = self.logits.new_empty(len(batch.rows), size)
            for index, columns in zip(indices, tapped.chunk(len(indices), 1), strict=True):
                batch.taps.setdefault(self.model.layers[index], []).append(columns)
        batch.routed_experts = {} if self.spec.routing else None
        batch.adapter_slots = self.lora.slots_of(batch.rows) if self.lora else None
        hidden = self.model.forward(batch, blocks)
        if batch.routed_experts:
            self.kv_cache.store_routed_experts(batch.slots[0], batch.routed_experts)
        return hidden, hidden if tapped is None else tapped

    def _batch(
        self,
        inputs: TokenInputs,
        chunks: Sequence[Chunk] | None,  # None in a prefill graph, whose chunks are staged
        shared: bool,
        output_indices: torch.Tensor | None = None,
    ) -> ForwardBatch:
        token_ids, positions, *slots = self._ops.prepare_inputs(self.tables, inputs)
        rows = inputs.rows
        if chunks is None:
            plans = [
                each.plan_staged(rows, positions, inputs.decodes, shared) for each in self._backends
            ]
        else:
            plans = [each.plan(rows, positions, chunks, shared) for each in self._backends]
        batch = ForwardBatch(rows, token_ids, positions, slots, plans, self._plan, output_indices)
        if backend := self._recurrence:
            plan = backend.plan if chunks is None or chunks else backend.plan_decoding
            batch.recurrence = plan(rows, positions, inputs.decodes)
        if self.images:
            self.images.apply(batch, has_chunks=chunks is None or len(chunks) > 0)
        return batch

    def _plan(self, rows: torch.Tensor, positions: torch.Tensor) -> list[AttentionPlan]:
        return [backend.plan(rows, positions) for backend in self._backends]

    def _prompt_logits(
        self, chunk: Chunk, hidden: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One buffer's worth at a time, since a long prompt's logits would take gigabytes."""
        first, stop = chunk.scored or (0, 0)
        for start in range(first, stop, len(self.logits)):
            end = min(start + len(self.logits), stop)
            before = hidden[start - 1 - chunk.start : end - 1 - chunk.start]
            yield self.model.lm_head(before, self.logits), self.tables.tokens[chunk.row, start:end]

    def _pack(self, size: int, decoding: np.ndarray, chunks: Sequence[Chunk]) -> np.ndarray:
        return TokenInputs.pack(size, self.tables.padding_row, decoding, chunks)

    def _padding(self, size: int) -> torch.Tensor:
        return to_device(TokenInputs.pack(size, self.tables.padding_row), self._device)

    def _choose_ops(self) -> Ops:
        if self._device.type != "cuda":
            return CpuOps()
        from .kernels.ops import FusedOps  # a CPU may have no Triton

        return FusedOps(self._invariant)

    def _choose_delta_backend(self) -> DeltaBackend:
        if self._device.type != "cuda":
            return TorchDeltaBackend(self.kv_cache.states)
        from .attention.delta_triton import TritonDeltaBackend

        return TritonDeltaBackend(self.kv_cache.states)

    def _choose_backend(self, spec: AttentionSpec) -> AttentionBackend:
        if self._device.type != "cuda":
            return TorchBackend(spec, self.tables)
        from .attention.flashinfer_backend import FlashInferBackend
        from .attention.triton_backend import TritonBackend

        largest = self._prefill_sizes[-1]
        # FlashInfer would read a prompt's own KV unrounded, and so differ after a cache hit.
        if (
            self._invariant
            or self.kv_cache.is_fp8
            or not FlashInferBackend.supports(spec, self.kv_cache.page_tables_of(spec))
        ):
            return TritonBackend(spec, self.tables, self._invariant, largest)
        return FlashInferBackend(spec, self.tables, self._dtype, self.graphs, largest)


def weight_loader(
    ignorable: tuple[str, ...],
    renames: dict[str, str],
    scheme: Scheme | None,
    folder: str | None,
    config: EngineConfig,
    device: torch.device,
) -> tuple[WeightLoader, Quantization | None]:
    if not scheme:
        return WeightLoader(ignorable, renames), None
    loader = WeightLoader(ignorable + formats.IGNORABLE, renames, formats.COMPANIONS)
    stored = list_tensors(Path(folder), renames) if folder else None
    dtype = getattr(torch, config.dtype)
    return loader, Quantization(scheme, stored, loader, dtype, device, config.deterministic)
