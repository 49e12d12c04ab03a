"""Ministral 3, and the text layers of Mistral Small 3.1 and 3.2: Mistral, perhaps with YaRN."""

from __future__ import annotations

from .config import Size
from .mistral import Mistral, MistralConfig


class Ministral3Config(MistralConfig, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    outer_tie_word_embeddings: bool = False  # see `text_fields`

    @property
    def head_may_be_tied(self) -> bool:
        """Beside a vision tower, transformers ties the head by default unless it is stored."""
        return self.outer_tie_word_embeddings


class Ministral3(Mistral):
    Config = Ministral3Config
