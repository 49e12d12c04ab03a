"""Gemma 2: windows in every other layer, soft caps, GeGLU, and norms around each sublayer."""

from __future__ import annotations

import math
from typing import Any, ClassVar, TypeVar

from ...protocol.errors import StartError
from .. import layers
from .base import CausalLM
from .config import DecoderConfig, LayerTypes, Size
from .rope_config import Positive


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    """What all generations share. Published configs omit many fields that have their default."""

    vocab_size: Size = 256_000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    hidden_activation: str | None = None
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: Positive | None = None
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 2  # each so many layers, the last has full attention
    layer_types: LayerTypes | None = None

    @property
    def activation(self) -> str:
        return self.hidden_activation or "gelu_pytorch_tanh"

    @property
    def logit_soft_cap(self) -> float | None:
        return self.final_logit_softcapping

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return (layer + 1) % self.sliding_window_pattern != 0

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    def validate(self) -> None:
        self.check_per_layer("layer_types")
        super().validate()

    def check_rope_by_layer_type(self) -> None:
        for name, stated in (self.rope_parameters or {}).items():
            if name not in ("full_attention", "sliding_attention") or not isinstance(
                stated or {}, dict
            ):
                raise StartError("rope_parameters must have an object for each layer type")

    def summary(self) -> dict[str, Any]:
        return super().summary() | dict.fromkeys(
            ["hidden_act", "hidden_activation"], self.activation
        )


GemmaConfigType = TypeVar("GemmaConfigType", bound=GemmaConfig)


class Gemma(CausalLM[GemmaConfigType]):
    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.config.hidden_size)


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    norm_offset: ClassVar[float] = 1.0


class Gemma2(Gemma[Gemma2Config]):
    Config = Gemma2Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        attention = layers.Attention(
            build.at("self_attn"),
            config.rope,
            bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping,
        )
        mlp = layers.GatedMLP(build.at("mlp"), config.intermediate_size)
        return layers.PostNormLayer(build, attention, mlp)
