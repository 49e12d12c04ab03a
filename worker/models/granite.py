"""Granite 3: Llama with multipliers on embeddings, attention scores, sublayers and logits."""

from __future__ import annotations

from typing import TypeVar

from .. import layers
from .base import CausalLM
from .llama import LlamaConfig
from .rope_config import Positive, RopeConfig


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    @property
    def attention_rope(self) -> RopeConfig | None:
        return self.rope


GraniteConfigType = TypeVar("GraniteConfigType", bound=GraniteConfig)


class Granite(CausalLM[GraniteConfigType]):
    Config = GraniteConfig

    @property
    def embedding_scale(self) -> float:
        return self.config.embedding_multiplier

    @property
    def logit_scale(self) -> float:
        return 1 / self.config.logits_scaling

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        attention = layers.Attention(
            build.at("self_attn"),
            config.attention_rope,
            bias=config.attention_bias,
            scale=config.attention_multiplier,
        )
        return layers.DecoderLayer(
            build, attention, self.build_mlp(build), residual_scale=config.residual_multiplier
        )

    def build_mlp(self, build: layers.Builder) -> layers.FeedForward:
        config = self.config
        return layers.GatedMLP(build.at("mlp"), config.intermediate_size, bias=config.mlp_bias)
