"""Checks the settings of speculative decoding, and reads the draft model."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from ...protocol.settings import Settings
from ...protocol.token_ids import TokenIds
from ...worker.models.registry import parse_config
from .checkpoint import read_checkpoint
from .flags import settings_from

ALGORITHMS = ("ngram", "grammar", "draft")
_ALIASES = {"standalone": "draft", "draft_model": "draft"}


class _VllmConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model"] | None = None
    model: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None


def resolve_speculation(settings: Settings, model: ModelInfo) -> tuple[Settings, ModelInfo]:
    settings = _with_vllm_config(settings)
    given = settings.speculative_algorithm or ("draft" if settings.draft_model else "")
    names = [name.strip().lower() for name in given.split(",") if name.strip()]
    names = list(dict.fromkeys(_ALIASES.get(name, name) for name in names if name != "none"))
    if unknown := [name for name in names if name not in ALGORITHMS]:
        raise StartError(f"--speculative-algorithm takes {', '.join(ALGORITHMS)}; not {unknown[0]}")
    if ("draft" in names) != bool(settings.draft_model):
        raise StartError("--speculative-algorithm draft and --draft-model need each other")
    if "grammar" in names and settings.grammar_backend == "none":
        raise StartError("--speculative-algorithm grammar needs a grammar backend")
    if settings.ngram_min > settings.ngram_max:
        raise StartError("--ngram-min is above --ngram-max")
    changed = [
        name
        for name in Settings.__struct_fields__
        if getattr(settings, name) != getattr(Settings(), name) and name != "speculative_algorithm"
    ]
    if not names and any(name.startswith(("ngram_", "speculative_")) for name in changed):
        raise StartError("the options of speculative decoding need --speculative-algorithm")
    if "ngram" not in names and any(name.startswith("ngram_") for name in changed):
        raise StartError("--ngram-min and --ngram-max need --speculative-algorithm ngram")
    settings = replace(settings, speculative_algorithm=",".join(names) or None)
    return settings, replace(model, draft=_read_draft(settings, model))


def _with_vllm_config(settings: Settings) -> Settings:
    if (given := settings.speculative_config) is None:
        return settings
    try:
        config = msgspec.convert(
            msgspec.json.decode(given) if isinstance(given, str) else given, _VllmConfig
        )
    except msgspec.DecodeError as error:
        raise StartError(f"--speculative-config: {error}") from None
    ngram = "ngram" in (config.method, config.model)
    values = {
        "speculative_algorithm": "ngram" if ngram else "draft",
        "draft_model": None if config.model == "ngram" else config.model,
        "speculative_tokens": config.num_speculative_tokens,
        "ngram_min": config.prompt_lookup_min,
        "ngram_max": config.prompt_lookup_max,
    }
    checked = settings_from(values)
    changes = {name: getattr(checked, name) for name, value in values.items() if value is not None}
    if any(getattr(settings, name) != getattr(Settings(), name) for name in changes):
        raise StartError("give --speculative-config or the flags that it stands for, not both")
    # A bound that is given alone takes the other's default along.
    if "ngram_min" in changes and settings.ngram_max == Settings().ngram_max:
        changes.setdefault("ngram_max", max(checked.ngram_min, settings.ngram_max))
    if "ngram_max" in changes and settings.ngram_min == Settings().ngram_min:
        changes.setdefault("ngram_min", min(checked.ngram_max, settings.ngram_min))
    return replace(settings, speculative_config=None, **changes)


def _read_draft(settings: Settings, model: ModelInfo) -> ModelInfo | None:
    if not settings.draft_model:
        return None
    context = settings.max_model_len or model.context
    own = {"revision": None, "tensor_parallel_size": 1, "max_model_len": context}
    own |= {"tokenizer": None, "hf_overrides": None, "enable_expert_parallel": False}
    own |= {"enable_return_routed_experts": False, "quantization": None}
    try:
        draft = read_checkpoint(replace(settings, model=settings.draft_model, **own))
    except StartError as error:
        raise StartError(f"--draft-model: {error}") from None
    if draft.pooling:
        raise StartError(f"--draft-model {settings.draft_model} pools, and can't generate")
    config = parse_config(draft.config)
    if any(map(config.is_recurrent, range(config.num_hidden_layers))):
        raise StartError(
            "--draft-model: a model with recurrent layers can't be the one that drafts"
        )
    ours, theirs = ((each.tokenizer_vocab_size, _vocabulary(each)) for each in (model, draft))
    if ours != theirs:
        raise StartError(f"--draft-model {settings.draft_model} has another vocabulary")
    return draft


def _vocabulary(model: ModelInfo) -> dict[str, int] | None:
    present = Path(model.tokenizer_folder, "tokenizer.json").exists()
    return TokenIds(model.tokenizer_folder).by_piece if present else None
