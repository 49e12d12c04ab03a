"""Gemma 4: wider heads in the full layers; experts beside the MLP; or in the small models, shared
KV and per-layer embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import msgspec

from ...protocol.errors import StartError
from .. import layers
from .config import Size
from .gemma2 import Gemma, GemmaConfig
from .rope_config import RopeConfig

if TYPE_CHECKING:
    from torch import Tensor

    from ..forward_batch import ForwardBatch

_DEFAULT_ROPE: dict[str, Any] = {
    "sliding_attention": {},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class LayerSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262_144
    num_hidden_layers: Size = 30
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 512
    sliding_window_pattern: Size = 6
    use_bidirectional_attention: Literal["vision"] | None = None  # among an image's tokens only
    # The full layers' sizes. transformers 5.17 writes them as `per_layer_config` instead.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerSizes] | None = None
    attention_k_eq_v: bool = False  # in full layers, keys and values come from one projection
    num_kv_shared_layers: int = 0  # the last so many layers read earlier layers' KV
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: int = 256
    vocab_size_per_layer_input: int = 262_144
    pad_token_id: int | None = 0  # an image's tokens have its per-layer embeddings
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    has_partial_rotary: ClassVar[bool] = True

    @property
    def expert_count(self) -> int:
        return (self.num_experts or 0) if self.enable_moe_block else 0

    @property
    def rope(self) -> RopeConfig:
        return self.layer_rope(self.num_hidden_layers - 1)

    def layer_rope(self, layer: int) -> RopeConfig:
        kind = "sliding_attention" if self.slides(layer) else "full_attention"
        return self.parse_rope((self.rope_parameters or _DEFAULT_ROPE).get(kind) or {})

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return self.use_bidirectional_attention == "vision" and self.slides(layer)

    def head_size(self, layer: int) -> int:
        return self._sizes(layer).head_dim or super().head_size(layer)

    def num_kv_heads(self, layer: int) -> int:
        return self._sizes(layer).num_key_value_heads or super().num_kv_heads(layer)

    def kv_owner(self, layer: int) -> int | None:
        """The layer whose KV this one reads, if not its own: the last of its kind that has any."""
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if layer in owners:
            return None
        return max((each for each in owners if self.slides(each) == self.slides(layer)), default=-1)

    def validate(self) -> None:
        self.check_rope_by_layer_type()
        super().validate()
        if self.rope_scaling:
            raise StartError("Gemma 4 takes rope_parameters for each layer type, not rope_scaling")
        if -1 in map(self.kv_owner, range(self.num_hidden_layers)):
            raise StartError("num_kv_shared_layers leaves a kind of layer with no KV to share")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise StartError("vocab_size_per_layer_input must equal vocab_size")
        if self.enable_moe_block and None in (
            self.num_experts,
            self.top_k_experts,
            self.moe_intermediate_size,
        ):
            raise StartError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        self.check_experts(self.top_k_experts or 0)

    def _sizes(self, layer: int) -> LayerSizes:
        if self.per_layer_config is not None:
            stated = (
                sizes
                for key, sizes in self.per_layer_config.items()
                if key.lstrip("0") == str(layer).lstrip("0")
            )
            return next(stated, LayerSizes())
        if self.slides(layer):
            return LayerSizes()
        return LayerSizes(
            self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
        )


class Gemma4(Gemma[Gemma4Config]):
    Config: ClassVar[type[Gemma4Config]] = Gemma4Config

    def __init__(self, config: Gemma4Config, build: layers.Builder) -> None:
        super().__init__(config, build)
        size = config.hidden_size_per_layer_input
        self._per_layer = layers.PerLayerEmbedding(build.at("model"), size) if size else None

    def embed(self, batch: ForwardBatch) -> Tensor:
        embedded = super().embed(batch)
        if self._per_layer:
            token_ids = batch.token_ids
            if batch.images:
                token_ids = token_ids.masked_fill(
                    batch.images.is_image, self.config.pad_token_id or 0
                )
            batch.layer_inputs = self._per_layer(embedded, token_ids, batch)
        return embedded

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config, owner = self.config, self.config.kv_owner(index)
        attention = layers.Attention(
            build.at("self_attn"),
            config.layer_rope(index),
            bias=config.attention_bias,
            qk_norm="each_head",
            v_norm=True,
            scale=1.0,
            value_proj="k_proj"
            if config.attention_k_eq_v and not config.slides(index)
            else "v_proj",
            kv_from=None
            if owner is None
            else cast("layers.Attention", self.layers[owner].attention),
        )
        if owner is not None:  # published checkpoints store these, though nothing uses them
            for name in ("k_proj", "v_proj", "k_norm"):
                build.parts.weights.skip(f"{build.prefix}self_attn.{name}.weight")
        width = 2 if config.use_double_wide_mlp and owner is not None else 1
        mlp, moe = layers.GatedMLP(build.at("mlp"), width * config.intermediate_size), None
        if config.expert_count and config.top_k_experts and config.moe_intermediate_size:
            router = layers.Router(
                build.at("router"),
                "proj",
                config.expert_count,
                config.top_k_experts,
                expert_scales="per_expert_scale",
            )
            moe = layers.MoE(build, router, config.moe_intermediate_size)
        return layers.Gemma4Layer(build, attention, mlp, moe, config.hidden_size_per_layer_input)


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    max_position_embeddings: Size = 262_144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: Literal[0] = 0

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return self.use_bidirectional_attention == "vision"


class Gemma4Unified(Gemma4):
    Config = Gemma4UnifiedConfig
