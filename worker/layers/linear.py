"""Linear layers, sharded for tensor parallelism as in Megatron."""

import torch

from ..forward_batch import ForwardBatch
from ..loading.loader import DUMMY_BIAS, DUMMY_MATRIX
from ..quantization.formats import StoredMatrix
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
        is_sensitive: bool = False,  # it is held in 16 bits, however it is stored
        takes_lora: bool = False,  # a sensitive one takes none otherwise
    ) -> None:
        def named(kind: str) -> list[tuple[str, Axis]]:
            return [(f"{name}.{kind}", axis) for name, axis in outputs]

        self._ops, self._gemm, scales = build.ops, None, None
        matrices = _stored_matrices(build.prefix, outputs, inputs, fused_as)
        if not (quantized := build.quantized([matrices], inputs, is_sensitive)):
            fused = fused_as and f"{fused_as}.weight"
            weight = build.weight(named("weight"), inputs, dummy=DUMMY_MATRIX, fused_as=fused)
        elif quantized.suits_fp8_kernels:
            (weight,), (scales,) = quantized.as_fp8_blocks()
        elif quantized.stays_quantized:
            weight, self._gemm = build.empty(0), quantized.as_gemm(are_experts=False)
        else:
            weight = build.empty(*quantized.shape[1:])
            quantized.dequantize_into(weight[None])
        biases = None
        if bias:
            biases = build.weight(
                named("bias"), dummy=DUMMY_BIAS, fused_as=fused_as and f"{fused_as}.bias"
            )
        self.weights = LinearWeights(weight, biases, scales)
        self._lora = None
        if build.parts.lora and (takes_lora or not is_sensitive):
            self._lora = build.parts.lora.add_layer(matrices, inputs.as_slice())
        build.parts.layer_weights += sum(len(axis.part) for _, axis in outputs) * len(inputs.part)

    def project(
        self, x: torch.Tensor, batch: ForwardBatch, activation: Activation | None = None
    ) -> torch.Tensor:
        """This rank's product. With an activation, the outputs are a gate's and then an up's."""
        if self._gemm:
            out = self._gemm(x)
            if self.weights.bias is not None:
                out += self.weights.bias
        elif activation and not self._lora:
            return self._ops.gated_linear(x, self.weights, activation)
        else:
            out = self._ops.linear(x, self.weights)
        if self._lora:
            assert batch.adapter_slots is not None
            return self._ops.add_lora(out, x, self._lora, batch.adapter_slots, activation)
        return self._ops.gated_activation(out, activation) if activation else out

    def __call__(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self.project(x, batch)

    def after_norm(
        self, x: Residual, norm: RMSNorm, batch: ForwardBatch, activation: Activation | None = None
    ) -> tuple[torch.Tensor, Residual]:
        """Project the norm of `x`. Also returns `x` with its pending update added."""
        if self._gemm or self._lora:
            return self.project(norm(x), batch, activation), Residual(x.stream)
        return self._ops.normed_linear(x, norm.weights, self.weights, activation)


class RowParallelLinear(Linear):
    """Each rank has a part of the inputs, and an all-reduce sums the outputs."""

    def __init__(self, build: Builder, name: str, inputs: Axis, bias: bool = False) -> None:
        super().__init__(build, [(name, build.hidden)], inputs, bias)
        self._parallel = build.parallel
        if self._parallel.rank:  # the sum must have the bias only once
            self.weights = self.weights._replace(bias=None)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self._parallel.all_reduce(self.project(x, batch))

    def quantizes_inputs(self, tokens: int) -> bool:
        return (
            self.weights.scales is not None and not self._lora and not self._ops.uses_gemv(tokens)
        )

    def of_gated(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        """Where it `quantizes_inputs`, one kernel then activates and quantises them."""
        out = self._ops.linear_of_gated(gate_up, activation, self.weights)
        return self._parallel.all_reduce(out)


def _stored_matrices(
    prefix: str, outputs: list[tuple[str, Axis]], inputs: Axis, fused_as: str | None
) -> list[StoredMatrix]:
    matrices, offset, fused_size = [], 0, sum(axis.size for _, axis in outputs)
    for name, axis in outputs:
        shape = fused_size if fused_as else axis.size, inputs.size
        matrices.append(
            StoredMatrix(f"{prefix}{fused_as or name}.weight", shape, axis.as_slice(offset))
        )
        offset += axis.size if fused_as else 0
    return matrices
