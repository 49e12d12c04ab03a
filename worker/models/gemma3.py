"""Gemma 3: five window layers to a full one, each kind with its own rope, and QK norm."""

from __future__ import annotations

from typing import Any, ClassVar

from ...protocol.errors import StartError
from .. import layers
from .config import Size
from .gemma2 import Gemma, GemmaConfig
from .rope_config import Positive, RopeConfig


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    sliding_window_pattern: Size = 6
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: None = None  # transformers would ignore one, and vLLM wouldn't
    use_bidirectional_attention: bool | None = False

    norm_offset: ClassVar[float] = 1.0
    overflows_float16: ClassVar[bool] = True

    @property
    def rope(self) -> RopeConfig:
        """That of the full layers. Only they are scaled."""
        return self.parse_rope(self._stated("full_attention") | (self.rope_scaling or {}))

    @property
    def context(self) -> int:
        return self.max_position_embeddings  # it has the scaling factor in it already

    def layer_rope(self, layer: int) -> RopeConfig:
        if not self.slides(layer):
            return self.rope
        return self.parse_rope(
            {"rope_theta": self.rope_local_base_freq} | self._stated("sliding_attention")
        )

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return True

    def validate(self) -> None:
        self.check_rope_by_layer_type()
        super().validate()
        if self.use_bidirectional_attention:
            raise StartError("use_bidirectional_attention is for embeddings, and is not supported")

    def _stated(self, layer_type: str) -> dict[str, Any]:
        return (self.rope_parameters or {}).get(layer_type) or {}


class Gemma3(Gemma[Gemma3Config]):
    Config = Gemma3Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        attention = layers.Attention(
            build.at("self_attn"),
            config.layer_rope(index),
            bias=config.attention_bias,
            qk_norm="each_head",
            scale=config.query_pre_attn_scalar**-0.5,
        )
        mlp = layers.GatedMLP(build.at("mlp"), config.intermediate_size)
        return layers.PostNormLayer(build, attention, mlp)
