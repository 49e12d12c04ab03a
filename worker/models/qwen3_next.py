"""Qwen3-Next: Qwen3.5's MoE, with another order of projections, and perhaps some dense layers."""

from __future__ import annotations

from .config import Size
from .qwen3_5 import Qwen3_5, Qwen3_5MoeConfig


class Qwen3NextConfig(Qwen3_5MoeConfig, frozen=True, kw_only=True):
    num_experts: int = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    mtp_num_hidden_layers: int = 1  # its config.json doesn't say
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def renormalizes(self) -> bool:
        return self.norm_topk_prob

    def has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and sparse and layer not in (self.mlp_only_layers or ())


class Qwen3Next(Qwen3_5):
    Config = Qwen3NextConfig
    interleaves_projections = True
