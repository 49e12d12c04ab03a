"""The providers written in plain torch. They run on any device."""

from dataclasses import replace

import numpy as np
import torch

from ...protocol.options import FEATURES
from . import noise
from .provider import NO_LEGAL_TOKEN, NOT_FINITE, Batch, Provider, Scores
from .tables import MASKED, SAMPLED, TEMPERED, Needs, Tables


class TorchProvider(Provider):
    """The reference provider.

    Temperature is applied last, to differences from the best logit, so that it can't overflow.
    """

    variants: tuple[Needs, ...] = (Needs(0), Needs.NOISE, Needs.NOISE | Needs.FILTERS)

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._thresholds = torch.zeros_like(tables.scale)  # of the last draw, by logit row

    def draw(self, logits: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        values = self._adjusted(self._masked(logits.float(), batch), batch)
        best, token_ids = values.amax(1), _argmax(values)
        broken = ~(logits.amax(1) < torch.inf) | ~(best < torch.inf)
        empty = best == -torch.inf
        thresholds = self._thresholds[: len(values)].fill_(-torch.inf)
        if batch.needs & Needs.FILTERS:
            values = values.masked_fill((broken | empty)[:, None], 0.0)
            thresholds.copy_(self.thresholds(values, batch))
            values.masked_fill_(values < thresholds[:, None], -torch.inf)
        if batch.needs & Needs.NOISE:
            exp_noise = noise.exponential_noise(
                self.tables.seed[batch.rows], batch.positions, batch.token_count
            )
            # Gumbel-max: minus the log of exponential noise is Gumbel noise.
            sampled = self._tempered(values, batch).sub_(exp_noise.log_())
            token_ids = torch.where(batch.asks(Needs.NOISE), _argmax(sampled), token_ids)
        out.copy_(token_ids).masked_fill_(empty, NO_LEGAL_TOKEN).masked_fill_(broken, NOT_FINITE)

    def probabilities(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The distribution that `draw` samples from. It is one-hot for a greedy row."""
        values = self._filtered(logits, batch)
        one_hot = torch.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1.0)
        softmax = self._tempered(values, batch).softmax(1)
        return torch.where(batch.asks(Needs.NOISE)[:, None], softmax, one_hot)

    def support(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """bool: the tokens that `draw` may give."""
        values = self._filtered(logits, batch)
        greedy = torch.arange(batch.token_count, device=values.device) == values.argmax(1)[:, None]
        return torch.where(batch.asks(Needs.NOISE)[:, None], values > -torch.inf, greedy)

    def thresholds(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The lowest value that min_p, top_k and top_p keep in each row."""
        tables, rows = self.tables, batch.rows
        ordered = _descending(values)
        kth = ordered.gather(1, (tables.top_k[rows, None] - 1) % batch.token_count)
        lowest = torch.maximum(ordered[:, :1] + tables.min_p_gap[rows, None], kth)
        mass = self._tempered(ordered, batch).exp_().masked_fill_(ordered < lowest, 0.0).cumsum(1)
        top_p = tables.top_p[rows, None]
        last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        return torch.where(top_p < 1, torch.maximum(ordered.gather(1, last), lowest), lowest)[:, 0]

    def score(
        self, logits: torch.Tensor, batch: Batch, token_ids: torch.Tensor, out: Scores
    ) -> None:
        mode = self.tables.mode[batch.rows, None]
        values = logits.float()
        values = torch.where(mode >= MASKED, self._masked(values, batch), values)
        if batch.needs & Needs.ADJUSTED_LOGPROBS:
            values = torch.where(mode >= TEMPERED, self._adjusted(values, batch), values)
            cut = (mode == SAMPLED) & (values < self._thresholds[: len(values), None])
            values.masked_fill_(cut, -torch.inf)
        scale = torch.where(mode >= TEMPERED, self.tables.scale[batch.rows, None], 1.0)
        logprobs = (values - values.amax(1, keepdim=True)).mul_(scale).log_softmax(1)
        chosen = token_ids[:, None]
        out.chosen.copy_(_look_up(logprobs, chosen)[:, 0])
        out.ranks.copy_(1 + (values > _look_up(values, chosen)).sum(1))
        top_ids = _top_ids(values, min(out.top.shape[1], batch.token_count))
        out.top_ids[:, : top_ids.shape[1]] = top_ids
        out.top[:, : top_ids.shape[1]] = logprobs.gather(1, top_ids)
        out.picked.copy_(_look_up(logprobs, self.tables.picked_ids[batch.rows]))

    def _filtered(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        values = self._adjusted(self._masked(logits.float(), batch), batch)
        values = values.masked_fill(~values.amax(1, keepdim=True).isfinite(), 0.0)
        if batch.needs & Needs.FILTERS:
            values.masked_fill_(values < self.thresholds(values, batch)[:, None], -torch.inf)
        return values

    def _masked(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        if batch.needs & (Needs.GRAMMAR | Needs.ALLOWED):
            return torch.where(batch.allowed(), values, -torch.inf)
        return values

    def _adjusted(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Apply the logit bias and penalties, and remove bad words and suppressed stop ids."""
        tables, rows, width = self.tables, batch.rows, batch.token_count
        if batch.needs & Needs.BIAS:
            biased = values + tables.bias[rows, :width]
            values = torch.where(batch.asks(Needs.BIAS)[:, None], biased, values)
        if batch.needs & Needs.PENALTIES:
            counts = batch.counts() * batch.asks(Needs.PENALTIES)[:, None]
            repetition, outputs = tables.repetition[rows, None], counts >> 1
            penalised = torch.where(values > 0, values / repetition, values * repetition)
            penalised -= tables.frequency[rows, None] * outputs
            penalised -= tables.presence[rows, None] * (outputs > 0)
            values = torch.where(counts > 0, penalised, values)
        if batch.needs & (Needs.BAD_WORDS | Needs.HOLD):
            values = values.masked_fill(self._banned(batch), -torch.inf)
        return values

    def _banned(self, batch: Batch) -> torch.Tensor:
        tables, rows, positions = self.tables, batch.rows, batch.positions[:, None]
        ids, spans = tables.bad_ids[rows], tables.bad_spans[rows].long()
        places = positions - spans
        earlier = tables.tokens[rows[:, None], places.clamp(0, tables.tokens.shape[1] - 1)]
        differs = (spans > 0) & ((earlier != ids) | (places < tables.prompt_len[rows, None]))
        misses = differs.cumsum(1) - differs.long()
        starts = torch.arange(ids.shape[1], device=ids.device) + spans.clamp(max=0)
        completes = (spans <= 0) & (misses == misses.gather(1, starts.clamp(min=0)))
        completes &= batch.asks(Needs.BAD_WORDS)[:, None]
        bad = _marked(ids, completes, batch.token_count)

        early = batch.asks(Needs.HOLD)[:, None] & (positions < tables.held_until[rows, None])
        both = bad | _marked(tables.held_ids[rows], early, batch.token_count)
        # If the grammar allows only suppressed ids, the grammar wins.
        nothing_left = batch.asks(Needs.GRAMMAR) & ~(batch.allowed() & ~both).any(1)
        return torch.where(nothing_left[:, None], bad, both)

    def _tempered(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (values - values.amax(1, keepdim=True)).mul_(self.tables.scale[batch.rows, None])


class GreedyProvider(TorchProvider):
    """For servers that must never sample."""

    features = FEATURES - {"temperature", "top_k", "top_p", "min_p"}
    variants = (Needs(0),)

    def draw(self, logits: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        super().draw(
            logits, replace(batch, needs=batch.needs & ~(Needs.NOISE | Needs.FILTERS)), out
        )


def _argmax(values: torch.Tensor) -> torch.Tensor:
    """The first among ties. On a CPU, torch's is not vectorised."""
    return values.argmax(1) if values.is_cuda else torch.from_numpy(values.numpy().argmax(1))


def _descending(values: torch.Tensor) -> torch.Tensor:
    if values.is_cuda:
        return values.sort(1, descending=True).values
    return torch.from_numpy(np.sort(values.numpy())).flip(1)  # torch's sort is not vectorised


def _look_up(values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Gather `ids` from each row, with -inf for an id outside the vocabulary."""
    inside = (ids >= 0) & (ids < values.shape[1])
    return values.gather(1, (ids * inside).long()).masked_fill_(~inside, -torch.inf)


def _marked(ids: torch.Tensor, wanted: torch.Tensor, width: int) -> torch.Tensor:
    marks = torch.zeros(len(ids), width + 1, dtype=torch.bool, device=ids.device)
    columns = torch.where(wanted & (ids >= 0) & (ids < width), ids, width)
    return marks.scatter_(1, columns.long(), True)[:, :width]


def _top_ids(values: torch.Tensor, count: int) -> torch.Tensor:
    """The indices of `topk`, but with ties in order of id, which `topk` doesn't promise."""
    bits = (values + 0.0).view(torch.int32)  # adding 0.0 turns -0.0 into 0.0
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    return keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(count).indices
