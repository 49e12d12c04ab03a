"""Mistral: Llama without biases, and with an optional sliding window in every layer."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import DecoderConfig, Size


class MistralConfig(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Mistral(CausalLM[MistralConfig]):
    Config = MistralConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), self.config.rope),
            layers.GatedMLP(build.at("mlp"), self.config.intermediate_size),
        )
