"""Finds a model's folder and reads what it says of itself. Refuses what can't be served."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.errors import StartError
from ...protocol.model import ModelConfig, ModelInfo
from ...protocol.settings import Settings
from ...protocol.token_ids import TokenIds

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
DESCRIPTIONS, WEIGHTS = ["*.json", "*.jinja"], ["model*.safetensors"]  # a hub model's files

# generation_config.json's name for each request option that it may set a default for.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "max_new_tokens": "max_tokens",
}


def read_checkpoint(settings: Settings) -> ModelInfo:
    """A hub model's descriptions are checked before its weights are downloaded."""
    if Path(settings.model).expanduser().is_dir():
        if settings.revision:
            raise StartError(f"--revision needs a hub id, but {settings.model} is a folder")
        return describe(Path(settings.model).expanduser().resolve(), settings)
    model = describe(download(settings.model, settings.revision, DESCRIPTIONS), settings)
    download(settings.model, settings.revision, WEIGHTS)
    return model


def describe(folder: Path, settings: Settings) -> ModelInfo:
    config = _read_json(folder / "config.json")
    generation = _read_json(folder / "generation_config.json", required=False)
    architecture = next(iter(config.get("architectures") or []), "(none named)")
    try:
        _refuse_unsupported(config, architecture, settings)
        tokenizer_vocab_size, tokenizer_eos = _read_vocabulary(folder, settings)
        eos_ids = [*tokenizer_eos, *_as_ids(generation), *_as_ids(config)]
        fields = {
            "folder": str(folder),
            "tokenizer_folder": str(folder),
            "architecture": architecture,
            "model_type": config["model_type"],
            "shape": _shape(config, architecture),
            "stored_dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
            "context": config["max_position_embeddings"],
            "vocab_size": config["vocab_size"],
            "tokenizer_vocab_size": min(
                tokenizer_vocab_size or config["vocab_size"], config["vocab_size"]
            ),
            "eos_ids": list(dict.fromkeys(i for i in eos_ids if 0 <= i < config["vocab_size"])),
            "generation_defaults": _generation_defaults(generation),
        }
        model = msgspec.convert(fields, ModelInfo)
    except KeyError as error:
        raise StartError(f"{folder / 'config.json'} lacks {error}") from None
    except (msgspec.ValidationError, TypeError) as error:
        raise StartError(f"the configuration in {folder} is malformed: {error}") from None
    _check_parallel_size(model.shape, settings.tensor_parallel_size)
    return model


def _check_parallel_size(shape: ModelConfig, size: int) -> None:
    """Each rank gets equally many heads; KV heads are shared out, or else replicated."""
    heads, kv_heads = shape.num_heads, shape.num_kv_heads
    fitting = [
        n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)
    ]
    if size not in fitting:
        raise StartError(
            f"--tensor-parallel-size {size} doesn't fit {heads} heads and {kv_heads} KV heads; "
            f"these do: {', '.join(map(str, fitting))}"
        )


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    import huggingface_hub  # slow to import, and not needed for a folder
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():  # a log has one line an event
        disable_progress_bars()

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                # Otherwise, given a commit, it may ask the hub even when it is offline.
                local_files_only=huggingface_hub.constants.HF_HUB_OFFLINE,
            )
        )
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        message = f"{name} is no folder, and the hub did not provide it: {cause}"
        raise StartError(message) from None


def _read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartError(f"can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content


def _refuse_unsupported(config: dict[str, Any], architecture: str, settings: Settings) -> None:
    if architecture not in ARCHITECTURES:
        raise StartError(
            f"architecture {architecture} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise StartError(f"quantisation ({method}) is not supported; use unquantised weights")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise StartError(f"activation {activation} is not supported; silu is")
    if (_rope(config) | config).get("partial_rotary_factor", 1) != 1:
        raise StartError("partial_rotary_factor is not supported")

    context = config["max_position_embeddings"]
    if (settings.max_model_len or 0) > context:
        raise StartError(
            f"--max-model-len {settings.max_model_len} is over the model's context of {context}"
        )
    window = _sliding_window(config, architecture)
    if window and window < (settings.max_model_len or context):
        raise StartError(
            f"a sliding window ({window} tokens) below the context is not supported; "
            f"serve with --max-model-len {window}"
        )


def _sliding_window(config: dict[str, Any], architecture: str) -> int | None:
    slides = architecture == "MistralForCausalLM" or config.get("use_sliding_window")
    return config.get("sliding_window", 4096) if slides else None


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes one object; earlier versions spread it over two fields."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta", 10_000.0), **stated}


def _shape(config: dict[str, Any], architecture: str) -> dict[str, Any]:
    rope = _rope(config)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "llama3"):
        raise StartError(f"rope type {rope_type} is not supported; default and llama3 are")
    heads = config["num_attention_heads"]
    qwen2, qwen3 = (architecture == f"Qwen{version}ForCausalLM" for version in (2, 3))
    attention_bias = config.get("attention_bias", False)
    return {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_heads": heads,
        "num_kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or (128 if qwen3 else config["hidden_size"] // heads),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": rope["rope_theta"],
        "rope_scaling": rope if rope_type == "llama3" else None,
        "qkv_bias": qwen2 or attention_bias,
        "output_bias": attention_bias and not qwen2,
        "mlp_bias": config.get("mlp_bias", False),
        "qk_norm": qwen3,
        "tied_embeddings": config.get("tie_word_embeddings", False),
    }


def _as_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _read_vocabulary(folder: Path, settings: Settings) -> tuple[int | None, list[int]]:
    """The tokenizer's size and its EOS id, as far as they are known."""
    if settings.skip_tokenizer_init and not (folder / "tokenizer.json").exists():
        return None, []
    ids = TokenIds(folder).by_piece
    eos = _read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    eos_id = eos and ids.get(eos["content"] if isinstance(eos, dict) else eos)
    return max(ids.values(), default=-1) + 1, [eos_id] if isinstance(eos_id, int) else []


def _generation_defaults(generation: dict[str, Any]) -> dict[str, float]:
    return {
        ours: generation[its] for its, ours in _DEFAULTS.items() if generation.get(its) is not None
    }
