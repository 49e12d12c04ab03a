"""Attention for draft tokens that form trees, each of which grows from its row's last token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..forward_batch import QKV
from ..kv_cache import AttentionSpec, LayerCache
from ..rows import RowTables
from .backend import AttentionPlan
from .torch_backend import attend_over_slots

if TYPE_CHECKING:
    from ..kernels.tree_attention import TreeKernel


class TreeMask(NamedTuple):
    """A token sees its row's positions from `first` to before the root, and part of its tail.

    A tree's tail is the KV of its root and its other nodes. The batch has equally many tokens of
    each tree, one tree after the other.
    """

    rows: torch.Tensor  # [trees]
    positions: torch.Tensor  # by token
    ancestors: torch.Tensor  # int64 [trees, tokens]: bit i is set if it sees entry i of the tail
    tail_slots: Sequence[torch.Tensor]  # by page table: [trees, entries]
    first: int = 0


class TreeAttention:
    def __init__(self, spec: AttentionSpec, tables: RowTables) -> None:
        self._spec, self._tables, self._kernel = spec, tables, None
        if tables.device.type == "cuda":
            from ..kernels.tree_attention import TreeKernel  # a CPU may have no Triton

            self._kernel = TreeKernel(tables, spec)

    def plan(self, mask: TreeMask) -> AttentionPlan:
        if self._kernel:
            return _KernelTreePlan(self._kernel, mask)
        return _TorchTreePlan(self._spec, self._tables, mask)


@dataclass
class _KernelTreePlan(AttentionPlan):
    kernel: "TreeKernel"
    mask: TreeMask

    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        return self.kernel.run(self.mask, qkv.queries, cache, sinks)


class _TorchTreePlan(AttentionPlan):
    def __init__(self, spec: AttentionSpec, tables: RowTables, mask: TreeMask) -> None:
        rows, positions = mask.rows[:, None], mask.positions.view(mask.ancestors.shape)
        roots, tail = tables.lengths[rows] - 1, torch.stack([*mask.tail_slots])
        window = spec.window or tables.max_len
        context = torch.arange(mask.first, max(int(roots.max()), mask.first))[None]
        in_window = context[:, None] > positions[:, :, None] - window
        in_tail = mask.ancestors[:, :, None] >> torch.arange(tail.shape[2]) & 1 != 0
        visible = torch.cat([(context < roots)[:, None] & in_window, in_tail], 2)
        slots = torch.cat([tables.slots(rows, context)[: len(tail)], tail], 2)
        # What no token sees is replaced by the root: a slot may hold NaN, which no mask hides.
        self._slots = torch.where(visible.any(1), slots, tail[:, :, :1])
        self._visible = visible[:, None]

    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        slots = self._slots[cache.page_table]
        return attend_over_slots(qkv.queries, cache, slots, self._visible, sinks)
