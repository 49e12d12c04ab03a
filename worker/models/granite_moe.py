"""Granite 3 MoE: Granite with softmax-routed experts in place of the MLP."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import Size
from .granite import Granite, GraniteConfig


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    @property
    def expert_count(self) -> int:
        return self.num_local_experts

    def validate(self) -> None:
        super().validate()
        self.check_experts(self.num_experts_per_tok)


class GraniteMoe(Granite[GraniteMoeConfig]):
    Config = GraniteMoeConfig
    weight_renames = CausalLM.weight_renames | {
        "moe.input_linear.weight": "moe.experts.gate_up_proj",
        "moe.output_linear.weight": "moe.experts.down_proj",
        "moe.router.layer.": "moe.router.",
    }

    def build_mlp(self, build: layers.Builder) -> layers.FeedForward:
        config, moe = self.config, build.at("block_sparse_moe")
        router = layers.Router(moe, "router", config.expert_count, config.num_experts_per_tok)
        return layers.MoE(moe, router, config.intermediate_size)
