"""The decoder. Llama, Mistral, Qwen2 and Qwen3 differ only in their `Shape`."""

from collections.abc import Callable
from types import ModuleType

import torch

from ...protocol.model import ModelInfo
from ..ranks import Ranks
from . import ops as torch_ops
from .rope import rope_table
from .shards import shard_of
from .weights import Weights

# Takes queries [tokens, heads, head_dim] and one layer's KV; returns values of the queries' shape.
Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Decoder:
    def __init__(
        self, model: ModelInfo, ranks: Ranks, max_len: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape = model.shape
        self.ranks = ranks
        self.shard = shard_of(model, ranks.rank, ranks.size)
        self.weights = Weights(model, self.shard, device, dtype)
        self._rope = rope_table(model.shape, max_len).to(device)
        self._ops: ModuleType = torch_ops
        if device.type == "cuda":
            from .kernels import ops as fused_ops

            self._ops = fused_ops

    def forward(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        kv_cache: list[torch.Tensor],
        attend: Attend,
    ) -> torch.Tensor:
        """Cache each token's KV in its slot, and return its final hidden state."""
        ops, eps = self._ops, self.shape.norm_eps
        residual = self._embed(token_ids)
        rotations = self._rope.index_select(0, positions)
        update = None
        for layer, kv in zip(self.weights.layers, kv_cache, strict=True):
            x = ops.add_norm(update, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(len(x), -1, self.shape.head_dim)
            queries = ops.rotate_and_store(qkv, layer.qk_norm, eps, rotations, slots, kv)
            update = self.ranks.sum(layer.output(attend(queries, kv).flatten(1)))
            x = ops.add_norm(update, residual, layer.mlp_norm, eps)
            update = self.ranks.sum(layer.down(ops.gated_silu(layer.gate_up(x))))
        hidden: torch.Tensor = ops.add_norm(update, residual, self.weights.final_norm, eps)
        return hidden

    def write_logits(self, hidden: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        """Every rank gets all the logits, since every rank samples."""
        logits = buffer[: len(hidden)]
        if not self.ranks.connected:
            return torch.mm(hidden, self.weights.head[: logits.shape[1]].T, out=logits)
        whole = self.ranks.concatenate(hidden @ self.weights.head.T)
        return logits.copy_(whole[:, : logits.shape[1]])

    def _embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if not self.ranks.connected:
            return self.weights.embedding.index_select(0, token_ids)
        own_ids = token_ids - self.shard.vocab.start
        inside = own_ids.clamp(0, len(self.shard.vocab) - 1)
        found = self.weights.embedding.index_select(0, inside)
        return self.ranks.sum(found.masked_fill_((inside != own_ids)[:, None], 0))
