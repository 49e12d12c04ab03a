"""The gated MLP (SwiGLU)."""

import torch

from .builder import Builder
from .linear import Linear, RowParallelLinear
from .norm import RMSNorm
from .ops import Residual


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
        outputs = {"gate_proj": inner, "up_proj": inner}
        self._gate_up = Linear(build, outputs, build.hidden, bias, fused_as)
        self._down = RowParallelLinear(build, down, inner, bias)

    def __call__(self, x: Residual, norm: RMSNorm) -> tuple[torch.Tensor, Residual]:
        inner, x = self._gate_up.after_norm(x, norm, gated=True)
        return self._down(inner), x
