"""Granite 4, in the sizes that have only attention layers and no experts."""

from __future__ import annotations

from ...protocol.errors import StartError
from .. import layers
from .config import Size
from .granite import Granite, GraniteConfig
from .rope_config import RopeConfig


class GraniteMoeHybridConfig(GraniteConfig, frozen=True, kw_only=True):
    shared_intermediate_size: Size = 1024
    num_local_experts: int | None = 8
    position_embedding_type: str | None = None
    layer_types: tuple[str, ...] | None = None  # None means Mamba in every layer

    @property
    def attention_rope(self) -> RopeConfig | None:
        return self.rope if self.position_embedding_type == "rope" else None

    def validate(self) -> None:
        super().validate()
        if set(self.layer_types or ["mamba"]) - {"attention", "full_attention"}:
            raise StartError("Granite's Mamba layers are not supported: see layer_types")
        if self.num_local_experts:
            raise StartError("Granite's experts are not supported: num_local_experts must be 0")


class GraniteMoeHybrid(Granite[GraniteMoeHybridConfig]):
    Config = GraniteMoeHybridConfig

    def build_mlp(self, build: layers.Builder) -> layers.GatedMLP:
        return layers.GatedMLP(
            build.at("shared_mlp"),
            self.config.shared_intermediate_size,
            fused_as="input_linear",
            down="output_linear",
        )
