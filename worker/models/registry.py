"""The supported architectures, by their names in config.json."""

import pkgutil
import re
from typing import Any

import msgspec

from ...protocol.errors import StartError
from .base import CausalLM
from .config import DecoderConfig

ARCHITECTURES = {
    "Gemma2ForCausalLM": "gemma2:Gemma2",
    "Gemma3ForCausalLM": "gemma3:Gemma3",
    "Gemma3ForConditionalGeneration": "gemma3:Gemma3",
    "Gemma4ForCausalLM": "gemma4:Gemma4",
    "Gemma4ForConditionalGeneration": "gemma4:Gemma4",
    "Gemma4UnifiedForConditionalGeneration": "gemma4:Gemma4Unified",
    "Glm4MoeForCausalLM": "glm4_moe:Glm4Moe",
    "GptOssForCausalLM": "gpt_oss:GptOss",
    "GraniteForCausalLM": "granite:Granite",
    "GraniteMoeForCausalLM": "granite_moe:GraniteMoe",
    "GraniteMoeHybridForCausalLM": "granite_moe_hybrid:GraniteMoeHybrid",
    "Idefics3ForConditionalGeneration": "idefics3:Idefics3",
    "LlamaForCausalLM": "llama:Llama",
    "MiniMaxM2ForCausalLM": "minimax_m2:MiniMaxM2",
    "Ministral3ForCausalLM": "ministral3:Ministral3",
    "MinistralForCausalLM": "mistral:Mistral",
    "Mistral3ForConditionalGeneration": "ministral3:Ministral3",
    "MistralForCausalLM": "mistral:Mistral",
    "MixtralForCausalLM": "mixtral:Mixtral",
    "Phi3ForCausalLM": "phi3:Phi3",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3Moe",
    "Qwen3NextForCausalLM": "qwen3_next:Qwen3Next",
    "Qwen3VLForConditionalGeneration": "qwen3_vl:Qwen3VL",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl:Qwen3VLMoe",
    "Qwen3_5ForCausalLM": "qwen3_5:Qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5:Qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5:Qwen3_5Moe",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5:Qwen3_5Moe",
    "SmolLM3ForCausalLM": "smollm3:SmolLM3",
}
_WITHOUT_LM_HEAD = re.compile(r"(\w+?)(Text)?(Model|ForSequenceClassification)")
_ENCODER_ONLY = re.compile(r"bert|MPNet|Electra|T5Encoder|^(New|Gte)(Model|For)", re.IGNORECASE)


def architecture_of(fields: dict[str, Any]) -> str:
    """`fields` are those of config.json, here and below."""
    names = fields.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "(none named)"


def served_as(architecture: str) -> str:
    """A decoder's base model and its classifier are served by the class of its LM."""
    if stem := _WITHOUT_LM_HEAD.fullmatch(architecture):
        names = (stem[1] + ending for ending in ("ForCausalLM", "ForConditionalGeneration"))
        architecture = next(filter(ARCHITECTURES.__contains__, names), architecture)
    return architecture


def model_class(architecture: str) -> type[CausalLM[Any]]:
    architecture = served_as(architecture)
    if architecture not in ARCHITECTURES and _ENCODER_ONLY.search(architecture):
        raise StartError(
            f"{architecture} is an encoder-only model, and Stretto serves only decoders. For "
            "embeddings and scores, use one such as Qwen3-Embedding or Qwen3-Reranker"
        )
    if architecture not in ARCHITECTURES:
        raise StartError(
            f"architecture {architecture} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    found: type[CausalLM[Any]] = pkgutil.resolve_name(
        f"{__package__}.{ARCHITECTURES[architecture]}"
    )
    return found


def parse_config(fields: dict[str, Any]) -> DecoderConfig:
    """Raises `StartError` for a config.json that is malformed, or that can't be honoured."""
    try:
        config = msgspec.convert(fields, model_class(architecture_of(fields)).Config)
        config.validate()
    except msgspec.ValidationError as error:
        raise StartError(f"config.json is malformed: {error}") from None
    return config
