"""What layers are built with, and where they register what they need."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch

from ...protocol.model import CacheSpec, ModelSpec, RoutingSpec, StateSpec
from ..kv_cache import KVCache
from ..loading.loader import DummyValues, Source, WeightLoader
from ..lora import LoraSlots
from ..models.config import DecoderConfig
from ..models.rope_config import RopeConfig
from ..parallel import Parallel
from ..quantization.formats import StoredMatrix
from ..quantization.weights import Quantization, QuantizedWeights
from ..rows import RowTables
from .ops import Ops
from .rotary import Rotary


class Axis(NamedTuple):
    """A dimension of a stored tensor, and this rank's part of it."""

    size: int
    part: range

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, range(size))

    def times(self, unit: int) -> "Axis":
        return Axis(self.size * unit, range(self.part.start * unit, self.part.stop * unit))

    def as_slice(self, offset: int = 0) -> slice:
        return slice(offset + self.part.start, offset + min(self.part.stop, self.size))


@dataclass
class ModelParts:
    """What a model's layers have registered. The runner and the `ModelSpec` are derived from it."""

    weights: WeightLoader
    kv_cache: KVCache
    lora: LoraSlots | None = None
    rotaries: dict[tuple[RopeConfig, int], Rotary] = field(default_factory=dict)
    # For each decoder layer, all that decides which kernels it launches.
    layer_signatures: list[tuple[Hashable, ...]] = field(default_factory=list)
    layer_weights: int = 0  # that this rank multiplies a token by, in all decoder layers
    head_weights: int = 0
    experts_per_token: int = 0

    def spec(
        self, caches: tuple[CacheSpec, ...], state: StateSpec | None, routing: RoutingSpec | None
    ) -> ModelSpec:
        switches = (rotary.switch_length for rotary in self.rotaries.values())
        return ModelSpec(
            caches=caches,
            state=state,
            flops_per_token=2 * (self.layer_weights + self.head_weights),
            flops_per_pair=self.kv_cache.flops_per_pair,
            rope_switch_length=next(filter(None, switches), None),
            routing=routing,
            lora_modules=self.lora.modules if self.lora else {},
        )


@dataclass(frozen=True)
class Builder:
    """Stands at one module of the checkpoint. Weights' names are relative to that."""

    config: DecoderConfig
    dtype: torch.dtype
    tables: RowTables
    parallel: Parallel
    ops: Ops
    parts: ModelParts
    expert_parallel: bool
    quantization: Quantization | None = None
    has_images: bool = False  # a vision tower is served beside these layers
    prefix: str = ""
    layer_index: int = -1  # outside the decoder layers

    def at(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def layer(self, module: str) -> Self:
        """Start a decoder layer."""
        self.parts.layer_signatures.append(())
        self.parts.weights.claim(f"{self.prefix}{module}.")
        return replace(self.at(module), layer_index=len(self.parts.layer_signatures) - 1)

    def note_kernel_options(self, *options: Hashable) -> None:
        if self.layer_index >= 0:
            self.parts.layer_signatures[-1] += options

    @property
    def hidden(self) -> Axis:
        return Axis.whole(self.config.hidden_size)

    def shard(self, count: int, unit: int = 1) -> Axis:
        """Divide `count` units among the ranks. With fewer units than ranks, ranks share one."""
        rank, size = self.parallel.rank, self.parallel.size
        start = count * rank // size
        stop = max(count * (rank + 1) // size, start + 1)
        return Axis(count, range(start, stop)).times(unit)

    def rotary(self, rope: RopeConfig, head_dim: int) -> Rotary:
        if (rope, head_dim) not in self.parts.rotaries:
            self.parts.rotaries[rope, head_dim] = Rotary(rope, head_dim, self.tables)
        return self.parts.rotaries[rope, head_dim]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        self.note_kernel_options(shape, dtype)
        return torch.empty(shape, device=self.tables.device, dtype=dtype or self.dtype)

    def weight(
        self,
        rows: list[tuple[str, Axis]],
        *columns: Axis,
        dummy: DummyValues,
        fused_as: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Allocate this rank's parts of the named tensors, one below the other.

        With `fused_as`, the checkpoint has them one below the other too, under that name.
        """
        heights = [len(axis.part) for _, axis in rows]
        weight = self.empty(sum(heights), *(len(axis.part) for axis in columns), dtype=dtype)
        fused_size, offset = sum(axis.size for _, axis in rows), 0
        for (name, axis), target in zip(rows, weight.split(heights), strict=True):
            shape = (fused_size if fused_as else axis.size, *(each.size for each in columns))
            part = (axis.as_slice(offset), *(each.as_slice() for each in columns))
            self.parts.weights.add(
                Source(self.prefix + (fused_as or name), shape, part, target, dummy)
            )
            offset += axis.size if fused_as else 0
        return weight

    def quantized(
        self, matrices: list[list[StoredMatrix]], inputs: Axis, is_sensitive: bool = False
    ) -> QuantizedWeights | None:
        """None if all the matrices are to be loaded in 16 bits."""
        if not self.quantization:
            return None
        weights = QuantizedWeights(self.quantization, matrices, inputs.as_slice(), is_sensitive)
        self.note_kernel_options(weights.shape, frozenset(weights.formats))
        return None if weights.formats == {None} else weights
