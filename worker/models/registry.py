"""The supported architectures, by their names in config.json."""

import pkgutil
from typing import Any

import msgspec

from ...protocol.errors import StartError
from .base import CausalLM
from .config import DecoderConfig

ARCHITECTURES = {
    "GraniteForCausalLM": "granite:Granite",
    "GraniteMoeHybridForCausalLM": "granite_moe_hybrid:GraniteMoeHybrid",
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "Phi3ForCausalLM": "phi3:Phi3",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "SmolLM3ForCausalLM": "smollm3:SmolLM3",
}


def architecture_of(fields: dict[str, Any]) -> str:
    """`fields` are those of config.json, here and below."""
    names = fields.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "(none named)"


def model_class(architecture: str) -> type[CausalLM[Any]]:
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
