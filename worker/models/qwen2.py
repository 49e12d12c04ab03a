"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import DecoderConfig, LayerTypes, Size


class Qwen2Config(DecoderConfig, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the layers below this one have full attention
    layer_types: LayerTypes | None = None

    def window(self, layer: int) -> int | None:
        slides = layer >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None

    def validate(self) -> None:
        self.check_per_layer("layer_types")
        super().validate()


class Qwen2(CausalLM[Qwen2Config]):
    Config = Qwen2Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), self.config.rope, bias=True, output_bias=False),
            layers.GatedMLP(build.at("mlp"), self.config.intermediate_size),
        )
