"""The interface between gated delta layers and their kernels."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch


class DeltaInputs(NamedTuple):
    """Views of a layer's projections. Each is [tokens, key heads, what belongs to a key head]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor  # like the next three, those of the key head's group of value heads
    output_gates: torch.Tensor
    write_gates: torch.Tensor  # beta is their sigmoid
    decay_gates: torch.Tensor


class DeltaWeights(NamedTuple):
    conv: torch.Tensor  # [conv_width, channels of queries, keys and values]
    log_rates: torch.Tensor  # float32 [value heads]: A_log
    decay_biases: torch.Tensor  # float32 [value heads]: dt_bias
    norm: torch.Tensor  # [value_dim]
    eps: float


class DeltaPlan(ABC):
    """A step's runs, found once for all layers. A run is the adjacent tokens of one row."""

    @abstractmethod
    def run(self, inputs: DeltaInputs, weights: DeltaWeights, state_start: int) -> torch.Tensor:
        """Convolution, delta rule and gated norm: [tokens, value_size]. Padding gets zeros."""


class DeltaBackend(ABC):
    @abstractmethod
    def plan(self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor) -> DeltaPlan:
        """Call it once a step: it notes in each state where the step will leave its matrices.

        That is the tile of a decoding run's first token, since the others are drafts, and the tile
        of a chunk's last token, which runs again after a late mask.
        """

    def plan_decoding(
        self, rows: torch.Tensor, positions: torch.Tensor, decodes: torch.Tensor
    ) -> DeltaPlan:
        """`plan`, for a step without chunks, whose padding comes last."""
        return self.plan(rows, positions, decodes)
