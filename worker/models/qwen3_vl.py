"""The decoders of Qwen3-VL: Qwen3, dense or with experts. `vision/inputs.py` adds M-RoPE."""

from __future__ import annotations

from typing import ClassVar

from .config import Size
from .qwen3 import Qwen3, Qwen3Config
from .qwen3_moe import Qwen3Moe, Qwen3MoeConfig


class Qwen3VLConfig(Qwen3Config, frozen=True, kw_only=True):
    rope_theta: float = 500_000.0
    outer_tie_word_embeddings: bool = False  # see `text_fields`

    @property
    def head_may_be_tied(self) -> bool:
        return self.outer_tie_word_embeddings


class Qwen3VL(Qwen3):
    Config = Qwen3VLConfig


class Qwen3VLMoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    rope_theta: float = 500_000.0
    num_key_value_heads: Size | None = 16
    num_experts: int = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    norm_topk_prob: bool = True

    may_transpose_experts: ClassVar[bool] = True


class Qwen3VLMoe(Qwen3Moe):
    Config = Qwen3VLMoeConfig
