"""Mixtral: Mistral with softmax-routed experts in place of the MLP."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import Size
from .mistral import MistralConfig

EXPERT_NAMES = ("w1", "w3", "w2")  # gate, up and down


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    @property
    def expert_count(self) -> int:
        return self.num_local_experts

    def validate(self) -> None:
        super().validate()
        self.check_experts(self.num_experts_per_tok)


class Mixtral(CausalLM[MixtralConfig]):
    Config = MixtralConfig
    weight_renames = CausalLM.weight_renames | {".mlp.": ".block_sparse_moe."}

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, moe = self.config, build.at("block_sparse_moe")
        router = layers.Router(moe, "gate", config.expert_count, config.num_experts_per_tok)
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), config.rope),
            layers.MoE(moe, router, config.intermediate_size, names=EXPERT_NAMES),
        )
