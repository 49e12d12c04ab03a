"""GEMMs on weights that stay in 8 or 4 bits on the GPU, by the kernels of Humming."""

import functools
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from ...protocol.errors import StartError
from .matrix import QuantizedMatrix
from .schemes import Format

if TYPE_CHECKING:
    from .weights import Quantization

try:
    from humming import forward, ops, schema, transform, tune
except ImportError as error:
    raise StartError(f"quantised weights need the `cuda` extra on a GPU ({error})") from None

_TILE = 128  # inputs and outputs are padded to it
_FP8_CAPABILITY = (8, 9)  # Ada's; older GPUs multiply FP8 weights in 16 bits
_CODE_TYPES = {"fp8": "float8e4m3", "int4": "uint4", "fp4": "float4e2m1"}
# A kernel is compiled for each of these row counts, and serves those down to the one before.
# Humming's own choice would have dozens for each matrix.
_DENSE_ROWS = (8, 16, 32, 64, 128, 256, 512, 2048, 8192)
_ROWS_PER_EXPERT = (1, 4, 16, 32, 64, 128, 512)


class QuantizedGemm:
    def __init__(
        self,
        name: str,
        stored: Format,
        shape: tuple[int, int, int],  # experts, outputs, inputs
        are_experts: bool,
        quantization: "Quantization",
    ) -> None:
        (experts, outputs, inputs), group = shape, stored.group
        if group and (group < 16 or group & (group - 1)):
            raise StartError(f"{name} has groups of {group}; a GPU needs 16, 32, 64, 128, ...")
        self.outputs = outputs
        self._stored, self._dtype, self._are_experts = stored, quantization.dtype, are_experts
        if outputs % 8:
            raise StartError(f"a rank has {outputs} outputs of {name}; a GPU needs a multiple of 8")
        self._padding = -inputs % max(group, _TILE)
        self._in_blocks = stored.kind == "fp8" and stored.block_rows == group == _TILE
        # Scales are held in 16 bits. Those of floats would leave float16's range if left whole.
        self._has_global_scale = stored.kind != "int4" and not self._in_blocks
        weights = schema.HummingWeightSchema(
            b_dtype=_CODE_TYPES[stored.kind],
            weight_scale_group_size=group,
            weight_scale_group_size_n=_TILE if self._in_blocks else 0,
            weight_scale_2_type="tensor" if self._has_global_scale else None,
            has_zero_point=stored.has_zeros,
        )
        fp8_inputs = None
        can_multiply_fp8 = torch.cuda.get_device_capability() >= _FP8_CAPABILITY
        if (
            stored.kind == "fp8"
            and quantization.scheme.fp8_inputs
            and can_multiply_fp8
            and group in (0, _TILE)
        ):
            fp8_inputs = schema.HummingInputSchema(
                a_dtype="float8e4m3", input_scale_group_size=group
            )
        self._config = transform.prepare_layer_config(
            shape_n=outputs,
            shape_k=inputs + self._padding,
            weight_schema=weights,
            input_schema=fp8_inputs,
            num_experts=experts if are_experts else None,
            pad_n_to_multiple=_TILE,
            torch_dtype=self._dtype,
        )
        self._options = _kernel_options(self._config, quantization.invariant)
        self._tensors: dict[str, torch.Tensor] = {}
        self._input_order: torch.Tensor | None = None  # [experts, inputs], if groups are reordered

    def load(self, matrices: Iterable[QuantizedMatrix]) -> None:
        """A later load keeps the addresses, so that CUDA graphs stay valid."""
        packed = [self._pack(matrix) for matrix in matrices]
        stacked = {name: torch.stack([each[name] for each in packed]) for name in packed[0]}
        del packed
        order = stacked.pop("order", None)
        if not self._are_experts:
            stacked = {name: each[0] if each.ndim > 1 else each for name, each in stacked.items()}
        tensors = transform.transform_humming_tensors(self._config, stacked)
        if not self._tensors:
            self._tensors, self._input_order = tensors, order
            return
        for name, tensor in tensors.items():
            self._tensors[name].copy_(tensor)
        if self._input_order is not None and order is not None:
            self._input_order.copy_(order)

    def __call__(self, x: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """For experts, `x` is sorted by expert, and `offsets` are the bounds of each one's rows."""
        if not len(x):
            return x.new_empty(0, self.outputs)
        if (order := self._input_order) is not None:
            if offsets is not None:
                rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
                order = order[torch.searchsorted(offsets[1:-1], rows, right=True)]
            x = x.gather(1, order.expand_as(x))
        if self._padding:
            x = functional.pad(x, (0, self._padding))
        out: torch.Tensor = forward.humming_forward(
            self._config, x, expert_layout=offsets, **self._tensors, **self._options
        )
        return out

    def _pack(self, matrix: QuantizedMatrix) -> dict[str, torch.Tensor]:
        """Humming's tensors, before it reorders them for its kernel."""
        codes, scales, zeros, tensors = matrix.codes, matrix.scales, matrix.zeros, {}
        if self._stored.reordered:
            tensors["order"] = matrix.groups.argsort(stable=True)
            codes = codes[:, tensors["order"]]
        codes = functional.pad(codes, (0, self._padding))
        missing = codes.shape[1] // (self._stored.group or codes.shape[1]) - scales.shape[1]
        scales = functional.pad(scales, (0, missing))
        tensors["weight"] = codes.view(torch.int32) if matrix.kind == "fp8" else _words(codes)
        if zeros is not None:
            tensors["zero_point"] = _words(functional.pad(zeros, (0, missing)).T).T
        if self._in_blocks:
            return tensors | {"weight_scale": scales[::_TILE]}
        if self._has_global_scale:
            power = scales.abs().max().clamp(min=1e-30).log2().ceil().exp2()
            scales, tensors["weight_scale_2"] = scales / power, power * matrix.global_scale
        return tensors | {"weight_scale": scales.to(self._dtype)}


def _words(nibbles: torch.Tensor) -> torch.Tensor:
    """Pack each row's nibbles into int32s, the first lowest."""
    pairs = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(nibbles), -1)


@functools.cache
def _kernel_options(config: Any, invariant: bool) -> dict[str, Any]:
    experts = config.num_experts
    compute = {
        "gemm_type": "grouped_contiguous" if experts else "dense",
        "use_batch_invariant": invariant,
    }
    sizes = [rows * experts for rows in _ROWS_PER_EXPERT] if experts else _DENSE_ROWS
    bounds = zip([0, *sizes[:-1]], [*sizes[:-1], 1 << 30], sizes, strict=True)
    tuning = [
        [*pair, tune.get_heuristics_config(config, size, **compute)] for *pair, size in bounds
    ]
    return {
        "compute_config": json.dumps(compute),
        "tuning_config": json.dumps(tuning),
        "locks": _locks(),
    }


@functools.cache
def _locks() -> torch.Tensor:
    """For stream-K. Kernels on one stream can share them."""
    return torch.zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32, device="cuda")
