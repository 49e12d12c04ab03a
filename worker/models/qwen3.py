"""Qwen3: Llama with an RMS norm on each head's queries and keys."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import Size
from .qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


class Qwen3(CausalLM[Qwen3Config]):
    Config = Qwen3Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        attention = layers.Attention(
            build.at("self_attn"), config.rope, bias=config.attention_bias, qk_norm="each_head"
        )
        mlp = layers.GatedMLP(build.at("mlp"), config.intermediate_size)
        return layers.DecoderLayer(build, attention, mlp)
