"""Chain rejection sampling, for drafts that a model drew from a distribution of its own.

A certain draft needs none: keeping it with its probability, and otherwise drawing among the
other tokens, is the same as drawing as usual and comparing.
"""

import torch

from . import noise
from .provider import Batch
from .tables import Tables
from .torch_provider import TorchProvider


class Rejection:
    """Corrects any provider's draws, with the `torch` provider's probabilities."""

    def __init__(self, tables: Tables, token_count: int, rows: int) -> None:
        self._provider = TorchProvider(tables)
        self._drafted_from = torch.zeros(rows, token_count, device=tables.needs.device)

    def keep(self, logits: torch.Tensor, batch: Batch, places: torch.Tensor) -> None:
        """Remember the draft model's distributions."""
        self._drafted_from[places] = self._provider.probabilities(logits, batch)

    def correct(
        self, logits: torch.Tensor, batch: Batch, sources: torch.Tensor, token_ids: torch.Tensor
    ) -> None:
        """Keep a draft with probability p/q, or else draw from what p has over q."""
        tables, positions = batch.tables, batch.positions
        p, q = self._provider.probabilities(logits, batch), self._drafted_from[sources]
        drafts = tables.tokens[batch.rows, positions.clamp(max=tables.tokens.shape[1] - 1)]
        at, seeds = drafts.clamp(max=batch.token_count - 1).long()[:, None], tables.seed[batch.rows]
        kept = noise.acceptance(seeds, positions) * q.gather(1, at)[:, 0] < p.gather(1, at)[:, 0]
        exp_noise = noise.exponential_noise(
            seeds, positions, batch.token_count, noise.RESIDUAL_NOISE
        )
        best, others = p.sub_(q).clamp_(min=0).div_(exp_noise).max(1)
        # Where rounding leaves p nothing over q, the provider's own draw stands.
        corrected = torch.where(kept, drafts, torch.where(best > 0, others.int(), token_ids))
        token_ids.copy_(torch.where((sources >= 0) & (token_ids >= 0), corrected, token_ids))
