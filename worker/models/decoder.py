"""The decoder. Llama, Mistral, Qwen2 and Qwen3 differ only in their `ModelConfig`."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from ...protocol.model import ModelInfo
from ...protocol.settings import EngineConfig
from ..parallel import Parallel
from ..rows import RowTables
from . import ops as torch_ops
from .rope import rope_table
from .shards import shard_of
from .weights import Linear, ModelWeights

# Takes queries [tokens, heads, head_dim], one layer's KV, and the `qkv` that the queries came from.
# Returns values of the queries' shape.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
PlanAttention = Callable[[torch.Tensor, torch.Tensor], Attend]  # from inputs and their positions


class OutputIndices(NamedTuple):
    """The only tokens whose hidden state is needed. Of the rest, the last layer needs just KV."""

    places: torch.Tensor
    plan: PlanAttention  # for them alone, as if each decoded


class Decoder:
    def __init__(
        self, model: ModelInfo, settings: EngineConfig, parallel: Parallel, tables: RowTables
    ) -> None:
        self.shape = model.shape
        self.parallel = parallel
        self.shard = shard_of(model, parallel.rank, parallel.size)
        self.weights = ModelWeights(
            model, self.shard, tables.device, getattr(torch, settings.dtype)
        )
        self._tables = tables
        self._invariant = settings.deterministic
        self._rope = rope_table(model.shape, tables.tokens.shape[1]).to(tables.device)
        self._ops: ModuleType = torch_ops
        if tables.device.type == "cuda":
            from ..kernels import ops as fused_ops

            self._ops = fused_ops

    def forward(
        self,
        inputs: torch.Tensor,
        kv_cache: list[torch.Tensor],
        plan: PlanAttention,
        wanted: OutputIndices | None = None,
    ) -> torch.Tensor:
        """Cache the KV of each token of `inputs`, and return its hidden state.

        Only the layers that `kv_cache` covers are run.
        """
        ops, eps, invariant = self._ops, self.shape.norm_eps, self._invariant
        token_ids, positions, slots = ops.prepare_inputs(self._tables, inputs)
        attend = plan(inputs, positions)
        residual = self._embed(token_ids)
        rotations = self._rope.index_select(0, positions)
        update = None
        for layer, kv in zip(self.weights.layers, kv_cache, strict=False):
            qkv, residual = ops.normed_linear(
                update, residual, layer.attention_norm, eps, layer.qkv, invariant
            )
            qkv = qkv.view(len(qkv), -1, self.shape.head_dim)
            queries = ops.rotate_and_store(qkv, layer.qk_norm, eps, rotations, slots, kv)
            if wanted and layer is self.weights.layers[-1]:
                queries, residual = (
                    each.index_select(0, wanted.places) for each in (queries, residual)
                )
                if not len(residual):
                    return torch.empty_like(residual)
                attend = wanted.plan(inputs[:1, wanted.places], positions[wanted.places])
            x = attend(queries, kv, qkv).flatten(1)
            update = self.parallel.all_reduce(ops.linear(x, layer.output, invariant))
            x, residual = ops.normed_linear(
                update, residual, layer.mlp_norm, eps, layer.gate_up, invariant, gated=True
            )
            update = self.parallel.all_reduce(ops.linear(x, layer.down, invariant))
        hidden: torch.Tensor = ops.add_norm(update, residual, self.weights.final_norm, eps)
        return hidden

    def write_logits(self, hidden: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        """Every rank gets all the logits, since every rank samples."""
        logits, head = buffer[: len(hidden)], Linear(self.weights.head[: buffer.shape[1]], None)
        if self.parallel.connected:
            whole = self.parallel.all_gather(self._ops.linear(hidden, head, self._invariant))
            return logits.copy_(whole[:, : logits.shape[1]])
        self._ops.linear(hidden, head, self._invariant, logits)
        return logits

    def _embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if not self.parallel.connected:
            return self.weights.embedding.index_select(0, token_ids)
        own_ids = token_ids - self.shard.vocab.start
        inside = own_ids.clamp(0, len(self.shard.vocab) - 1)
        found = self.weights.embedding.index_select(0, inside)
        return self.parallel.all_reduce(found.masked_fill_((inside != own_ids)[:, None], 0))
