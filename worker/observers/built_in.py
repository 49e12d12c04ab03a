"""The observers that every server has."""

from abc import abstractmethod

import torch

from ..sampling import Batch
from .contract import Observer, PerToken

# A graph keeps its scratch memory even if no request uses the observer. To keep that small, these
# observers work on a few rows at a time.
ROWS_AT_ONCE = 64


class Statistic(Observer):
    """An observer that computes one number from the model's unmodified distribution."""

    def before_grammar(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        parts = [slice(row, row + ROWS_AT_ONCE) for row in range(0, len(logits), ROWS_AT_ONCE)]
        return torch.cat(
            [self.measure(logits[part].softmax(1, torch.float32), batch, part) for part in parts]
        )

    def after_sample(self, state: torch.Tensor, token_ids: torch.Tensor) -> PerToken:
        return PerToken(state)

    @abstractmethod
    def measure(self, probs: torch.Tensor, batch: Batch, part: slice) -> torch.Tensor: ...


class Entropy(Statistic):
    """The entropy, in nats."""

    name = "entropy"

    def measure(self, probs: torch.Tensor, batch: Batch, part: slice) -> torch.Tensor:
        # `torch.special.entr` is avoided because it compiles at its first use on a GPU.
        return -torch.xlogy(probs, probs).sum(1)


class MaskedMass(Statistic):
    """The total probability of the tokens that the grammar and `allowed_token_ids` mask."""

    name = "masked_mass"

    def measure(self, probs: torch.Tensor, batch: Batch, part: slice) -> torch.Tensor:
        return probs.masked_fill_(batch.allowed(part), 0.0).sum(1).clamp_(max=1.0)
