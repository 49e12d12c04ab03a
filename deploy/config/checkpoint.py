"""Finds or downloads a model's folder, and reads its configs. Refuses what can't be served."""

import glob
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.errors import StartError
from ...protocol.model import ModelInfo
from ...protocol.settings import Settings
from ...protocol.token_ids import TokenIds
from ...worker.models import registry
from ...worker.models.config import text_fields
from ...worker.models.eagle3 import TORCH_WEIGHTS
from .overrides import with_overrides
from .pooling import module_files, read_pooling
from .vision import check_image_flags, read_vision

# The files of a hub model that are downloaded.
DESCRIPTIONS = ["*.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
WEIGHTS = ["model*.safetensors"]  # and whichever others the index names

_HARMONY_EOS = ("<|return|>", "<|call|>")  # both end a reply, even if the config lists only one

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
    """A hub model's config is checked before its weights are downloaded."""
    is_folder = Path(settings.model).expanduser().is_dir()
    if is_folder and settings.revision:
        raise StartError(f"--revision needs a hub id, but {settings.model} is a folder")
    if settings.tokenizer and settings.skip_tokenizer_init:
        raise StartError("give --tokenizer or --skip-tokenizer-init, not both")
    folder, tokenizer_folder = locate(settings.model, settings.revision), None
    if settings.tokenizer not in (None, settings.model):
        tokenizer_folder = locate(str(settings.tokenizer), None)
    if not is_folder and (configs := module_files(folder, "config.json")):
        download(settings.model, settings.revision, [*map(glob.escape, configs)], nested=True)
    model = describe(folder, settings, tokenizer_folder)
    check_image_flags(model.vision, settings)
    if settings.load_format != "dummy":
        if not is_folder:
            folder = download(settings.model, settings.revision, weight_files(folder))
            if modules := module_files(folder, "model.safetensors"):
                download(
                    settings.model, settings.revision, [*map(glob.escape, modules)], nested=True
                )
        _require_safetensors(folder, settings.model)
    return model


def weight_files(folder: Path) -> list[str]:
    """Patterns to download. An index may name any file, as GLM-4.6's does mtp.safetensors."""
    index = folder / "model.safetensors.index.json"
    files = read_json(index, required=False).get("weight_map", {})
    if not isinstance(files, dict):
        raise StartError(f"the weight_map of {index} must be a JSON object")
    return [*WEIGHTS, *sorted({glob.escape(str(name)) for name in files.values()})]


def download_weights(name: str, revision: str | None, folder: Path, is_head: bool) -> Path:
    """`folder` has the hub model's other files. Some EAGLE-3 heads have no safetensors."""
    folder = download(name, revision, weight_files(folder))
    if is_head and not any(folder.glob("*.safetensors")):
        download(name, revision, [TORCH_WEIGHTS])
    return folder


def _require_safetensors(folder: Path, name: str) -> None:
    if not any(folder.glob("*.safetensors")):
        raise StartError(
            f"{name} has no safetensors files, and Stretto reads no other weights. Convert .bin "
            "files with transformers: "
            f"AutoModelForCausalLM.from_pretrained({name!r}).save_pretrained(NEW_FOLDER), and the "
            "same with AutoTokenizer"
        )


def describe(folder: Path, settings: Settings, tokenizer_folder: Path | None = None) -> ModelInfo:
    fields = text_fields(stored := read_json(folder / "config.json"))
    generation = read_json(folder / "generation_config.json", required=False)
    if suppressed := generation.get("suppress_tokens"):
        fields["suppress_tokens"] = suppressed
    if modelopt := read_json(folder / "hf_quant_config.json", required=False).get("quantization"):
        fields["quantization_config"] = {"quant_method": "modelopt", **modelopt}
    fields = with_overrides(fields, settings.hf_overrides)
    tokenizer_folder = tokenizer_folder or folder
    architecture = registry.architecture_of(fields)
    config = registry.parse_config(fields)
    config.check_serving(settings)
    dtype = fields.get("dtype") or fields.get("torch_dtype") or "float32"
    try:
        token_count, tokenizer_eos = _read_vocabulary(tokenizer_folder, settings)
        eos_ids = [*tokenizer_eos, *_as_ids(generation), *_as_ids(fields)]
        described = {
            "folder": str(folder),
            "tokenizer_folder": str(tokenizer_folder),
            "config": fields,
            "architecture": architecture,
            "model_type": fields["model_type"],
            "stored_dtype": "bfloat16" if config.overflows_float16 else dtype,
            "context": config.context,
            "vocab_size": config.vocab_size,
            "tokenizer_vocab_size": min(token_count or config.vocab_size, config.vocab_size),
            "eos_ids": list(dict.fromkeys(i for i in eos_ids if 0 <= i < config.vocab_size)),
            "generation_defaults": _generation_defaults(generation),
            "pooling": read_pooling(folder, tokenizer_folder, fields, settings),
            "vision": read_vision(stored, fields, _image_processor(folder), settings),
        }
        return msgspec.convert(described, ModelInfo)
    except KeyError as error:
        raise StartError(f"{folder / 'config.json'} lacks {error}") from None
    except (msgspec.ValidationError, TypeError) as error:
        raise StartError(f"the configuration in {folder} is malformed: {error}") from None


def _image_processor(folder: Path) -> dict[str, Any] | None:
    """transformers 5 saves it within the whole processor's file, and earlier versions apart."""
    nested = read_json(folder / "processor_config.json", required=False).get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json", required=False) or None


def locate(name: str, revision: str | None) -> Path:
    """The folder of that name, or else a hub model's, with all its files but the weights."""
    folder = Path(name).expanduser()
    return folder.resolve() if folder.is_dir() else download(name, revision, DESCRIPTIONS)


def download(name: str, revision: str | None, patterns: list[str], nested: bool = False) -> Path:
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
                # A `*` matches folders too.
                ignore_patterns=[] if nested else ["*/*.json", "*/*.safetensors"],
                # Otherwise, given a commit, it may ask the hub even when it is offline.
                local_files_only=huggingface_hub.constants.HF_HUB_OFFLINE,
            )
        )
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        message = f"{name} is no folder, and the hub did not provide it: {cause}"
        raise StartError(message) from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartError(f"can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content


def _as_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _read_vocabulary(folder: Path, settings: Settings) -> tuple[int | None, list[int]]:
    """The tokenizer's size and its EOS ids, as far as they are known."""
    if settings.skip_tokenizer_init and not (folder / "tokenizer.json").exists():
        return None, []
    ids = TokenIds(folder).by_piece
    eos = read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    eos_id = eos and ids.get(eos["content"] if isinstance(eos, dict) else eos)
    eos_ids = [eos_id] if isinstance(eos_id, int) else []
    if ids.keys() >= set(_HARMONY_EOS):
        eos_ids += [ids[name] for name in _HARMONY_EOS]
    return max(ids.values(), default=-1) + 1, eos_ids


def _generation_defaults(generation: dict[str, Any]) -> dict[str, float]:
    return {
        ours: generation[its] for its, ours in _DEFAULTS.items() if generation.get(its) is not None
    }
