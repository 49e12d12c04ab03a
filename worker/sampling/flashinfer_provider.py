"""The torch provider with FlashInfer's sort-free top-k and top-p.

FlashInfer's own sampling takes one seed for the whole batch, so only its filters are used.
"""

import re

import torch

from ...protocol.errors import StartError
from .provider import Batch
from .tables import Tables
from .torch_provider import TorchProvider

OLDEST_VERSION = (0, 6, 4)


class FlashInferProvider(TorchProvider):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        if not tables.needs.is_cuda:
            raise StartError("The sampling backend 'flashinfer' needs an NVIDIA GPU.")
        try:
            import flashinfer
        except ImportError as error:
            raise StartError(
                f"The sampling backend 'flashinfer' needs flashinfer-python: {error}"
            ) from error
        if tuple(map(int, re.findall(r"\d+", flashinfer.__version__)[:3])) < OLDEST_VERSION:
            raise StartError(
                "The sampling backend 'flashinfer' needs flashinfer-python "
                f"{'.'.join(map(str, OLDEST_VERSION))} or newer, not {flashinfer.__version__}."
            )
        self._filters = flashinfer.sampling

    def thresholds(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        # Each filter gives only a threshold, its lowest kept value, so that all ties are kept.
        tables, rows = self.tables, batch.rows
        top_k, top_p = tables.top_k[rows], tables.top_p[rows]
        values = values.contiguous()
        kept = self._filters.top_k_mask_logits(values, top_k.clamp(min=1).int()) > -torch.inf
        lowest = values.amax(1) + tables.min_p_gap[rows]
        lowest = torch.where(top_k > 0, torch.maximum(_least(values, kept), lowest), lowest)
        tempered = self._tempered(values, batch).masked_fill_(values < lowest[:, None], -torch.inf)
        kept = self._filters.top_p_renorm_probs(tempered.softmax(1), top_p) > 0
        nucleus = torch.minimum(_least(values, kept), values.amax(1))
        return torch.where(top_p < 1, nucleus, lowest)


def _least(values: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    return torch.where(kept, values, torch.inf).amin(1)
