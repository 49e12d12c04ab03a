"""Attention on a CPU: gather each row's KV from its pages, then call torch's own kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...protocol.steps import Chunk
from ..forward_batch import QKV
from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from .backend import AttentionBackend, AttentionPlan


class TorchBackend(AttentionBackend):
    def __init__(self, spec: AttentionSpec, tables: RowTables) -> None:
        self._spec, self._tables = spec, tables

    def plan(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        chunks: Sequence[Chunk] = (),
        shared: bool = False,
    ) -> AttentionPlan:
        first = len(positions) - sum(chunk.count for chunk in chunks)
        # Decoding rows of about the same length are batched, so padding at most doubles the work.
        classes = (positions[:first] + 1).clamp(min=128).log2().ceil()
        groups = [(classes == size).nonzero() for size in set(classes.tolist())]
        last_seen = positions.clone()
        for chunk in chunks:
            for start, end in chunk.bidirectional if self._spec.bidirectional else ():
                last_seen[first + start - chunk.start : first + end - chunk.start] = end - 1
            groups.append(torch.arange(first, first := first + chunk.count)[None])
        return _TorchPlan(
            [
                _RowGroup(self._spec, self._tables, each, rows, positions, last_seen)
                for each in groups
            ]
        )


class _RowGroup:
    """Rows with equally many query tokens. `tokens` is [rows, queries]: indices into the batch."""

    def __init__(
        self,
        spec: AttentionSpec,
        tables: RowTables,
        tokens: torch.Tensor,
        rows: torch.Tensor,
        positions: torch.Tensor,
        last_seen: torch.Tensor,  # by each token: itself, or the end of its image
    ) -> None:
        self.tokens = tokens.flatten()
        rows, positions = rows[tokens[:, :1]], positions[tokens]
        last = positions[:, -1:]
        first = (positions[:, :1] + 1 - spec.window).clamp(min=0) if spec.window else 0 * last
        context = first + torch.arange(int((last - first).max()) + 1)  # [rows, context]
        distance = positions[:, :, None] - context[:, None]
        visible = context[:, None] <= last_seen[tokens][:, :, None]
        if spec.window:
            visible &= distance < spec.window
        self._visible = None if visible.all() else visible[:, None]
        # Padding repeats the row's last token: an unwritten slot may hold NaN, which no mask hides.
        self._slots = tables.slots(rows, torch.minimum(context, last)).unbind()

    def attend(
        self, queries: torch.Tensor, cache: LayerCache, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        return attend_over_slots(
            queries, cache, self._slots[cache.page_table], self._visible, sinks
        )


def attend_over_slots(
    queries: torch.Tensor,
    cache: LayerCache,
    slots: torch.Tensor,  # [rows, context]
    visible: torch.Tensor | None,  # [rows, 1, queries, context], unless all is
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    (rows, context), spec, flat = slots.shape, cache.spec, slots.flatten()
    keys, values = cache.tensor.unbind()
    keys, values = keys.index_select(0, flat), values.index_select(0, flat)
    if cache.scales is not None:
        keys, values = keys.to(queries.dtype), values.to(queries.dtype) * cache.scales[1]
    shape, line = (rows, spec.kv_heads, context, spec.head_dim), spec.kv_heads * spec.head_dim
    strides = context * line, spec.head_dim, line, 1
    k, v = keys.as_strided(shape, strides), values.as_strided(shape, strides)
    is_plain = sinks is None and spec.soft_cap is None
    if is_plain and queries.shape[0] == rows:
        # A KV head's query heads pass for tokens, so that it is read only once.
        q = queries.view(rows, spec.kv_heads, -1, spec.head_dim)
        out = scaled_dot_product_attention(q, k, v, visible, scale=spec.scale)
        return out.reshape(queries.shape)
    q = queries.unflatten(0, (rows, -1)).transpose(1, 2)
    if is_plain:
        out = scaled_dot_product_attention(q, k, v, visible, scale=spec.scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)
    # Written out, since torch's kernel has neither. A KV head's query heads go together.
    scores = (q.reshape(rows, spec.kv_heads, -1, spec.head_dim) @ k.mT).view(*q.shape[:3], -1)
    scores *= spec.scale
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:  # the share of the softmax that the sink leaves
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    mixed: torch.Tensor = (weights.view(rows, spec.kv_heads, -1, k.shape[2]) @ v).view(q.shape)
    return mixed.transpose(1, 2).flatten(0, 1)


@dataclass
class _TorchPlan(AttentionPlan):
    groups: list[_RowGroup]

    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        if len(self.groups) == 1:  # it has all the tokens, in order
            return self.groups[0].attend(qkv.queries, cache, sinks)
        out = qkv.queries.new_empty(qkv.queries.shape)
        for group in self.groups:
            out[group.tokens] = group.attend(qkv.queries[group.tokens], cache, sinks)
        return out
