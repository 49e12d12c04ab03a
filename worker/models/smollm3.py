"""SmolLM3: Llama in which every fourth layer has no rotary embeddings (NoPE)."""

from __future__ import annotations

from typing import Any

from .. import layers
from .base import CausalLM
from .config import LayerTypes, Size
from .llama import LlamaConfig


class SmolLM3Config(LlamaConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 4
    rope_theta: float = 2_000_000.0
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[int, ...] | None = None  # despite the name, 1 marks a layer with rope
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: LayerTypes | None = None

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0

    def window(self, layer: int) -> int | None:
        slides = not self.has_rope(layer)
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None

    def summary(self) -> dict[str, Any]:
        with_rope = [*map(self.has_rope, range(self.num_hidden_layers))]
        return super().summary() | {"no_rope_layers": with_rope}

    def validate(self) -> None:
        self.check_per_layer("no_rope_layers", "layer_types")
        super().validate()


class SmolLM3(CausalLM[SmolLM3Config]):
    Config = SmolLM3Config

    def build_layer(self, build: layers.Builder, index: int) -> layers.DecoderLayer:
        config = self.config
        rope = config.rope if config.has_rope(index) else None
        return layers.DecoderLayer(
            build,
            layers.Attention(build.at("self_attn"), rope, bias=config.attention_bias),
            layers.GatedMLP(build.at("mlp"), config.intermediate_size, bias=config.mlp_bias),
        )
