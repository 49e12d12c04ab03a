"""The tower of Qwen3-VL and Qwen3.5: a vision transformer over a whole image, at its own size."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from ...protocol.vision import Pixels
from ..layers.builder import Axis, Builder
from ..layers.linear import Linear
from ..loading.loader import DUMMY_BIAS
from ..transfer import to_device
from .configs import Qwen3Vision, QwenTowerConfig
from .layers import (
    AxialRotary,
    TensorFunction,
    VisionTower,
    attend_within,
    dense,
    gelu_mlp,
    layer_norm,
    whole,
)

_EPS = 1e-6


class _QwenBlock:
    def __init__(self, config: QwenTowerConfig, build: Builder) -> None:
        size, attention = config.hidden_size, build.at("attn")
        self._heads = config.num_heads
        self._norms = [layer_norm(build.at(f"norm{i}"), size, _EPS) for i in "12"]
        outputs = [("qkv", Axis.whole(3 * size))]
        qkv = Linear(attention, outputs, Axis.whole(size), bias=True, is_sensitive=True)
        assert qkv.weights.bias is not None
        # Two GEMMs, since the rotary kernel wants queries and keys without values between them.
        weights, biases = qkv.weights.weight.split(2 * size), qkv.weights.bias.split(2 * size)
        self._projections = list(zip(weights, biases, strict=True))
        self._output = dense(attention, size, size, "proj")
        self._mlp = gelu_mlp(build.at("mlp"), (size, config.intermediate_size, size), "linear_fc")

    def __call__(self, x: torch.Tensor, lengths: list[int], rotate: TensorFunction) -> torch.Tensor:
        normed, head_dim = self._norms[0](x), x.shape[1] // self._heads
        qk, values = (
            functional.linear(normed, *each).view(len(x), -1, head_dim)
            for each in self._projections
        )
        queries, keys = rotate(qk).chunk(2, dim=1)
        x += self._output(attend_within(lengths, queries, keys, values))
        return x.add_(self._mlp(self._norms[1](x)))


def _merger(config: QwenTowerConfig, build: Builder, norms_merged: bool) -> TensorFunction:
    """Makes a token of adjacent patches. Its norm is over each patch, or over them together."""
    merged = config.hidden_size * config.spatial_merge_size**2
    size = merged if norms_merged else config.hidden_size
    norm = layer_norm(build.at("norm"), size, _EPS)
    mlp = gelu_mlp(build, (merged, merged, build.hidden.size), "linear_fc", approximate="none")
    return lambda x: mlp(norm(x.view(-1, size)).view(-1, merged))


class QwenTower(VisionTower):
    """Patches come token by token, so that those which are merged lie together."""

    def __init__(self, config: Qwen3Vision, build: Builder) -> None:
        tower, build = config.vision_config, build.at("model.visual")
        size, patch, frames = tower.hidden_size, tower.patch_size, tower.temporal_patch_size
        self.patches_per_token = tower.spatial_merge_size**2
        self.attention_width, self.deepstack = size * tower.depth, len(config.deepstack_layers)
        self.mrope_section = config.default_mrope_section
        self._merge, self._frames = tower.spatial_merge_size, frames
        self._weight = whole(build, "patch_embed.proj.weight", size, 3, frames, patch, patch)
        self._bias = whole(build, "patch_embed.proj.bias", size, dummy=DUMMY_BIAS)
        self._positions = whole(build, "pos_embed.weight", tower.num_position_embeddings, size)
        theta = tower.rope_parameters.rope_theta if tower.rope_parameters else 10_000.0
        self._rotary = AxialRotary(build, size // tower.num_heads, theta)
        self._blocks = [_QwenBlock(tower, build.at(f"blocks.{i}")) for i in range(tower.depth)]
        self._merger = _merger(tower, build.at("merger"), False)
        self._deepstack = {
            layer: _merger(tower, build.at(f"deepstack_merger_list.{index}"), True)
            for index, layer in enumerate(config.deepstack_layers)
        }

    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        # A still image is a video of equal frames.
        frames = patches.to(self._weight.dtype)[:, :, None].expand(-1, -1, self._frames, -1)
        x = functional.linear(frames.flatten(1), self._weight.flatten(1), self._bias)
        lengths = [len(image.patches) for image in images]
        places = [self._coordinates(*image.grid) for image in images]
        coordinates = to_device(np.concatenate(places), x.device)
        for part, image in zip(x.split(lengths), images, strict=True):
            part += self._position_embeddings(*image.grid).to(x.dtype)
        rotate, deepstack = self._rotary.at(coordinates), []
        for index, block in enumerate(self._blocks):
            x = block(x, lengths, rotate)
            if index in self._deepstack:
                deepstack.append(self._deepstack[index](x))
        return torch.cat([self._merger(x), *deepstack], 1)

    def _coordinates(self, rows: int, columns: int) -> np.ndarray:
        """Each patch's row and column."""
        row, column, down, right = np.indices((rows, columns, self._merge, self._merge), np.int32)
        return np.stack([row * self._merge + down, column * self._merge + right], -1).reshape(-1, 2)

    def _position_embeddings(self, rows: int, columns: int) -> torch.Tensor:
        """The learned square of embeddings, stretched over the image."""
        side, merge = math.isqrt(len(self._positions)), self._merge
        square = self._positions.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = (rows * merge, columns * merge)
        stretched: torch.Tensor = functional.interpolate(
            square, size, mode="bilinear", align_corners=True
        )
        blocks = stretched[0].permute(1, 2, 0).reshape(rows, merge, columns, merge, -1)
        return blocks.transpose(1, 2).flatten(0, 3)
