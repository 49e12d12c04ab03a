"""Messages between a scheduler and its workers.

Two steps are in flight. A worker reports step n once it has step n+1, which may be empty, and the
scheduler sends n+1 only after the report of n-1. So before it reports n, the worker knows of every
row that ended in n-1, and drops the extra token that step n sampled for such a row.
"""

import msgspec
import numpy as np

from .control import Message
from .errors import Failure
from .options import LogprobOptions, Sampling
from .sequences import Logprobs, SamplerOutput
from .vision import EncoderWork, ImageSpan

CHECKPOINTS_PER_CHUNK = 2


class NewRequest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A sequence takes a row, for the first time or again after preemption."""

    row: int
    sequence_id: int
    token_ids: np.ndarray  # int32: the prompt, then any output so far
    prompt_len: int
    images: tuple[ImageSpan, ...] = ()
    sampling: Sampling
    logprobs: LogprobOptions | None = None
    grammar_id: int | None = None
    observers: tuple[str, ...] = ()
    adapter_slot: int = 0  # 0 for the base model
    # For a beam: the row, removed in this step, whose sequence it continues by one token.
    parent_row: int | None = None


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """A prefill chunk: adjacent known tokens of one row, whose KV is to be computed."""

    row: int
    start: int
    count: int
    samples: bool  # it reaches the row's last token, and the next token is wanted
    scored: tuple[int, int] | None = None  # the range of positions that need prompt logprobs
    pools: bool = False  # it reaches the prompt's end, and the model pools
    bidirectional: tuple[tuple[int, int], ...] = ()  # ranges of positions that all see each other


class StateChanges(msgspec.Struct, frozen=True):
    """For a model with recurrent layers. A state is named by its pages."""

    # int32 [states, 3 + pages]: a row, a number and a position, and then the pages. Number 0 is the
    # row's own state. Others are checkpoints, which the row's chunk takes at that position.
    assigned: np.ndarray
    # int32 [copies, 2, pages]: from, to. They are made in order, after `Step.copied_pages` are read
    # and before those are written.
    copies: np.ndarray


class PageTransfers(msgspec.Struct, frozen=True):
    """Copies beside the steps. Each is int32 [pages, 2]: a page of the device, and of the host."""

    loads: np.ndarray  # once the steps before this one have run
    stores: np.ndarray  # once this one has run too


class TransfersDone(Message, frozen=True):
    """How many steps' loads, and how many steps' stores, a rank has completed in all."""

    rank: int
    loads: int
    stores: int


class Step(Message, frozen=True):
    """What changed since the last step, and what to run. Its fields apply in this order."""

    removed_rows: list[int]
    ended_ids: list[int]  # sequences that have held a row and will never hold another
    evicted_grammars: list[int]
    new_requests: list[NewRequest]
    new_pages: np.ndarray  # int32 [4, pages]: page table, row, index in that row, page
    copied_pages: list[tuple[int, int]]  # from, to; all are read before any is written
    decode_rows: np.ndarray  # int32: rows that run their last token, which only the device knows
    chunks: list[Chunk]
    draft_limits: np.ndarray | None = None  # int32: the most draft tokens for each decoding row
    draft_depth: int = 0  # a model's drafts go no deeper than this; the host's may
    draft_trees: bool = False  # every row's draft is a model's tree
    states: StateChanges | None = None
    transfers: PageTransfers | None = None
    encoder: EncoderWork | None = None  # only with chunks

    @property
    def runs(self) -> bool:
        """Whether it has a forward pass. A step without one gets no report."""
        return bool(len(self.decode_rows) or self.chunks)

    @property
    def num_scheduled_tokens(self) -> int:
        drafts = 0 if self.draft_limits is None else int(self.draft_limits.sum())
        return len(self.decode_rows) + drafts + sum(chunk.count for chunk in self.chunks)

    @property
    def changes_rows(self) -> bool:
        rows = self.new_requests or self.removed_rows or self.states
        return bool(rows or self.ended_ids or self.evicted_grammars)

    def sampled_rows(self) -> np.ndarray:
        if not self.chunks:
            return self.decode_rows
        completed = np.array([chunk.row for chunk in self.chunks if chunk.samples], np.int32)
        return np.concatenate([self.decode_rows, completed])


class StepReport(Message, frozen=True):
    counts: np.ndarray  # int32: tokens that each of `Step.sampled_rows()` commits, from 0
    drawn: SamplerOutput  # `counts.sum()` tokens
    scores: list[Logprobs] = []  # prompt logprobs, one entry for each chunk that has `scored`
    failures: dict[int, Failure] = {}  # by row; such a row commits nothing
    checksum: int = 0
    mask_seconds: float = 0.0
    drafted: np.ndarray | None = None  # int32, for a step with `draft_limits`: each draft's length
    steered: list[int] = []  # the rows from which `complete_within_budget` took its first token
    shared_tokens: int = 0  # of KV, that cascade attention saved reading
    closed_thinking: int = 0  # how many rows' thinking reached its limit
    pooled: np.ndarray | None = None  # float32: a vector for each chunk that `pools`


class Checksum(Message, frozen=True):
    """What the ranks other than 0 send in place of a report: a digest of their sampled tokens."""

    rank: int
    value: int
