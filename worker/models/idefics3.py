"""The decoder of Idefics3 and SmolVLM: Llama, stored under another name."""

from __future__ import annotations

from typing import ClassVar

from ...protocol.errors import StartError
from .llama import Llama, LlamaConfig


class Idefics3Config(LlamaConfig, frozen=True, kw_only=True):
    text_model_type: str | None = None  # see `text_fields`
    outer_tie_word_embeddings: bool = False

    @property
    def head_may_be_tied(self) -> bool:
        return self.outer_tie_word_embeddings

    def validate(self) -> None:
        if self.text_model_type not in (None, "llama"):
            raise StartError(f"a text_config of model_type {self.text_model_type} is not supported")
        super().validate()


class Idefics3(Llama):
    Config = Idefics3Config
    weight_renames: ClassVar[dict[str, str]] = {"model.text_model.": "model."}
