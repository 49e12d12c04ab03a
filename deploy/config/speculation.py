"""Checks the settings of speculative decoding, and reads the draft model or head."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from ...protocol.settings import SPECULATORS, Settings
from ...protocol.token_ids import TokenIds
from ...worker.models.eagle3 import Eagle3Config, is_eagle3
from ...worker.models.registry import parse_config
from .checkpoint import download_weights, locate, read_checkpoint, read_json
from .flags import settings_from
from .vision import IMAGE_FLAGS

ALGORITHMS = ("ngram", "grammar", *SPECULATORS)
_VLLM_MTP_METHODS = ("deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp")
_ALIASES = {"standalone": "draft", "draft_model": "draft", "nextn": "mtp"}
_ALIASES |= dict.fromkeys(_VLLM_MTP_METHODS, "mtp")
_TREE_MASK_BITS = 63


class _VllmConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_tensor_parallel_size: int | None = None


def resolve_speculation(settings: Settings, model: ModelInfo) -> tuple[Settings, ModelInfo]:
    settings = _with_vllm_config(settings)
    given = settings.speculative_algorithm or _algorithm_for(settings.draft_model)
    names = [name.strip().lower() for name in given.split(",") if name.strip()]
    aliases = _ALIASES | ({} if settings.draft_model else {"eagle": "mtp"})  # as in SGLang
    names = list(dict.fromkeys(aliases.get(name, name) for name in names if name != "none"))
    if unknown := [name for name in names if name not in ALGORITHMS]:
        raise StartError(f"--speculative-algorithm takes {', '.join(ALGORITHMS)}; not {unknown[0]}")
    if len(models := [name for name in names if name in SPECULATORS]) > 1:
        raise StartError(f"--speculative-algorithm takes only one of {' and '.join(models)}")
    if bool({"draft", "eagle3"} & {*names}) != bool(settings.draft_model):
        raise StartError("--draft-model and the algorithm draft or eagle3 need each other")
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
    _check_depth_and_branches(settings)
    if settings.speculative_eagle_topk > 1 and _is_recurrent(model):
        raise StartError("--speculative-eagle-topk above 1 can't be kept with recurrent layers")
    if settings.speculator == "mtp" and not parse_config(model.config).mtp_layers:
        raise StartError(f"--speculative-algorithm mtp: {settings.model} has no MTP head")
    read = _read_eagle3 if settings.speculator == "eagle3" else _read_draft
    return settings, replace(model, draft=read(settings, model))


def _algorithm_for(draft_model: str | None) -> str:
    if not draft_model:
        return ""
    with _blaming_the_draft_model():
        return (
            "eagle3" if is_eagle3(read_json(locate(draft_model, None) / "config.json")) else "draft"
        )


def _check_depth_and_branches(settings: Settings) -> None:
    if settings.speculative_num_steps and not settings.speculator:
        raise StartError(f"--speculative-num-steps needs one of {', '.join(SPECULATORS)}")
    if (top_k := settings.speculative_eagle_topk) == 1:
        return
    depth, flag = settings.draft_depth, f"--speculative-eagle-topk {top_k}"
    if settings.speculator not in ("mtp", "eagle3"):
        raise StartError(f"{flag} needs --speculative-algorithm eagle3 or mtp")
    if "ngram" in settings.proposers or settings.uses_rejection_sampling:
        raise StartError(f"{flag} can't be combined with ngram, or with rejection sampling")
    if top_k * (depth - 1) >= _TREE_MASK_BITS:
        most = (_TREE_MASK_BITS - 1) // top_k + 1
        raise StartError(f"{flag} allows --speculative-num-steps up to {most}")
    if (nodes := top_k + (depth - 1) * top_k**2) < settings.speculative_tokens:
        raise StartError(f"{flag} at a depth of {depth} allows --speculative-tokens up to {nodes}")


def _with_vllm_config(settings: Settings) -> Settings:
    if (given := settings.speculative_config) is None:
        return settings
    try:
        config = msgspec.convert(
            msgspec.json.decode(given) if isinstance(given, str) else given, _VllmConfig
        )
    except msgspec.DecodeError as error:
        raise StartError(f"--speculative-config: {error}") from None
    method = "ngram" if config.model == "ngram" else config.method
    method = method or _algorithm_for(config.model) or "draft"
    ranks = 1 if _ALIASES.get(method, method) == "draft" else settings.tensor_parallel_size
    if config.draft_tensor_parallel_size not in (None, ranks):
        raise StartError(f"--speculative-config: draft_tensor_parallel_size is always {ranks} here")
    values = {
        "speculative_algorithm": method,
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
    own: dict[str, object] = {"revision": None, "tensor_parallel_size": 1, "max_model_len": context}
    own |= {"tokenizer": None, "hf_overrides": None, "enable_expert_parallel": False}
    own |= {"enable_return_routed_experts": False, "quantization": None}
    own |= dict.fromkeys(IMAGE_FLAGS) | {"language_model_only": True, "allowed_media_domains": ()}
    with _blaming_the_draft_model():
        draft = read_checkpoint(replace(settings, model=settings.draft_model, **own))
    if draft.pooling:
        raise StartError(f"--draft-model {settings.draft_model} pools, and can't generate")
    if _is_recurrent(draft):
        raise StartError(
            "--draft-model: a model with recurrent layers can't be the one that drafts"
        )
    ours, theirs = ((each.tokenizer_vocab_size, _vocabulary(each)) for each in (model, draft))
    if ours != theirs:
        raise StartError(f"--draft-model {settings.draft_model} has another vocabulary")
    return draft


def _read_eagle3(settings: Settings, model: ModelInfo) -> ModelInfo:
    """A head has its target's tokenizer. Its config is checked before its weights are fetched."""
    name = str(settings.draft_model)
    with _blaming_the_draft_model():
        fields = read_json((folder := locate(name, None)) / "config.json")
        config = Eagle3Config.parse(fields)
        config.check_target(parse_config(model.config))
        config.check_serving(Settings(tensor_parallel_size=settings.tensor_parallel_size))
        if settings.load_format != "dummy" and not Path(name).expanduser().is_dir():
            download_weights(name, None, folder, is_head=True)
    return replace(model, folder=str(folder), config=fields, architecture="Eagle3")


@contextlib.contextmanager
def _blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise StartError(f"--draft-model: {error}") from None


def _vocabulary(model: ModelInfo) -> dict[str, int] | None:
    present = Path(model.tokenizer_folder, "tokenizer.json").exists()
    return TokenIds(model.tokenizer_folder).by_piece if present else None


def _is_recurrent(model: ModelInfo) -> bool:
    config = parse_config(model.config)
    return any(map(config.is_recurrent, range(config.num_hidden_layers)))
