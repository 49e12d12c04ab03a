"""Resolves a request's `model` and `lora_path` to the base model or a LoRA adapter."""

from collections.abc import Callable, Collection
from typing import Any

from ....protocol.errors import RequestError

_MAX_LISTED = 20


class ModelNames:
    def __init__(self, base_names: list[str], adapters: Callable[[], Collection[str]]) -> None:
        self._base_names = base_names
        self.adapters = adapters  # the names of those that are loaded now

    def adapter_of(self, model: str | None, lora_path: Any = None) -> str:
        """Return the adapter's name, or "" for the base model."""
        adapter = self._in_model(model) if model and model not in self._base_names else ""
        if not lora_path:
            return adapter
        if not isinstance(lora_path, str) or lora_path not in self.adapters():
            raise RequestError(
                f"`lora_path` must be the name of a loaded adapter, and not {lora_path!r:.200}. "
                f"This server has {_listed([*self.adapters()]) or 'none'}.",
                "lora_path",
            )
        if adapter not in ("", lora_path):
            raise RequestError("`model` and `lora_path` name different adapters.", "lora_path")
        return lora_path

    def _in_model(self, model: str) -> str:
        """SGLang's clients write BASE:ADAPTER."""
        adapters = self.adapters()
        for name in (model, *(model.removeprefix(f"{base}:") for base in self._base_names)):
            if name in adapters:
                return name
        served = _listed([*self._base_names, *adapters])
        raise RequestError(
            f"The model {model[:200]!r} does not exist. This server has {served}.", "model", 404
        )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more
