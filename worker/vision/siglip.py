"""SigLIP, a vision transformer over square tiles, as Idefics3, SmolVLM and Gemma 3 use it."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from ...protocol.vision import Pixels
from ..layers.builder import Builder
from ..loading.loader import DUMMY_BIAS
from .configs import Gemma3Vision, Idefics3Vision, SiglipConfig
from .layers import VisionTower, attend_within, dense, gelu_mlp, layer_norm, whole


class _SiglipLayer:
    def __init__(self, config: SiglipConfig, build: Builder) -> None:
        size, attention = config.hidden_size, build.at("self_attn")
        self._heads = config.num_attention_heads
        self._norms = [
            layer_norm(build.at(f"layer_norm{i}"), size, config.layer_norm_eps) for i in "12"
        ]
        self._qkv = dense(attention, size, size, "q_proj", "k_proj", "v_proj")
        self._output = dense(attention, size, size, "out_proj")
        self._mlp = gelu_mlp(build.at("mlp"), (size, config.intermediate_size, size))

    def __call__(self, x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        queries, keys, values = (
            self._qkv(self._norms[0](x)).view(len(x), 3, self._heads, -1).unbind(1)
        )
        x += self._output(attend_within(lengths, queries, keys, values))
        return x.add_(self._mlp(self._norms[1](x)))


class SiglipTower(VisionTower):
    def __init__(self, config: SiglipConfig, build: Builder, pooling: int) -> None:
        """A token is made of `pooling` by `pooling` patches."""
        size, patch, embeddings = config.hidden_size, config.patch_size, build.at("embeddings")
        self.patches_per_token = pooling**2
        self.attention_width = size * config.num_hidden_layers
        self._side, self._pooling = config.side, pooling
        self._weight = whole(embeddings, "patch_embedding.weight", size, 3, patch, patch).flatten(1)
        self._bias = whole(embeddings, "patch_embedding.bias", size, dummy=DUMMY_BIAS)
        self._positions = whole(embeddings, "position_embedding.weight", config.side**2, size)
        self._layers = [
            _SiglipLayer(config, build.at(f"encoder.layers.{index}"))
            for index in range(config.num_hidden_layers)
        ]
        self._norm = layer_norm(build.at("post_layernorm"), size, config.layer_norm_eps)

    def encode(self, patches: torch.Tensor) -> torch.Tensor:
        """Returns [tokens, the patches of each, hidden]."""
        x = functional.linear(patches.flatten(1).to(self._weight.dtype), self._weight, self._bias)
        x.view(-1, *self._positions.shape).add_(self._positions)
        lengths = [len(self._positions)] * (len(x) // len(self._positions))
        for layer in self._layers:
            x = layer(x, lengths)
        pooling, size = self._pooling, x.shape[1]
        blocks = self._norm(x).view(-1, pooling, self._side // pooling, pooling, size)
        return blocks.transpose(1, 2).reshape(-1, pooling**2, size)


class Idefics3Tower(SiglipTower):
    """A token is the projection of its patches side by side, which is known as pixel shuffle."""

    def __init__(self, config: Idefics3Vision, build: Builder) -> None:
        super().__init__(config.vision_config, build.at("model.vision_model"), config.scale_factor)
        inputs = config.vision_config.hidden_size * self.patches_per_token
        connector = build.at("model.connector.modality_projection")
        self._projection = dense(connector, inputs, build.hidden.size, "proj", bias=False)

    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        return self._projection(self.encode(patches).flatten(1))


class Gemma3Tower(SiglipTower):
    """A token is the projection of its patches' mean."""

    def __init__(self, config: Gemma3Vision, build: Builder) -> None:
        tower, projector = config.vision_config, build.at("multi_modal_projector")
        pooling = tower.side // math.isqrt(config.mm_tokens_per_image)
        super().__init__(tower, build.at("vision_tower"), pooling)
        self._eps, size = tower.layer_norm_eps, tower.hidden_size
        self._gain = whole(projector, "mm_soft_emb_norm.weight", size, dummy=DUMMY_BIAS)
        self._projection = whole(projector, "mm_input_projection_weight", size, build.hidden.size)

    def __call__(self, patches: torch.Tensor, images: Sequence[Pixels]) -> torch.Tensor:
        means = self.encode(patches).float().mean(1)
        normed = functional.rms_norm(means, self._gain.shape, 1 + self._gain.float(), self._eps)
        return normed.to(self._projection.dtype) @ self._projection
