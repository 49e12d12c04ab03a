"""The interface between attention layers and kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from ...protocol.steps import Chunk
from ..forward_batch import QKV
from ..kv_cache import LayerCache


class AttentionPlan(ABC):
    """A step's attention, planned once for all the layers of one `AttentionSpec`."""

    @abstractmethod
    def run(self, qkv: QKV, cache: LayerCache, sinks: torch.Tensor | None) -> torch.Tensor:
        """Attend over one layer's cache, which has the step's own KV too. Shaped as the queries."""


class AttentionBackend(ABC):
    @abstractmethod
    def plan(
        self, rows: torch.Tensor, positions: torch.Tensor, chunks: Sequence[Chunk] = ()
    ) -> AttentionPlan:
        """For tokens that decode, and then the chunks'. Without chunks, a graph can capture it."""

    def stage(self, graph_size: int, num_decoding: int, chunks: Sequence[Chunk]) -> bool:
        """On the host: hand the chunks to the graph of that size. False if they don't suit it."""
        return False

    def plan_staged(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor
    ) -> AttentionPlan:
        """Inside a graph: plan for whichever chunks are staged when it is replayed."""
        raise NotImplementedError(f"{type(self).__name__} can't run in graphs")
