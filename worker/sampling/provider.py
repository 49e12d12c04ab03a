"""The interface between the sampler and its providers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...protocol.options import FEATURES
from .tables import Needs, Tables

# What `Provider.draw` gives in place of a token.
NO_LEGAL_TOKEN = -1
NOT_FINITE = -2  # a logit is NaN or +inf


@dataclass(frozen=True)
class Batch:
    """Maps each logit row to its sequence and its mask. All tensors are on the device."""

    tables: Tables
    rows: torch.Tensor  # int32 [logit rows]: the table row of each
    mask_index: torch.Tensor  # int32 [logit rows]: its row of `masks`, or -1
    # int32 [logit rows]: the number of draft tokens before it. They are in `tables.tokens`, after
    # the sequence's last token.
    offsets: torch.Tensor
    masks: torch.Tensor  # int32 bits, as wide as `tables.allowed`
    needs: Needs  # no row needs more than this
    padding_row: int  # the table row of padding; nothing is committed for it
    token_count: int  # the tokenizer's vocabulary size, which is the width of the logits
    max_offset: int = 0  # an upper bound on `offsets`

    @property
    def positions(self) -> torch.Tensor:
        """int32 [logit rows]: the position in its sequence of each token being sampled."""
        return self.tables.lengths[self.rows] + self.offsets

    def counts(self) -> torch.Tensor:
        """int32 [logit rows, token_count]: `tables.counts`, with the drafts that come before."""
        tables, rows = self.tables, self.rows
        counts = tables.counts[rows, : self.token_count]
        if self.max_offset:
            back = torch.arange(self.max_offset, device=rows.device)
            drafted = back < self.offsets[:, None]
            drafts = tables.tokens[rows[:, None], (tables.lengths[rows, None] + back) * drafted]
            counts.scatter_add_(1, (drafts * drafted).long(), 2 * drafted.int())
        return counts

    def asks(self, need: Needs) -> torch.Tensor:
        """bool [logit rows]: which rows have this need."""
        return self.tables.needs[self.rows] & need.value != 0

    def allowed(self, part: slice = slice(None)) -> torch.Tensor:
        """bool [logit rows, token_count]: the tokens that grammar and `allowed_token_ids` allow."""
        index, listed = self.mask_index[part], self.asks(Needs.ALLOWED)[part]
        words = torch.where(index[:, None] >= 0, self.masks[index], -1)
        words &= torch.where(listed[:, None], self.tables.allowed[self.rows[part]], -1)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=words.device)
        return (words.view(torch.uint8)[:, :, None] & bits != 0).flatten(1)[:, : self.token_count]


class Scores(NamedTuple):
    """Contiguous buffers for the columns of `protocol.sequences.Logprobs`, by logit row."""

    chosen: torch.Tensor
    ranks: torch.Tensor
    top_ids: torch.Tensor
    top: torch.Tensor
    picked: torch.Tensor


class Provider(ABC):
    """Turns logits, [rows, token_count] with any row stride, into tokens and logprobs.

    Its methods are captured in CUDA graphs, so they must not wait for the device or branch on
    its values. They never change the logits.
    """

    features: frozenset[str] = FEATURES  # the front refuses requests that use others
    # Values of `Batch.needs` that get CUDA graphs of their own, besides the graph for all needs. A
    # step replays the first variant that covers its needs.
    variants: tuple[Needs, ...] = ()

    def __init__(self, tables: Tables) -> None:
        """Raise `StartError` if this provider can't run on the tables' device."""
        self.tables = tables

    @abstractmethod
    def draw(self, logits: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        """Fill `out`, int32 [rows], with a token id, `NO_LEGAL_TOKEN` or `NOT_FINITE`."""

    def score(
        self, logits: torch.Tensor, batch: Batch, token_ids: torch.Tensor, out: Scores
    ) -> None:
        """Fill `out` for the rows that need logprobs and have a token.

        Unless all rows are in the mode `model`, this follows the `draw` of the same batch.
        """
        raise NotImplementedError(f"{type(self).__name__} declares logprobs but has no score()")

    def commit(self, batch: Batch, token_ids: torch.Tensor) -> None:
        """Append each token to its sequence, and count it for the penalties.

        A sequence with drafts gets its tokens up to and including the first that differs from its
        draft.
        """
        tables, rows, positions = self.tables, batch.rows.long(), batch.positions.long()
        drew = (token_ids >= 0) & (rows != batch.padding_row)
        # A sequence that fills its row has ended, and its token is dropped anyway.
        drew &= positions < tables.tokens.shape[1]
        if batch.max_offset:
            differs = (~drew | (token_ids != tables.tokens[rows, positions * drew])).int()
            breaks = differs.cumsum(0) - differs
            drew &= breaks == breaks[torch.arange(len(rows), device=rows.device) - batch.offsets]
        at = rows, positions * drew
        tables.tokens[at] = torch.where(drew, token_ids, tables.tokens[at])
        tables.lengths.index_add_(0, rows, drew.int())
        if batch.needs & Needs.PENALTIES:
            cells = rows * tables.counts.shape[1] + token_ids * drew
            tables.counts.view(-1).index_add_(0, cells, 2 * drew.int())
