"""Llama 2 and 3, and the many models with the same blocks, such as SmolLM2."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(CausalLM[LlamaConfig]):
    Config = LlamaConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), config.rope, bias=config.attention_bias),
            layers.GatedMLP(build.at("mlp"), config.intermediate_size, bias=config.mlp_bias),
        )
