"""The gated delta net of Qwen3.5 and Qwen3-Next: linear attention with a recurrent state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..attention.delta_backend import DeltaInputs, DeltaWeights
from ..forward_batch import ForwardBatch
from ..loading.loader import DUMMY_ONES, DummyValues, Source
from ..state_cache import DeltaSpec
from .builder import Axis, Builder
from .linear import Linear, RowParallelLinear
from .norm import RMSNorm
from .ops import Residual

_DUMMY_CONV, _DUMMY_GATES = DummyValues(std=0.3), DummyValues(mean=-2.0, std=1.0)


class Mixed(NamedTuple):
    """What the recurrence gave each token, before the output projection."""

    values: torch.Tensor

    def select(self, tokens: torch.Tensor) -> "Mixed":
        return Mixed(self.values.index_select(0, tokens))


class GatedDeltaNet:
    """Ranks divide the key heads, each with its group of value heads."""

    def __init__(
        self,
        build: Builder,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_width: int,
        interleaved: bool,  # Qwen3-Next stores its projections' outputs key head by key head
    ) -> None:
        group, heads, self._interleaved = (
            value_heads // key_heads,
            build.shard(key_heads),
            interleaved,
        )
        count = len(heads.part)
        spec = DeltaSpec(count, count * group, key_dim, value_dim, conv_width)
        # What one key head has of each of the `DeltaInputs`.
        self._widths = [key_dim, key_dim, *[group * value_dim] * 2, group, group]
        keys, _, values, _, gates, _ = map(heads.times, self._widths)
        qkv = _stacked([keys, keys, values])
        if interleaved:
            main = [("in_proj_qkvz", heads.times(sum(self._widths[:4])))]
            small = [("in_proj_ba", heads.times(2 * group))]
        else:
            main = [*(("in_proj_qkv", axis) for axis in qkv), ("in_proj_z", values)]
            small = [("in_proj_b", gates), ("in_proj_a", gates)]
        self._gates = None
        if build.quantization:  # the gates stay in 16 bits, and so need a GEMM of their own
            self._gates = Linear(build, small, build.hidden, is_sensitive=True, takes_lora=True)
        self._input = Linear(build, main if self._gates else main + small, build.hidden)
        self._output = RowParallelLinear(build, "out_proj", values)

        conv = build.empty(conv_width, spec.conv_size)
        for axis, target in zip(qkv, conv.T.split([len(axis.part) for axis in qkv]), strict=True):
            stored = f"{build.prefix}conv1d.weight", (axis.size, 1, conv_width), (axis.as_slice(),)
            build.parts.weights.add(Source(*stored, target, _DUMMY_CONV))
        self._weights = DeltaWeights(
            conv,
            build.weight([("A_log", gates)], dummy=_DUMMY_GATES, dtype=torch.float32),
            build.weight([("dt_bias", gates)], dummy=_DUMMY_GATES, dtype=torch.float32),
            build.weight([("norm.weight", Axis.whole(value_dim))], dummy=DUMMY_ONES),
            build.config.rms_norm_eps,
        )
        self._heads, self._state_start = count, build.parts.kv_cache.states.add_layer(spec)

    def cache_kv(self, x: Residual, norm: RMSNorm, batch: ForwardBatch) -> tuple[Mixed, Residual]:
        """Project the norm of `x`, and run it through the rows' states."""
        main, x = self._input.after_norm(x, norm, batch)
        if self._gates:
            gates, x = self._gates.after_norm(x, norm, batch)
        else:
            main, gates = main.tensor_split([self._heads * sum(self._widths[:4])], 1)
        inputs = DeltaInputs(
            *self._split(main, self._widths[:4]), *self._split(gates, self._widths[4:])
        )
        assert batch.recurrence
        return Mixed(batch.recurrence.run(inputs, self._weights, self._state_start)), x

    def attend(self, mixed: Mixed, batch: ForwardBatch) -> torch.Tensor:
        return self._output(mixed.values, batch)

    def _split(self, projected: torch.Tensor, widths: list[int]) -> Sequence[torch.Tensor]:
        shape = len(projected), self._heads, -1
        if self._interleaved:
            return projected.view(shape).split_with_sizes(widths, 2)
        parts = projected.split_with_sizes([self._heads * width for width in widths], 1)
        return [part.view(shape) for part in parts]


def _stacked(axes: list[Axis]) -> list[Axis]:
    """The same parts, of one tensor that has all the axes one below the other."""
    total, offset, stacked = sum(axis.size for axis in axes), 0, []
    for size, part in axes:
        stacked.append(Axis(total, range(offset + part.start, offset + part.stop)))
        offset += size
    return stacked
