"""GLM-4.5 to 4.7: sigmoid-routed experts in groups, a shared expert, and half rotary."""

from __future__ import annotations

from typing import ClassVar

from ...protocol.errors import StartError
from .. import layers
from .base import CausalLM
from .config import DecoderConfig, Size


class Glm4MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: int = 1  # the layers below this one have a dense MLP
    n_routed_experts: Size = 128
    n_shared_experts: Size = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 1408
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: int = 0

    has_partial_rotary: ClassVar[bool] = True

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    @property
    def mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    def validate(self) -> None:
        super().validate()
        size, uneven = divmod(self.n_routed_experts, self.n_group)
        choosable = size * min(self.topk_group, self.n_group)
        if uneven or size < 2 or choosable < self.num_experts_per_tok:
            raise StartError("n_group and topk_group don't fit the experts and num_experts_per_tok")


class Glm4Moe(CausalLM[Glm4MoeConfig]):
    Config = Glm4MoeConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, mlp = self.config, build.at("mlp")
        attention = layers.Attention(
            build.at("self_attn"),
            config.rope,
            bias=config.attention_bias,
            output_bias=False,
            qk_norm="each_head" if config.use_qk_norm else None,
        )
        if index < config.first_k_dense_replace:
            return layers.DecoderLayer(
                build, attention, layers.GatedMLP(mlp, config.intermediate_size)
            )
        router = layers.Router(
            mlp,
            "gate",
            config.n_routed_experts,
            config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            selection_bias="gate.e_score_correction_bias",
            groups=config.n_group,
            kept_groups=min(config.topk_group, config.n_group),
            scale=config.routed_scaling_factor,
        )
        size = config.moe_intermediate_size
        shared = layers.GatedMLP(mlp.at("shared_experts"), size * config.n_shared_experts)
        return layers.DecoderLayer(build, attention, layers.MoE(mlp, router, size, shared=shared))

    def build_mtp_head(self, build: layers.Builder) -> layers.DraftHead:
        build = build.layer(f"model.layers.{(index := self.config.num_hidden_layers)}")
        for copy in ("embed_tokens", "shared_head.head"):  # of the model's own
            build.parts.weights.skip(f"{build.prefix}{copy}.weight")
        names = layers.MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return layers.MtpHead(build, names, self.build_layer(build, index), self)
