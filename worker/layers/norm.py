"""RMS norms."""

import torch

from ..loading.loader import DUMMY_ONES, DummyValues
from .builder import Axis, Builder
from .ops import NormWeights, Residual

_DUMMY_LOGIT_GAIN = 200  # over the root of the hidden size, it gives a trained model's peaks


class RMSNorm:
    """Call it, or pass it to `Linear.after_norm`, which may fuse it into the GEMV."""

    def __init__(
        self,
        build: Builder,
        scale: float = 1.0,
        *,
        size: int | None = None,  # by default, the hidden size
        name: str = "weight",
        final: bool = False,
    ) -> None:
        config, self._ops = build.config, build.ops
        gain = _DUMMY_LOGIT_GAIN / config.hidden_size**0.5 if final else 1.0
        axis = Axis.whole(size or config.hidden_size)
        weight = build.weight([(name, axis)], dummy=DummyValues(mean=gain - config.norm_offset))
        self.weights = NormWeights(weight, config.rms_norm_eps, scale, config.norm_offset)

    def __call__(self, x: Residual) -> torch.Tensor:
        return self._ops.add_norm(x, self.weights)

    def add_to(
        self, x: Residual, update: Residual, multiplier: torch.Tensor | None = None
    ) -> Residual:
        """A norm after a sublayer: (`x` + the norm of `update`) * the scalar `multiplier`."""
        assert x.pending is None
        return Residual(self._ops.add_norm(update, self.weights, x.stream, multiplier))


class AllHeadsNorm:
    """An RMS norm over all query heads together, and one over all key heads, across the ranks."""

    def __init__(self, build: Builder, queries: Axis, keys: Axis) -> None:
        self._ops, self._parallel, self._eps = build.ops, build.parallel, build.config.rms_norm_eps
        self._weights = [
            build.weight([(f"{name}_norm.weight", axis)], dummy=DUMMY_ONES)
            for name, axis in (("q", queries), ("k", keys))
        ]

    def __call__(self, qkv: torch.Tensor) -> None:
        """In place, on [tokens, this rank's queries, keys and values]."""
        widths = [len(weight) for weight in self._weights]
        parts = qkv[:, : sum(widths)].split(widths, dim=1)
        means = torch.stack([self._ops.mean_square(part) for part in parts])
        # Ranks hold equally many heads, replicated or not, so the mean of their means is right.
        scales = (self._parallel.all_reduce(means) / self._parallel.size + self._eps).rsqrt()
        for part, scale, weight in zip(parts, scales, self._weights, strict=True):
            part.copy_(part * scale[:, None] * weight)
