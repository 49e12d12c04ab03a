"""The interface between attention layers and kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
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
    can_share_prefixes = False
    piggyback_step_tokens = 0  # see `ModelSpec`

    @abstractmethod
    def plan(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        chunks: Sequence[Chunk] = (),
        shared: bool = False,
    ) -> AttentionPlan:
        """For tokens that decode, and then the chunks'. Without chunks, a graph can capture it.

        `shared`: read once the prefixes that `stage_shared_prefixes` finds for these tokens.
        """

    def stage_shared_prefixes(self, decode_rows: np.ndarray) -> int:
        """On the host: find what the decoding tokens share. Returns the KV tokens that it saves."""
        return 0

    def stage(self, graph_size: int, num_decoding: int, chunks: Sequence[Chunk]) -> bool:
        """On the host: hand the chunks to the graph of that size. False if they don't suit it."""
        return False

    def plan_staged(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor, shared: bool
    ) -> AttentionPlan:
        """Inside a graph: plan for whichever chunks are staged when it is replayed."""
        raise NotImplementedError(f"{type(self).__name__} can't run in graphs")
