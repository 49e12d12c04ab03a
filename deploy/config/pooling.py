"""Decides whether a checkpoint is served for embeddings or scores, and reads how it pools."""

import json
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.errors import StartError
from ...protocol.pooling import PoolingActivation, PoolingMode, PoolingSpec, Projection
from ...protocol.settings import Settings
from ...protocol.token_ids import TokenIds

Parsed = TypeVar("Parsed")

_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_BY_PROBLEM: dict[str | None, PoolingActivation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


class PoolingFields(Struct, kw_only=True):
    """The fields of config.json that matter here. `--hf-overrides` may set them."""

    hidden_size: int
    vocab_size: int
    id2label: dict[int, str] | None = None
    num_labels: int | None = None
    problem_type: str | None = None
    pad_token_id: int | None = None
    sentence_transformers: dict[str, Any] = {}
    is_causal: bool = True
    use_bidirectional_attention: bool | str | None = None
    # vLLM's:
    classifier_from_token: list[str] = []
    is_original_qwen3_reranker: bool = False
    is_matryoshka: bool = True
    matryoshka_dimensions: tuple[int, ...] | None = None


class _ListedModule(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.startswith("sentence_transformers.") else self.type


class _DenseModule(Struct):
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


class _LogitScoreModule(Struct):
    true_token_id: int
    false_token_id: int | None = None


class _TransformerModule(Struct):
    modality_config: dict[str, Any] = {}
    do_lower_case: bool = False


class _PipelineConfig(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def module_files(folder: Path, name: str) -> list[str]:
    """The file of this name in each sentence-transformers module that has a folder."""
    return [f"{module.path}/{name}" for module in _modules(folder) if module.path]


def read_pooling(
    folder: Path, tokenizer_folder: Path, fields: dict[str, Any], settings: Settings
) -> PoolingSpec | None:
    """None for a model that generates. `fields` are those of config.json."""
    architecture, modules = fields["architectures"][0], _modules(folder)
    classifies = architecture.endswith("ForSequenceClassification")
    has_lm_head = not classifies and not architecture.endswith("Model")
    if settings.runner == "generate" and not has_lm_head:
        raise StartError(f"--runner generate: {architecture} has no LM head")
    if settings.runner == "generate" or (settings.runner == "auto" and has_lm_head and not modules):
        return None
    config = msgspec.convert(fields, PoolingFields, strict=False)
    if not config.is_causal or config.use_bidirectional_attention in (True, "all"):
        raise StartError("this model attends in both directions, and only decoders are served")

    pipeline = _read(folder / "config_sentence_transformers.json", _PipelineConfig)
    kinds = [module.kind for module in modules[1:]]
    if classifies and not kinds:
        spec = _classifier(config, tokenizer_folder)
    elif kinds == ["LogitScore"]:
        words = _read(folder / modules[1].path / "config.json", _LogitScoreModule)
        token_ids = [i for i in (words.false_token_id, words.true_token_id) if i is not None]
        spec = PoolingSpec(task="classify", width=1, token_ids=(*token_ids,), activation="sigmoid")
    else:
        spec = _embedder(folder, modules[1:], config, bool(pipeline.default_prompt_name))
    named = pipeline.activation_fn or config.sentence_transformers.get("activation_fn")
    if named and spec.task == "classify":
        spec = replace(spec, activation=_score_activation(named))
    if not all(0 <= token_id < config.vocab_size for token_id in spec.token_ids):
        raise StartError(f"the tokens that give the score must be below {config.vocab_size}")
    _check_flags(spec, settings)
    transformer = _read(folder / "sentence_bert_config.json", _TransformerModule)
    return replace(
        spec,
        uses_template="message" in transformer.modality_config,
        prompt=pipeline.prompts.get(pipeline.default_prompt_name or "") or "",
        lowercases=transformer.do_lower_case,
    )


def _classifier(config: PoolingFields, tokenizer_folder: Path) -> PoolingSpec:
    if words := config.classifier_from_token:
        ids = TokenIds(tokenizer_folder).by_piece
        if unknown := [word for word in words if word not in ids]:
            raise StartError(f"classifier_from_token: {unknown[0]!r} is not a token")
        width = 1 if len(words) == 2 else len(words)
        spec = PoolingSpec(
            task="classify", width=width, token_ids=tuple(map(ids.__getitem__, words))
        )
        labels = words[-width:]
    else:
        names = config.id2label or {}
        width = len(names) or config.num_labels or 2
        head, padding = (Projection("score", width),), config.pad_token_id
        spec = PoolingSpec(task="classify", width=width, projections=head, pad_token_id=padding)
        labels = [names.get(index, f"LABEL_{index}") for index in range(width)]
    activation = _BY_PROBLEM.get(config.problem_type, "sigmoid" if width == 1 else "softmax")
    return replace(spec, labels=tuple(labels), activation=activation)


def _score_activation(name: str) -> PoolingActivation:
    if name.endswith((".Sigmoid", ".Identity")):
        return "sigmoid" if name.endswith(".Sigmoid") else "identity"
    raise StartError(f"activation_fn {name} is not supported; Sigmoid and Identity are")


def _embedder(
    folder: Path, modules: list[_ListedModule], config: PoolingFields, has_prompt: bool
) -> PoolingSpec:
    """Without sentence-transformers modules: the last token, normalised."""
    spec = PoolingSpec(task="embed", width=config.hidden_size)
    for index, module in enumerate(modules):
        path = folder / module.path / "config.json"
        if module.kind == "Pooling" and index == 0:
            spec = replace(spec, mode=_mode(path, has_prompt), activation="identity")
        elif module.kind == "Dense" and index > 0:
            dense = _dense(module.path, _read(path, _DenseModule))
            spec = replace(spec, projections=(*spec.projections, dense), width=dense.outputs)
        elif module.kind == "Normalize" and 0 < index == len(modules) - 1:
            spec = replace(spec, activation="normalize")
        else:
            raise StartError(
                f"modules.json: {module.kind} is not supported there. The modules must be a "
                "Transformer, a Pooling, any Dense ones, and optionally Normalize"
            )
    sizes = config.matryoshka_dimensions or (() if config.is_matryoshka else (spec.width,))
    return replace(spec, dimensions=sizes)


def _mode(path: Path, has_prompt: bool) -> PoolingMode:
    fields = _read(path, dict[str, Any])
    given = fields.get("pooling_mode") or [
        new for old, new in _OLD_MODES.items() if fields.get(old)
    ]
    mode: Any = given if isinstance(given, str) else " with ".join(given or ["mean"])
    if mode not in get_args(PoolingMode):
        known = ", ".join(get_args(PoolingMode))
        raise StartError(f"pooling by {mode} is not supported; these are: {known}")
    if has_prompt and mode != "lasttoken" and not fields.get("include_prompt", True):
        raise StartError(f"{path}: leaving the default prompt out of the mean is not supported")
    return msgspec.convert(mode, PoolingMode)  # type: ignore[no-any-return]


def _dense(path: str, dense: _DenseModule) -> Projection:
    name = dense.activation_function.rpartition(".")[2]
    if dense.use_residual or not path.endswith("_Dense"):
        raise StartError(f"{path}: a Dense module needs a folder N_Dense, and no residual")
    fields = {"module": f"{path}.linear", "outputs": dense.out_features, "bias": dense.bias}
    try:
        return msgspec.convert(fields | {"activation": name}, Projection)
    except msgspec.ValidationError:
        raise StartError(f"{path}: the activation {name} is not supported") from None


def _check_flags(spec: PoolingSpec, settings: Settings) -> None:
    obstacles = {
        "speculative decoding": settings.speculative_algorithm or settings.speculative_config,
        "--draft-model": settings.draft_model,
        "--enable-return-routed-experts": settings.enable_return_routed_experts,
        "--observer": settings.observer,
    }
    if obstacle := next((name for name, present in obstacles.items() if present), None):
        raise StartError(f"{obstacle} needs a model that generates, and this one pools")
    if settings.deterministic and spec.mode != "lasttoken":
        raise StartError("--deterministic can't be kept with a mean, whose sum depends on chunks")


def _modules(folder: Path) -> list[_ListedModule]:
    path = folder / "modules.json"
    modules = _read(path, list[_ListedModule]) if path.exists() else []
    if modules and (modules[0].kind != "Transformer" or modules[0].path):
        raise StartError(f"{path} must start with the Transformer in its own folder")
    return modules


def _read(path: Path, kind: type[Parsed]) -> Parsed:
    """A missing file has no fields."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()) if path.exists() else {}, kind)
    except (OSError, ValueError) as error:
        raise StartError(f"can't read {path}: {error}") from None
