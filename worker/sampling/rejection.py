"""Speculative rejection sampling, for drafts that were sampled from a draft model.

A deterministic draft, such as an n-gram's, needs none. Accepting it with its probability, and
otherwise sampling among the other tokens, is the same as sampling as usual and comparing.
"""

import torch

from . import noise
from .provider import Batch
from .tables import Tables
from .torch_provider import TorchProvider


class RejectionSampler:
    """Corrects the tokens of any provider, using the `torch` provider's probabilities."""

    def __init__(self, tables: Tables, token_count: int, rows: int) -> None:
        self._provider = TorchProvider(tables)
        self._draft_probs = torch.zeros(rows, token_count, device=tables.needs.device)

    def keep(self, logits: torch.Tensor, batch: Batch, places: torch.Tensor) -> None:
        """Store the draft model's distributions, for `correct`."""
        self._draft_probs[places] = self._provider.probabilities(logits, batch)

    def correct(
        self, logits: torch.Tensor, batch: Batch, sources: torch.Tensor, token_ids: torch.Tensor
    ) -> None:
        """Accept a draft with probability p/q, or else sample from the residual max(p - q, 0).

        p is the target model's distribution, and q the draft model's.
        """
        tables, positions = batch.tables, batch.positions
        p, q = self._provider.probabilities(logits, batch), self._draft_probs[sources]
        drafts = tables.tokens[batch.rows, positions.clamp(max=tables.tokens.shape[1] - 1)]
        at, seeds = drafts.clamp(max=batch.token_count - 1).long()[:, None], tables.seed[batch.rows]
        kept = noise.acceptance(seeds, positions) * q.gather(1, at)[:, 0] < p.gather(1, at)[:, 0]
        exp_noise = noise.exponential_noise(
            seeds, positions, batch.token_count, noise.RESIDUAL_NOISE
        )
        best, others = p.sub_(q).clamp_(min=0).div_(exp_noise).max(1)
        # If rounding leaves the residual empty, keep the provider's own token.
        corrected = torch.where(kept, drafts, torch.where(best > 0, others.int(), token_ids))
        token_ids.copy_(torch.where((sources >= 0) & (token_ids >= 0), corrected, token_ids))
