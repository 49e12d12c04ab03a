"""Resolves the LoRA flags, and reads PEFT folders. Refuses what would not give peft's output."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
from msgspec.structs import replace

from ...protocol.adapters import LoraMatrices
from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from ...protocol.settings import Settings
from ...worker.models import registry
from .checkpoint import download, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DEFAULT_SLOTS, _LEAST_DEFAULT_RANK = 4, 16
_MAX_VALUE = 65504  # float16's. An infinity in one slot would spoil the rows of all the others.
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TOWER = re.compile(
    r"(model\.)?(\w+_tower|visual|vision_\w+|connector|multi_modal_projector|embed_(vision|audio))\."
)
# An adapter of a model without a head, such as an embedding model, lacks the outer "model.".
_HEADLESS = re.compile(r"^(language_model\.)?(?=layers\.)")
# Fields that concern only training, or that the stored tensors show anyway. Any other that is set,
# and isn't in `_PeftConfig`, may change the arithmetic.
_WITHOUT_EFFECT = """
    astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform
    loftq_config lora_dropout lora_ga_config megatron_core peft_version qalora_group_size revision
    runtime_config target_modules task_type
""".split()  # noqa: SIM905
# PiSSA, OLoRA, LoftQ and others change the base weights as well.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class _PeftConfig(msgspec.Struct):
    peft_type: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True


class StoredAdapter(NamedTuple):
    name: str
    path: str  # as the user gave it
    matrices: list[LoraMatrices]

    @property
    def rank(self) -> int:
        return max(len(each.a) for each in self.matrices)

    def check_rank(self, max_rank: int) -> None:
        if self.rank > max_rank:
            raise StartError(f"{self.path} has rank {self.rank}, over --max-lora-rank {max_rank}")

    def check_modules(self, modules: dict[str, tuple[int, int]]) -> None:
        for each in self.matrices:
            if each.module not in modules:
                raise StartError(
                    f"{self.path} adapts {each.module}. Only this model's attention and dense MLP "
                    "projections take adapters, and not its embeddings, routers or routed experts"
                )
            if (shape := (len(each.b), each.a.shape[1])) != modules[each.module]:
                raise StartError(
                    f"{self.path} is for another model: its {each.module} has shape {[*shape]}, "
                    f"and this model's has {[*modules[each.module]]}"
                )


def resolve_lora(settings: Settings, model: ModelInfo) -> tuple[Settings, list[StoredAdapter]]:
    """Return the settings in force, and the adapters of --lora-modules."""
    if not (settings.enable_lora or settings.lora_modules):
        if settings.max_loras or settings.max_lora_rank:
            raise StartError("--max-loras and --max-lora-rank need --enable-lora")
        return settings, []
    if not (settings.lora_modules or settings.allow_weight_updates):
        raise StartError("--enable-lora needs --lora-modules, or else --allow-weight-updates")
    adapters: list[StoredAdapter] = []
    for name, path in map(_name_and_path, settings.lora_modules):
        if name in (*base_names(settings), *(each.name for each in adapters)):
            raise StartError(f"--lora-modules: the name {name!r} is already taken")
        folder = Path(path).expanduser()
        if not folder.is_dir():
            folder = download(path, None, [_CONFIG, _WEIGHTS])
        adapters.append(StoredAdapter(name, path, read_adapter(folder, model)))
    rank = settings.max_lora_rank or max([_LEAST_DEFAULT_RANK, *(each.rank for each in adapters)])
    for adapter in adapters:
        adapter.check_rank(rank)
    settings = replace(
        settings,
        enable_lora=True,
        max_loras=settings.max_loras or _DEFAULT_SLOTS,
        max_lora_rank=rank,
    )
    return settings, adapters


def base_names(settings: Settings) -> tuple[str, ...]:
    return settings.served_model_name or settings.model, *settings.served_model_alias


def _name_and_path(given: str | dict[str, Any]) -> tuple[str, str]:
    """NAME=PATH, a path that is its own name, or vLLM's or SGLang's JSON object."""
    if isinstance(given, str) and not given.startswith("{"):
        name, _, path = given.partition("=") if "=" in given else (given, "", given)
    else:
        try:
            fields = json.loads(given) if isinstance(given, str) else given
        except ValueError as error:
            raise StartError(f"--lora-modules has malformed JSON: {error}") from None
        fields = {key.removeprefix("lora_"): value for key, value in fields.items() if value}
        name, path = fields.pop("name", ""), fields.pop("path", "")
        if unknown := fields.keys() - {"base_model_name"}:
            raise StartError(f"--lora-modules: `{min(unknown)}` is not supported")
    if not all(each and isinstance(each, str) for each in (name, path)):
        raise StartError(f"--lora-modules takes NAME=PATH, and not {given!r}")
    return name, path


def read_adapter(folder: Path, model: ModelInfo) -> list[LoraMatrices]:
    config = _read_config(folder / _CONFIG)
    renames, matrices = registry.model_class(model.architecture).weight_renames, []
    for module, pair in _read_pairs(folder / _WEIGHTS).items():
        if _TOWER.match(module):
            if model.vision and "audio" not in module and "B" in pair and pair["B"].any():
                raise StartError(
                    f"{folder} adapts {module}, and a vision tower takes no adapter. Merge it "
                    "into the model, or pass --language-model-only"
                )
            continue
        rank = _for_module(config.rank_pattern, module, config.r)
        a, b = pair.get("A"), pair.get("B")
        if (
            a is None
            or b is None
            or a.ndim != 2
            or b.shape[1:] != (rank,)
            or not 0 < len(a) == rank
        ):
            raise StartError(f"{folder} lacks lora_A and lora_B of rank {rank} for {module}")
        alpha = _for_module(config.alpha_pattern, module, config.lora_alpha)
        b = b * np.float32(alpha / (math.sqrt(rank) if config.use_rslora else rank))
        if not all((np.abs(each) <= _MAX_VALUE).all() for each in (a, b)):
            raise StartError(f"{folder} has NaN, or a value over {_MAX_VALUE}, for {module}")
        for old, new in renames.items():
            module = module.replace(old, new)
        matrices.append(LoraMatrices(_HEADLESS.sub("model.", module), a, b))
    if not matrices:
        raise StartError(f"{folder} has no LoRA matrices for the text model")
    return matrices


def _read_config(path: Path) -> _PeftConfig:
    fields = read_json(path)
    try:
        config = msgspec.convert(fields, _PeftConfig)
    except msgspec.ValidationError as error:
        raise StartError(f"{path} is malformed: {error}") from None
    known = {*_WITHOUT_EFFECT, *_PeftConfig.__struct_fields__}
    refused = {
        "peft_type": config.peft_type != "LORA",
        "init_lora_weights": config.init_lora_weights not in _PLAIN_INITS,
    }
    refused |= {name: bool(value) for name, value in fields.items() if name not in known}
    if name := next(filter(refused.get, refused), None):
        raise StartError(
            f"{path} has `{name}`: {json.dumps(fields[name])[:200]}, and only plain LoRA and "
            "rsLoRA are supported. Merge this adapter into the weights with peft"
        )
    return config


def _read_pairs(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Each module's "A" and "B". The supervisor has no torch, and NumPy has no bfloat16."""
    try:
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise StartError(f"can't read {path}, the only file of weights taken: {error}") from None
    pairs: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in sorted(tensors):
        if not (found := _TENSOR.fullmatch(name)):
            raise StartError(f"{path} has {name}, which is no LoRA matrix of a linear layer")
        values: np.ndarray
        if tensor["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif dtype := {"F32": "<f4", "F16": "<f2"}.get(tensor["dtype"]):
            values = np.frombuffer(tensor["data"], dtype).astype(np.float32, copy=False)
        else:
            raise StartError(f"{name} in {path} is {tensor['dtype']}, and not F32, F16 or BF16")
        pairs.setdefault(found[1], {})[found[2]] = values.reshape(tensor["shape"])
    return pairs


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """As in peft, the first pattern that matches the last components of the name wins."""
    try:
        hits = (
            v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return next(hits, default)
    except re.error as error:
        raise StartError(f"a rank or alpha pattern is no valid regex: {error}") from None
