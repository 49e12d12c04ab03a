"""RMS norm."""

import torch

from ..loading.loader import DummyValues
from .builder import Builder
from .ops import NormWeights, Residual

_DUMMY_LOGIT_GAIN = 200  # over the root of the hidden size, it gives a trained model's peaks


class RMSNorm:
    """Call it, or pass it to `Linear.after_norm`, which may fuse it into the GEMV."""

    def __init__(self, build: Builder, scale: float = 1.0, final: bool = False) -> None:
        gain = _DUMMY_LOGIT_GAIN / build.hidden.size**0.5 if final else 1.0
        weight = build.weight({"weight": build.hidden}, dummy=DummyValues(mean=gain))
        self.weights = NormWeights(weight, build.config.rms_norm_eps, scale)
        self._ops = build.ops

    def __call__(self, x: Residual) -> torch.Tensor:
        return self._ops.add_norm(x, self.weights)
