"""Ministral 3, and the text layers of Mistral Small 3.1 and 3.2: Mistral, perhaps with YaRN."""

from __future__ import annotations

from ...protocol.errors import StartError
from .config import Size
from .mistral import Mistral, MistralConfig


class Ministral3Config(MistralConfig, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    outer_tie_word_embeddings: bool = False  # see `text_fields`
    text_model_type: str | None = None

    @property
    def head_may_be_tied(self) -> bool:
        """Beside a vision tower, transformers ties the head by default unless it is stored."""
        return self.outer_tie_word_embeddings

    def validate(self) -> None:
        # Mistral Small 4 has this architecture's name too, around latent attention and experts.
        if self.text_model_type not in (None, "mistral", "ministral", "ministral3"):
            raise StartError(f"a text_config of model_type {self.text_model_type} is not supported")
        super().validate()


class Ministral3(Mistral):
    Config = Ministral3Config
