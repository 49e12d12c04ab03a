"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, partial rotary and LongRoPE."""

from __future__ import annotations

from typing import Any, ClassVar

from .. import layers
from .base import CausalLM
from .config import DecoderConfig, Size
from .rope_config import RopeConfig


class Phi3Config(DecoderConfig, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5
    original_max_position_embeddings: Size | None = 4096
    sliding_window: Size | None = None

    has_partial_rotary: ClassVar[bool] = True

    def parse_rope(self, stated: dict[str, Any]) -> RopeConfig:
        if stated.get("rope_type", stated.get("type")) in ("su", "yarn"):  # LongRoPE's early names
            stated = stated | {"rope_type": "longrope"}
        return super().parse_rope(stated)

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Phi3(CausalLM[Phi3Config]):
    Config = Phi3Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), config.rope, fused_as="qkv_proj"),
            layers.GatedMLP(build.at("mlp"), config.intermediate_size, fused_as="gate_up_proj"),
        )
