"""Gemma 4's tower, and the embedder that its unified model has in place of one."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from ...protocol.vision import Pixels
from ..layers.builder import Builder
from ..loading.loader import DUMMY_BIAS, DUMMY_ONES, FLOATS, ComputedSource, Needed
from ..loading.safetensors import StoredTensor
from ..transfer import to_device
from .configs import Gemma4TowerConfig, Gemma4UnifiedVision, Gemma4Vision
from .layers import (
    AxialRotary,
    TensorFunction,
    VisionTower,
    attend_within,
    dense,
    layer_norm,
    whole,
)

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _clipped(
    config: Gemma4TowerConfig, build: Builder, inputs: int, outputs: int
) -> TensorFunction:
    """A linear layer, which in the small models has bounds on its inputs and outputs."""
    linear = dense(build, inputs, outputs, "linear", bias=False)
    if not config.use_clipped_linears:
        return linear
    bounds, names = build.empty(4), [build.prefix + name for name in _BOUNDS]

    def fill(stored: Mapping[str, StoredTensor] | None) -> None:
        for bound, name in zip(bounds, names, strict=True):
            unbounded = torch.inf if name.endswith("max") else -torch.inf
            bound.fill_(stored[name][...].item() if stored else unbounded)

    needed = [Needed(name, ((),), FLOATS) for name in names]
    build.parts.weights.add_computed(ComputedSource(needed, 0, fill))
    least_in, most_in, least_out, most_out = bounds
    return lambda x: linear(x.clamp(least_in, most_in)).clamp_(least_out, most_out)


def _rms_norm(build: Builder, name: str, size: int, eps: float) -> TensorFunction:
    weight = whole(build, f"{name}.weight", size, dummy=DUMMY_ONES)
    return lambda x: functional.rms_norm(x, [size], weight, eps)


def _projection(build: Builder, size: int, eps: float) -> TensorFunction:
    """Into the decoder's embeddings."""
    embedder, dtype = build.at("model.embed_vision"), build.dtype
    linear = dense(embedder, size, build.hidden.size, "embedding_projection", bias=False)
    return lambda x: linear(functional.rms_norm(x, [size], eps=eps).to(dtype))


def _coordinates(images: Sequence[Pixels], scale: int, device: torch.device) -> torch.Tensor:
    """The column and row of each cell, row by row, with `scale` cells to a token's side."""
    cells = [np.indices([scale * side for side in image.grid], np.int32) for image in images]
    return to_device(np.concatenate([each[::-1].reshape(2, -1).T for each in cells]), device)


def _by_token(x: torch.Tensor, images: Sequence[Pixels], side: int) -> torch.Tensor:
    """From patches row by row to [tokens, side, side, ...]."""
    parts = x.split([len(image.patches) for image in images])
    return torch.cat(
        [
            part.unflatten(0, (image.grid[0], side, -1, side)).transpose(1, 2).flatten(0, 1)
            for part, image in zip(parts, images, strict=True)
        ]
    )


class _Gemma4Block:
    def __init__(self, config: Gemma4TowerConfig, build: Builder) -> None:
        size, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self._head_dim, self._eps = dim, config.rms_norm_eps
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = [_rms_norm(build, f"{each}_layernorm", size, self._eps) for each in places]
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._qkv = [
            _clipped(config, build.at(f"self_attn.{name}_proj"), size, count * dim)
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        ]
        self._qk_norms = [_rms_norm(build, f"self_attn.{n}_norm", dim, self._eps) for n in "qk"]
        self._output = _clipped(config, build.at("self_attn.o_proj"), heads * dim, size)
        self._gate = _clipped(config, build.at("mlp.gate_proj"), size, inner)
        self._up = _clipped(config, build.at("mlp.up_proj"), size, inner)
        self._down = _clipped(config, build.at("mlp.down_proj"), inner, size)

    def __call__(self, x: torch.Tensor, lengths: list[int], rotate: TensorFunction) -> torch.Tensor:
        normed = self._norms[0](x)
        *qk, values = (each(normed).view(len(x), -1, self._head_dim) for each in self._qkv)
        # Each half of a head pairs up within itself. The kernel pairs one half with the other.
        queries, keys = (
            rotate(norm(heads).unflatten(2, (2, 2, -1)).transpose(2, 3).flatten(2))
            for norm, heads in zip(self._qk_norms, qk, strict=True)
        )
        values = functional.rms_norm(values, [self._head_dim], eps=self._eps)
        x += self._norms[1](self._output(attend_within(lengths, queries, keys, values, 1.0)))
        normed = self._norms[2](x)
        gated = functional.gelu(self._gate(normed), approximate="tanh").mul_(self._up(normed))
        return x.add_(self._norms[3](self._down(gated)))


class Gemma4Tower(VisionTower):
    def __init__(self, config: Gemma4Vision, build: Builder) -> None:
        tower, size = config.vision_config, config.vision_config.hidden_size
        self.patches_per_token = tower.pooling_kernel_size**2
        self.attention_width = size * tower.num_hidden_layers
        self._side = tower.pooling_kernel_size
        self._projection = _projection(build, size, tower.rms_norm_eps)
        build = build.at("model.vision_tower")
        embedder = build.at("patch_embedder")
        self._embed = dense(embedder, 3 * tower.patch_size**2, size, "input_proj", bias=False)
        places = tower.position_embedding_size
        self._positions = whole(embedder, "position_embedding_table", 2, places, size)
        theta = tower.rope_parameters.rope_theta if tower.rope_parameters else 100.0
        self._rotary = AxialRotary(build, tower.head_dim, theta)
        self._blocks = [
            _Gemma4Block(tower, build.at(f"encoder.layers.{index}"))
            for index in range(tower.num_hidden_layers)
        ]
        self._standard = None
        if tower.standardize:
            bias = whole(build, "std_bias", size, dummy=DUMMY_BIAS)
            self._standard = bias, whole(build, "std_scale", size, dummy=DUMMY_ONES)

    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        x = self._embed((2 * patches - 1).mT.flatten(1).to(self._positions.dtype))
        coordinates = _coordinates(images, self._side, x.device)
        x += self._positions[0, coordinates[:, 0]] + self._positions[1, coordinates[:, 1]]
        lengths, rotate = [len(image.patches) for image in images], self._rotary.at(coordinates)
        for block in self._blocks:
            x = block(x, lengths, rotate)
        pooled = _by_token(x, images, self._side).float().mean((1, 2)) * x.shape[1] ** 0.5
        if self._standard:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._projection(pooled)


class Gemma4PatchEmbedder(VisionTower):
    """A token is one large patch, projected without any attention."""

    def __init__(self, config: Gemma4UnifiedVision, build: Builder) -> None:
        tower, embedder = config.vision_config, build.at("model.embed_vision")
        self.patches_per_token = tower.pooling_kernel_size**2
        self._side, size = tower.pooling_kernel_size, tower.mm_embed_dim
        self._patch_size = tower.patch_size
        inputs = 3 * self.patches_per_token * tower.patch_size**2
        self._norms = [
            layer_norm(embedder.at(name), width, 1e-5)
            for name, width in (("patch_ln1", inputs), ("patch_ln2", size), ("pos_norm", size))
        ]
        self._embed = dense(embedder, inputs, size, "patch_dense")
        self._positions = whole(embedder, "pos_embedding", tower.mm_posemb_size, 2, size)
        self._projection = _projection(build, size, tower.rms_norm_eps)

    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        squares = patches.to(self._positions.dtype).mT.unflatten(1, (self._patch_size, -1))
        pixels = _by_token(squares, images, self._side).transpose(2, 3).flatten(1)
        x = self._norms[1](self._embed(self._norms[0](pixels)))
        columns, rows = _coordinates(images, 1, x.device).T
        x += self._positions[columns, 0] + self._positions[rows, 1]
        return self._projection(self._norms[2](x))
