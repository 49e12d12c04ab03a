"""Scheduler ↔ worker.

A worker reports step n only once it has step n+1, which may be empty, and the scheduler sends
n+1 only after the report of n-1. So before reporting n, the worker knows of every row that
ended in n-1, and drops the token that it drew for it while running ahead.
"""

import msgspec
import numpy as np

from .control import Message
from .errors import Failure
from .options import LogprobOptions, Sampling
from .sequences import Logprobs, SamplerOutput


class NewRequest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A sequence takes a row, for the first time or again after preemption."""

    row: int
    sequence_id: int
    token_ids: np.ndarray  # int32: the prompt, then any output so far
    prompt_len: int
    sampling: Sampling
    logprobs: LogprobOptions | None = None
    grammar_id: int | None = None
    observers: tuple[str, ...] = ()
    # For a beam: the row, vacated in this step, whose sequence it continues by one token.
    parent_row: int | None = None


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """A run of known tokens whose KV is to be computed."""

    row: int
    start: int
    count: int
    samples: bool  # it reaches the row's last token, and the next one is wanted
    scored: tuple[int, int] | None = None  # the range of prompt positions to score


class Step(Message, frozen=True):
    """Only what changed. Its fields apply in this order."""

    removed_rows: list[int]
    ended_ids: list[int]  # sequences that have had a seat and will never have another
    evicted_grammars: list[int]
    new_requests: list[NewRequest]
    new_pages: np.ndarray  # int32 [3, pages]: row, index in that row's page table, page
    copied_pages: list[tuple[int, int]]  # from, to; all are read before any is written
    decode_rows: np.ndarray  # int32: rows that run from their last token, wherever that is
    chunks: list[Chunk]
    # int32: the longest draft for each decoding row. Such a step waits for the one before it.
    draft_limits: np.ndarray | None = None

    @property
    def runs(self) -> bool:
        """A step that runs nothing gets no report."""
        return bool(len(self.decode_rows) or self.chunks)

    @property
    def num_scheduled_tokens(self) -> int:
        drafts = 0 if self.draft_limits is None else int(self.draft_limits.sum())
        return len(self.decode_rows) + drafts + sum(chunk.count for chunk in self.chunks)

    @property
    def changes_rows(self) -> bool:
        return bool(
            self.new_requests or self.removed_rows or self.ended_ids or self.evicted_grammars
        )

    def sampled_rows(self) -> np.ndarray:
        if not self.chunks:
            return self.decode_rows
        completed = np.array([chunk.row for chunk in self.chunks if chunk.samples], np.int32)
        return np.concatenate([self.decode_rows, completed])


class StepReport(Message, frozen=True):
    counts: np.ndarray  # int32: tokens that each of `Step.sampled_rows()` commits, from 0
    drawn: SamplerOutput  # `counts.sum()` tokens
    scores: list[Logprobs] = []  # one for each chunk that scores
    failures: dict[int, Failure] = {}  # by row; such a row commits nothing
    checksum: int = 0
    mask_seconds: float = 0.0
    drafted: np.ndarray | None = None  # int32, for a step with `draft_limits`: each draft's length


class Checksum(Message, frozen=True):
    """What the other ranks send in place of a report: a digest of the tokens that they drew."""

    rank: int
    value: int
