"""Linear layers, sharded for tensor parallelism as in Megatron."""

import torch

from ..loading.loader import DUMMY_BIAS, DUMMY_MATRIX
from .builder import Axis, Builder
from .norm import RMSNorm
from .ops import Activation, LinearWeights, Residual


class Linear:
    """One GEMM for several projections of the same input, such as Q, K and V."""

    def __init__(
        self,
        build: Builder,
        outputs: list[tuple[str, Axis]],  # with each module's name
        inputs: Axis,
        bias: bool = False,
        fused_as: str | None = None,  # the one module that holds them all in the checkpoint
    ) -> None:
        def named(kind: str) -> list[tuple[str, Axis]]:
            return [(f"{name}.{kind}", axis) for name, axis in outputs]

        weight = build.weight(
            named("weight"), inputs, dummy=DUMMY_MATRIX, fused_as=fused_as and f"{fused_as}.weight"
        )
        biases = None
        if bias:
            biases = build.weight(
                named("bias"), dummy=DUMMY_BIAS, fused_as=fused_as and f"{fused_as}.bias"
            )
        self.weights = LinearWeights(weight, biases)
        self._ops = build.ops
        build.parts.layer_weights += weight.numel()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._ops.linear(x, self.weights)

    def after_norm(
        self, x: Residual, norm: RMSNorm, activation: Activation | None = None
    ) -> tuple[torch.Tensor, Residual]:
        """Project the norm of `x`. Also returns `x` with its pending update added."""
        return self._ops.normed_linear(x, norm.weights, self.weights, activation)


class RowParallelLinear(Linear):
    """Each rank has a part of the inputs, and an all-reduce sums the outputs."""

    def __init__(self, build: Builder, name: str, inputs: Axis, bias: bool = False) -> None:
        super().__init__(build, [(name, build.hidden)], inputs, bias)
        self._parallel = build.parallel
        if self._parallel.rank:  # the sum must have the bias only once
            self.weights = self.weights._replace(bias=None)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._parallel.all_reduce(super().__call__(x))
