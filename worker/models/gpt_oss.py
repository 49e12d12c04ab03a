"""gpt-oss: a short window in every other layer, attention sinks, and experts in MXFP4."""

from __future__ import annotations

from typing import Any

from ...protocol.errors import StartError
from ...protocol.settings import Settings
from .. import layers
from .base import CausalLM
from .config import DecoderConfig, LayerTypes, Size
from .rope_config import Positive, RopeConfig

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_MXFP4_BLOCK = 32


class GptOssConfig(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150_000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: Positive = 7.0

    @property
    def scheme(self) -> None:
        """Its MXFP4 experts have a layout and kernels of their own."""

    @property
    def expert_count(self) -> int:
        return self.num_local_experts

    def parse_rope(self, stated: dict[str, Any]) -> RopeConfig:
        return super().parse_rope(stated or _DEFAULT_ROPE)

    def window(self, layer: int) -> int | None:
        slides = (
            self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        )
        return self.sliding_window if slides else None

    def validate(self) -> None:
        self.check_per_layer("layer_types")
        super().validate()
        self.check_experts(self.num_experts_per_tok)
        if (method := (self.quantization_config or {}).get("quant_method", "mxfp4")) != "mxfp4":
            raise StartError(f"quantisation ({method}) is not supported for gpt-oss; mxfp4 is")
        if self.quantization_config and (self.hidden_size | self.intermediate_size) % _MXFP4_BLOCK:
            raise StartError(f"MXFP4 needs sizes that are multiples of {_MXFP4_BLOCK}")

    def check_serving(self, settings: Settings) -> None:
        if settings.quantization == "fp8":
            raise StartError("--quantization fp8 is not supported for gpt-oss")
        super().check_serving(settings)
        blocks, ranks = self.intermediate_size // _MXFP4_BLOCK, settings.tensor_parallel_size
        if self.quantization_config and ranks > blocks and not settings.enable_expert_parallel:
            raise StartError(f"--tensor-parallel-size {ranks} would cut an MXFP4 block")

    def summary(self) -> dict[str, Any]:
        return super().summary() | {
            "quantization_config": "mxfp4" if self.quantization_config else None
        }


class GptOss(CausalLM[GptOssConfig]):
    Config = GptOssConfig

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, mlp = self.config, build.at("mlp")
        attention = layers.Attention(
            build.at("self_attn"), config.rope, bias=config.attention_bias, sinks=True
        )
        router = layers.Router(
            mlp, "router", config.expert_count, config.num_experts_per_tok, bias=True
        )
        is_mxfp4 = bool(config.quantization_config)
        moe = layers.ClampedMoE(
            mlp, router, config.intermediate_size, config.swiglu_limit, is_mxfp4
        )
        return layers.DecoderLayer(build, attention, moe)
