"""MiniMax-M2: sigmoid-routed experts, a QK norm across all heads, and half rotary."""

from __future__ import annotations

from typing import Any, ClassVar

from .. import layers
from .base import CausalLM
from .config import Size
from .mixtral import EXPERT_NAMES, Mixtral, MixtralConfig
from .rope_config import RopeConfig


class MiniMaxM2Config(MixtralConfig, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-6
    rope_theta: float = 5_000_000.0
    rotary_dim: Size | None = None  # the published checkpoints' way to give partial rotary
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8

    has_partial_rotary: ClassVar[bool] = True

    def parse_rope(self, stated: dict[str, Any]) -> RopeConfig:
        if self.rotary_dim and not self.partial_rotary_factor:
            stated = {"partial_rotary_factor": self.rotary_dim / self.head_size(0)} | stated
        return super().parse_rope(stated)

    def window(self, layer: int) -> int | None:
        return None


class MiniMaxM2(CausalLM[MiniMaxM2Config]):
    Config = MiniMaxM2Config
    weight_renames = Mixtral.weight_renames

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, moe = self.config, build.at("block_sparse_moe")
        router = layers.Router(
            moe,
            "gate",
            config.expert_count,
            config.num_experts_per_tok,
            selection_bias="e_score_correction_bias",
        )
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), config.rope, qk_norm="all_heads"),
            layers.MoE(moe, router, config.intermediate_size, names=EXPERT_NAMES),
        )
