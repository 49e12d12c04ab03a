"""Qwen3.5, dense and MoE: three gated delta layers to one of gated attention."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...protocol.errors import StartError
from ...protocol.settings import Settings
from .. import layers
from .base import CausalLM
from .config import DecoderConfig, Size


class Qwen3_5Config(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: Literal["silu"] = "silu"
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    mtp_num_hidden_layers: int = 0
    outer_tie_word_embeddings: bool = False  # see `text_fields`

    has_partial_rotary: ClassVar[bool] = True
    norm_offset: ClassVar[float] = 1.0

    @property
    def head_may_be_tied(self) -> bool:
        return self.outer_tie_word_embeddings

    @property
    def mtp_layers(self) -> int:
        return self.mtp_num_hidden_layers

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval > 0

    def validate(self) -> None:
        self.check_per_layer("layer_types")
        super().validate()
        if not self.attn_output_gate:
            raise StartError("attn_output_gate: false is not supported")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise StartError("linear_num_key_heads must divide linear_num_value_heads")
        if all(map(self.is_recurrent, range(self.num_hidden_layers))):
            raise StartError("a model without any full_attention layer is not supported")

    def check_serving(self, settings: Settings) -> None:
        super().check_serving(settings)
        if (heads := self.linear_num_key_heads) % (ranks := settings.tensor_parallel_size):
            raise StartError(
                f"--tensor-parallel-size {ranks} doesn't divide the {heads} linear_num_key_heads"
            )

    def summary(self) -> dict[str, Any]:
        fields = super().summary()
        del fields["full_attention_interval"], fields["output_gate_type"]
        return fields | {"layer_types": [*map(self.is_recurrent, range(self.num_hidden_layers))]}


class Qwen3_5MoeConfig(Qwen3_5Config, frozen=True, kw_only=True):
    intermediate_size: Size = 5632  # only Qwen3-Next can have dense layers
    num_key_value_heads: Size | None = 2
    num_experts: int = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    @property
    def expert_count(self) -> int:
        return self.num_experts

    @property
    def renormalizes(self) -> bool:
        return True

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0

    def validate(self) -> None:
        super().validate()
        self.check_experts(self.num_experts_per_tok)


class Qwen3_5(CausalLM[Qwen3_5Config]):
    Config: ClassVar[type[DecoderConfig]] = Qwen3_5Config
    interleaves_projections: ClassVar[bool] = False

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        if not config.is_recurrent(index):
            return self.build_attention_layer(build, index)
        delta_net = layers.GatedDeltaNet(
            build.at("linear_attn"),
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
            interleaved=self.interleaves_projections,
        )
        return layers.DecoderLayer(build, delta_net, self._build_mlp(build.at("mlp"), index))

    def build_attention_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        attention = layers.Attention(
            build.at("self_attn"),
            self.config.rope,
            bias=self.config.attention_bias,
            qk_norm="each_head",
            gated=True,
        )
        return layers.DecoderLayer(build, attention, self._build_mlp(build.at("mlp"), index))

    def build_mtp_head(self, build: layers.Builder) -> layers.DraftHead:
        layer = self.build_attention_layer(build.layer("mtp.layers.0"), 0)
        names = layers.MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        return layers.MtpHead(build.at("mtp"), names, layer, self)

    def _build_mlp(self, build: layers.Builder, index: int) -> layers.FeedForward:
        config = self.config
        if not (isinstance(config, Qwen3_5MoeConfig) and config.has_experts(index)):
            return layers.GatedMLP(build, config.intermediate_size)
        router = layers.Router(
            build,
            "gate",
            config.num_experts,
            config.num_experts_per_tok,
            renormalize=config.renormalizes,
            shared_gate="shared_expert_gate",
        )
        sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size
        return layers.SharedExpertMoE(build, router, *sizes)


class Qwen3_5Moe(Qwen3_5):
    Config = Qwen3_5MoeConfig
