"""Decides whether a checkpoint's vision tower is served, and reads how its images are prepared."""

import importlib.util
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.errors import StartError
from ...protocol.logs import log
from ...protocol.settings import Settings
from ...protocol.vision import VisionSpec
from ...worker.models import registry
from ...worker.vision.configs import VISION_CONFIGS, MultimodalConfig

Json = dict[str, Any]

IMAGE_FLAGS = (
    *("mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path"),
    *("max_num_encoder_tokens", "encoder_cache_tokens", "image_processes"),
)
_RESCALING = {"do_rescale": True, "rescale_factor": 1 / 255}


def read_vision(
    stored: Json, text: Json, processor: Json | None, settings: Settings
) -> VisionSpec | None:
    """`stored` is config.json, `text` its decoder's fields, and `processor` that of its images."""
    limits = settings.limit_mm_per_prompt or {}
    if other := next((kind for kind, most in limits.items() if kind != "image" and most), None):
        raise StartError(f"--limit-mm-per-prompt: only images are supported, and no {other}")
    architecture = registry.served_as(registry.architecture_of(text))
    kind = VISION_CONFIGS.get(architecture) if stored.get("vision_config") else None
    if kind is None or settings.language_model_only or limits.get("image") == 0:
        return None
    if processor is None:
        log.info("The model has no preprocessor_config.json, so its vision tower is not served")
        return None
    config = {name: value for name, value in stored.items() if name != "text_config"}
    try:
        parsed = msgspec.convert(config, kind)
        processor = _with_options(parsed, processor, settings.mm_processor_kwargs or {})
        own = parsed.describe(processor, text)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
        raise StartError(
            f"the vision tower can't be served ({error}); --language-model-only leaves it out"
        ) from None
    own["patch_size"] = parsed.vision_config.patch_size
    spec = VisionSpec(family=kind.family, config=config, processor=processor, **own)
    vocab_size = registry.parse_config(text).vocab_size
    if not all(0 <= each < vocab_size for each in (spec.image_token_id, *spec.delimiter_ids)):
        raise StartError("config.json has an image token that is outside the vocabulary")
    return spec


def check_image_flags(spec: VisionSpec | None, settings: Settings) -> None:
    if spec is None:
        if name := next((name for name in IMAGE_FLAGS if getattr(settings, name)), None):
            raise StartError(f"--{name.replace('_', '-')} needs a model that is served with images")
        return
    if not all(map(importlib.util.find_spec, ("PIL", "transformers"))):
        raise StartError(
            "images need Pillow and transformers: install the `vision` extra, or pass "
            "--language-model-only"
        )
    folder = settings.allowed_local_media_path
    if folder and not Path(folder).expanduser().is_dir():
        raise StartError(f"--allowed-local-media-path {folder} is not a folder")
    for domain in settings.allowed_media_domains:
        if not domain or set(domain) & set("/*@, "):
            raise StartError(f"--allowed-media-domains takes HOST or HOST:PORT, and not {domain!r}")
    largest = min(spec.max_tokens, settings.max_model_len or spec.max_tokens)
    least = {
        "encoder_cache_tokens": largest,
        "max_num_batched_tokens": largest * spec.bidirectional,
    }
    for name, tokens in least.items():
        if (getattr(settings, name) or tokens) < tokens:
            raise StartError(f"--{name.replace('_', '-')} must hold an image of {tokens} tokens")


def _with_options(config: MultimodalConfig, stored: Json, options: Json) -> Json:
    if unknown := sorted(options.keys() - config.processor_options):
        known = ", ".join(config.processor_options) or "none"
        raise StartError(f"--mm-processor-kwargs has {unknown[0]}, and this model takes: {known}")
    given = {name: value for name, value in stored.items() if value is not None}
    if not given.get("do_resize", True):
        raise StartError("an image processor without do_resize is not supported")
    return config.merged(config.merged(_RESCALING | config.processor_defaults, given), options)
