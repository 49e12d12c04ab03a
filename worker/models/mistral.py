"""Mistral: Llama without biases, and with a sliding window in all, some or no layers."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import DecoderConfig, LayerTypes, Size


class MistralConfig(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None  # Ministral 8B has them, under either architecture

    def window(self, layer: int) -> int | None:
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def validate(self) -> None:
        self.check_per_layer("layer_types")
        super().validate()


class Mistral(CausalLM[MistralConfig]):
    Config = MistralConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), self.config.rope),
            layers.GatedMLP(build.at("mlp"), self.config.intermediate_size),
        )
