"""The embedding and the LM head. Each rank holds an equal part of the vocabulary."""

import torch

from ..loading.loader import DUMMY_MATRIX, DummyValues, Source
from .builder import Axis, Builder
from .ops import LinearWeights

_DUMMY_UNTIED = DummyValues(std=8.0)  # large, so that tokens differ enough to spread over experts
_SUPPRESSED_LOGIT = -1e4  # finite, so that logprobs and `allowed_token_ids` need no special case


def _vocab_axis(build: Builder) -> Axis:
    """The last rank's part may reach past the vocabulary."""
    size, ranks = build.config.vocab_size, build.parallel.size
    return Axis(size, build.shard(-(-size // ranks) * ranks).part)


class Embedding:
    def __init__(self, build: Builder, scale: float = 1.0, size: int | None = None) -> None:
        self._vocab, self._scale, self._parallel = _vocab_axis(build), scale, build.parallel
        dummy = DUMMY_MATRIX if build.config.tie_word_embeddings else _DUMMY_UNTIED
        self.name = f"{build.prefix}weight"
        self.weight = build.weight(
            [("weight", self._vocab)], Axis.whole(size or build.hidden.size), dummy=dummy
        )

    def __call__(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self._parallel.connected:
            own_ids = token_ids - self._vocab.part.start
            inside = own_ids.clamp(0, len(self.weight) - 1)
            found = self.weight.index_select(0, inside)
            found = self._parallel.all_reduce(found.masked_fill_((inside != own_ids)[:, None], 0))
        else:
            found = self.weight.index_select(0, token_ids)
        return found if self._scale == 1 else found.mul_(self._scale)


class LMHead:
    def __init__(self, build: Builder, embedding: Embedding) -> None:
        config, name, vocab = build.config, f"{build.prefix}weight", _vocab_axis(build)
        self._ops, self._parallel, self._soft_cap = build.ops, build.parallel, config.logit_soft_cap
        if config.tie_word_embeddings:
            self._weight = embedding.weight
            build.parts.weights.skip(name)  # some checkpoints store a copy
        else:
            self._weight = build.empty(len(vocab.part), build.hidden.size)
            shape, part = (vocab.size, build.hidden.size), (vocab.as_slice(),)
            names = [name, embedding.name] if config.head_may_be_tied else [name]
            build.parts.weights.add_alternatives(
                *([Source(each, shape, part, self._weight, DUMMY_MATRIX)] for each in names)
            )
        build.parts.head_weights += self._weight.numel()
        ids, device = config.suppress_tokens, build.tables.device
        self._suppressed = torch.tensor(ids, device=device) if ids else None

    def __call__(self, hidden: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        """Write the logits to `buffer`'s first rows. Every rank gets all, since each samples."""
        logits, head = buffer[: len(hidden)], LinearWeights(self._weight[: buffer.shape[1]], None)
        if self._parallel.connected:
            logits.copy_(
                self._parallel.all_gather(self._ops.linear(hidden, head))[:, : logits.shape[1]]
            )
        else:
            self._ops.linear(hidden, head, logits)
        if self._soft_cap:
            logits = self._ops.soft_cap(logits, self._soft_cap)
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, _SUPPRESSED_LOGIT)
        return logits
