"""The scales that a checkpoint may have for an FP8 KV cache."""

from collections.abc import Mapping

import torch

from ...protocol.errors import StartError
from ..loading.loader import FLOATS, ComputedSource, Needed
from ..loading.safetensors import StoredTensor

# Under an attention module: compressed-tensors' name, ModelOpt's, and two older ones.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def stored_kv_scales(prefix: str, scales: torch.Tensor) -> ComputedSource:
    """Fills `scales`, for keys and for values. Without stored ones, they are 1."""
    names = [[prefix + name.format(which) for name in _NAMES] for which in "kv"]

    def fill(stored: Mapping[str, StoredTensor] | None) -> None:
        scales.fill_(1)
        for scale, candidates in zip(scales, names, strict=True):
            if stored and (name := next((each for each in candidates if each in stored), None)):
                if not 0 < (value := stored[name][...].item()) < torch.inf:
                    raise StartError(f"{name} is {value}, but a scale must be positive")
                scale.fill_(value)

    needed = [Needed(name, ((), (1,)), FLOATS, optional=True) for each in names for name in each]
    return ComputedSource(needed, 0, fill)
