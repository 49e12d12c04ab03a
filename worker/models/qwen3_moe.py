"""Qwen3-MoE and Qwen3-Coder: Qwen3 with softmax-routed experts in place of the MLP."""

from __future__ import annotations

from .. import layers
from .base import CausalLM
from .config import DecoderConfig, Size


class Qwen3MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    num_experts: int = 128
    num_local_experts: int | None = None  # transformers 5's name for the same
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def expert_count(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    def has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0
        return self.expert_count > 0 and sparse and layer not in (self.mlp_only_layers or ())

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def validate(self) -> None:
        super().validate()
        self.check_experts(self.num_experts_per_tok)


class Qwen3Moe(CausalLM[Qwen3MoeConfig]):
    Config = Qwen3MoeConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, mlp = self.config, build.at("mlp")
        attention = layers.Attention(
            build.at("self_attn"), config.rope, bias=config.attention_bias, qk_norm="each_head"
        )
        if not config.has_experts(index):
            return layers.DecoderLayer(
                build, attention, layers.GatedMLP(mlp, config.intermediate_size)
            )
        router = layers.Router(
            mlp,
            "gate",
            config.expert_count,
            config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
        )
        return layers.DecoderLayer(
            build, attention, layers.MoE(mlp, router, config.moe_intermediate_size)
        )
