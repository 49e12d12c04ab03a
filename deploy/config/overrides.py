"""`--hf-overrides`: fields that replace those of config.json."""

from typing import Any

import msgspec

from ...protocol.errors import StartError
from ...worker.models import registry
from .pooling import PoolingFields

# Read from config.json whatever the architecture.
_GENERAL_FIELDS = {"architectures", "model_type", "dtype", "torch_dtype", "eos_token_id"}
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")  # transformers 4's name, and 5's


def with_overrides(fields: dict[str, Any], given: str | dict[str, Any] | None) -> dict[str, Any]:
    """An override that nothing would read is refused."""
    if given is None:
        return fields
    try:
        overrides = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
    except msgspec.DecodeError as error:
        raise StartError(f"--hf-overrides must be a JSON object: {error}") from None
    if isinstance(nested := overrides.get("text_config"), dict):  # `fields` has been flattened
        overrides = {
            name: value for name, value in overrides.items() if name != "text_config"
        } | nested
    merged = _without_old_rope(fields, overrides) | overrides
    architecture = registry.architecture_of(merged)
    known = {*registry.model_class(architecture).Config.__struct_fields__, *_GENERAL_FIELDS}
    known.update(PoolingFields.__struct_fields__)
    if unknown := sorted(overrides.keys() - known):
        raise StartError(f"--hf-overrides: {architecture} has no use for {unknown[0]}")
    return merged


def _without_old_rope(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Move what isn't about scaling to the top level, where either spelling can override it."""
    fields = dict(fields)
    for name in _ROPE_FIELDS[::-1]:
        if isinstance(rope := fields.get(name), dict):
            fields[name] = rope = dict(rope)
            for kept in ("rope_theta", "partial_rotary_factor"):
                if kept in rope:
                    fields[kept] = rope.pop(kept)
        if overrides.keys() & _ROPE_FIELDS:
            fields.pop(name, None)
    return fields
