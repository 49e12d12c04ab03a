"""What vision towers are made of. They run outside the graphs, on all of a batch's patches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...protocol.vision import Pixels
from ..forward_batch import Rotations
from ..layers.builder import Axis, Builder
from ..layers.linear import Linear
from ..loading.loader import DUMMY_BIAS, DUMMY_MATRIX, DUMMY_ONES, DummyValues

TensorFunction = Callable[[torch.Tensor], torch.Tensor]

# Not cuDNN's, which builds a plan for each new length, and every image may have another.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class VisionTower(ABC):
    """Turns patches into features, which take the place of the image tokens' embeddings."""

    patches_per_token: int
    attention_width: int = 0  # its hidden size times its layers, for an estimate of its work
    deepstack: int = 0  # further features of each token, added after so many decoder layers
    mrope_section: tuple[int, ...] | None = None  # the default, if the decoder uses M-RoPE

    @abstractmethod
    def __init__(self, config: Any, build: Builder) -> None: ...

    @abstractmethod
    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        """From normalised float32 [patches, 3, pixels] to [tokens, (1 + `deepstack`) * hidden]."""


def whole(
    build: Builder, name: str, *shape: int, dummy: DummyValues = DUMMY_MATRIX
) -> torch.Tensor:
    """A stored tensor, all of which every rank holds."""
    first, *others = map(Axis.whole, shape)
    return build.weight([(name, first)], *others, dummy=dummy)


def dense(
    build: Builder, inputs: int, outputs: int, *names: str, bias: bool = True
) -> TensorFunction:
    """One GEMM for the named modules. A tower is held in 16 bits, however it is stored."""
    modules = [(name, Axis.whole(outputs)) for name in names]
    layer = Linear(build, modules, Axis.whole(inputs), bias, is_sensitive=True).weights
    return lambda x: functional.linear(x, layer.weight, layer.bias)


def layer_norm(build: Builder, size: int, eps: float) -> TensorFunction:
    weight = whole(build, "weight", size, dummy=DUMMY_ONES)
    bias = whole(build, "bias", size, dummy=DUMMY_BIAS)
    return lambda x: functional.layer_norm(x, [size], weight, bias, eps)


def gelu_mlp(
    build: Builder, sizes: tuple[int, int, int], prefix: str = "fc", approximate: str = "tanh"
) -> TensorFunction:
    first, second = dense(build, *sizes[:2], f"{prefix}1"), dense(build, *sizes[1:], f"{prefix}2")
    return lambda x: second(functional.gelu(first(x), approximate=approximate))


def attend_within(
    lengths: Sequence[int],
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float | None = None,
) -> torch.Tensor:
    """Each run of [patches, heads, head_dim] attends to itself. Returns [patches, hidden]."""
    outputs, start, grouped = [], 0, queries.shape[1] != keys.shape[1]
    with sdpa_kernel(_ATTENTION_KERNELS):
        for length, equal in itertools.groupby(lengths):
            run = slice(start, start := start + length * len(list(equal)))
            q, k, v = (
                x[run].unflatten(0, (-1, length)).transpose(1, 2) for x in (queries, keys, values)
            )
            out = functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=grouped)
            outputs.append(out.transpose(1, 2).flatten(0, 1).flatten(1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class AxialRotary:
    """Two-dimensional rotary embeddings: half of a head's pairs turn with each coordinate."""

    def __init__(self, build: Builder, head_dim: int, theta: float) -> None:
        self._ops, device = build.ops, build.tables.device
        self._frequencies = (theta ** -(torch.arange(0, head_dim, 4) / head_dim)).to(device)
        self._no_cache = torch.zeros(2, 1, 1, head_dim, dtype=build.dtype, device=device)[:, :, :0]

    def at(self, coordinates: torch.Tensor) -> TensorFunction:
        """For patches at [patches, 2]: a function that rotates [patches, heads, head_dim]."""
        angles = (coordinates[:, :, None] * self._frequencies).flatten(1)
        rotations = Rotations(torch.cat([angles.cos(), angles.sin()], 1))
        slots = coordinates.new_zeros(len(coordinates), dtype=torch.int32)
        rotate = self._ops.rope_and_cache
        return lambda heads: rotate(heads, None, rotations, slots, self._no_cache).queries
