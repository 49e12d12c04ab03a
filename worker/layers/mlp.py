"""The gated MLP: SwiGLU, or GeGLU."""

import torch

from ..forward_batch import ForwardBatch
from .builder import Builder
from .linear import Linear, RowParallelLinear
from .norm import RMSNorm
from .ops import Activation, Residual


class GatedMLP:
    def __init__(
        self,
        build: Builder,
        size: int,
        bias: bool = False,
        fused_as: str | None = None,  # the module that holds gate and up, if one does
        down: str = "down_proj",
    ) -> None:
        inner = build.shard(size)
        outputs = [("gate_proj", inner), ("up_proj", inner)]
        self._activation = Activation.named(build.config.activation)
        self._gate_up = Linear(build, outputs, build.hidden, bias, fused_as)
        self._down = RowParallelLinear(build, down, inner, bias)

    def __call__(
        self, x: Residual, norm: RMSNorm, batch: ForwardBatch
    ) -> tuple[torch.Tensor, Residual]:
        if self._down.quantizes_inputs(x.stream.shape[0]):
            gate_up, x = self._gate_up.after_norm(x, norm, batch)
            return self._down.of_gated(gate_up, self._activation), x
        inner, x = self._gate_up.after_norm(x, norm, batch, self._activation)
        return self._down(inner, batch), x

    def partial_sum(self, normed: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """This rank's part of the output, for a caller that has an all-reduce of its own."""
        return self._down.project(self._gate_up.project(normed, batch, self._activation), batch)
