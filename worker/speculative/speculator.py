"""Drafts that a model makes on the device, from tokens that the host hasn't seen yet.

They are drafted at the start of their own step, and written to the rows' tables, where the target's
forward pass finds them. The host knows only how many there are until their copy arrives, which is
while that forward pass runs.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ...protocol.settings import EngineConfig
from ...protocol.steps import Step
from ..forward_batch import TokenInputs
from ..kv_cache import KVCache
from ..model_runner import ModelRunner
from ..sampling.drafts import Drafts
from ..sampling.sampler import Sampler
from ..sampling.tables import EVERYTHING, Needs
from ..transfer import Event, to_host, upload

# The lines of a batch's inputs, which are int32 [lines, depth, rows]: two `TokenInputs`, for the
# token that is run and for the draft that is sampled after it, and then `Drafts.sources`.
_RUN, _DRAFT, _SOURCES = slice(0, 4), slice(4, 8), 8


@dataclass
class PendingChains:
    """Chains of draft tokens, on their way to the host."""

    index: np.ndarray  # of the rows that have one, among the step's decoding rows
    lengths: np.ndarray
    sources: np.ndarray  # [depth, chains]
    token_ids: torch.Tensor  # [depth, padded chains]; negative if none could be sampled
    event: Event

    def lay_out(self, rows: np.ndarray) -> Drafts:
        """Their logit rows among the step's `rows`, without their tokens."""
        counts = np.ones(len(rows), np.int32)
        counts[self.index] += self.lengths
        offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        unknown = np.full((2, len(offsets)), -1, np.int32)
        return Drafts(rows.repeat(counts), offsets.astype(np.int32), *unknown)

    def fill_in(self, drafts: Drafts) -> Drafts:
        """Wait for the tokens of the drafts from `lay_out`."""
        chains, (token_ids, sources) = self.collect(), np.full((2, len(drafts.rows)), -1, np.int32)
        planned, at = (
            np.arange(chains.shape[1]) < self.lengths[:, None],
            drafts.offsets.nonzero()[0],
        )
        token_ids[at] = chains[planned]
        sources[at - 1] = np.where(chains >= 0, self.sources.T, -1)[planned]
        return replace(drafts, token_ids=token_ids, sources=sources)

    def collect(self) -> np.ndarray:
        """[chains, depth], padded with -1."""
        self.event.wait()
        token_ids = self.token_ids.numpy()[:, : len(self.index)].T
        present = (token_ids >= 0) & (np.arange(token_ids.shape[1]) < self.lengths[:, None])
        return np.where(np.logical_and.accumulate(present, 1), token_ids, -1)


class Speculator(ABC):
    """Each batch size has a graph for each depth, so that a step may stop at any depth."""

    def __init__(
        self, config: EngineConfig, target: ModelRunner, sampler: Sampler, kv_cache: KVCache
    ) -> None:
        self.kv_cache, self.is_sampled_apart = kv_cache, config.uses_rejection_sampling
        self._target, self._sampler, self._tables = target, sampler, target.tables
        self._depth, self._max_tokens_verified = config.draft_depth, config.drafting_rows
        most = self._max_chains = min(config.max_num_seqs, config.drafting_rows // 2)
        self._sizes = [size for size in target.graphs.sizes if size < most] + [most]
        self._inputs: dict[int, torch.Tensor] = {}  # by batch size
        self._uploaded: dict[int, bytes] = {}
        self._sources: dict[int, np.ndarray] = {}
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}  # by batch size and depth

    @abstractmethod
    def _fill_logits(self, inputs: TokenInputs, depth: int) -> None:
        """Run the token at this depth, where 0 is each row's last. Graphs capture it."""

    def before_changes(self, step: Step) -> None:  # noqa: B027
        """The step's changes to rows and pages are about to be applied."""

    def after_forward(self, step: Step) -> None:  # noqa: B027
        """The target's forward pass has been launched."""

    def replaced(self, rows: list[int], lengths: list[int]) -> None:  # noqa: B027
        """These rows verify drafts of these lengths that the host has made, in place of ours."""

    def capture(self) -> None:
        """Without graphs, this still compiles the kernels."""
        nothing = np.zeros(0, np.int32)
        sizes = self._sizes if self._tables.device.type == "cuda" else []
        for smaller, size in reversed([*itertools.pairwise([0, *sizes])]):
            self._upload(size, nothing, nothing)
            for depth in range(min(self._depth, self._max_tokens_verified // (smaller + 1) - 1)):
                work = partial(self._draft, size, depth, EVERYTHING)
                self._graphs[size, depth] = self._target.graphs.capture(work)
                self._graphs[size, depth]()

    def launch(self, rows: np.ndarray, lengths: np.ndarray) -> PendingChains | None:
        """Draft so many tokens for each row."""
        if not len(index := lengths.nonzero()[0]):
            return None
        rows, lengths, size = rows[index], lengths[index], len(index)
        if graphs := self._target.graphs.enabled:
            size = self._sizes[bisect.bisect_left(self._sizes, size)]
        self._upload(size, rows, lengths)
        for depth in range(deepest := lengths.max()):
            if graphs:
                self._graphs[size, depth]()
            else:
                self._draft(size, depth, self._sampler.needs_of(rows))
        drafted = to_host(self._inputs[size][_DRAFT.stop - 1, :deepest])
        sources = self._sources[size][:deepest]
        return PendingChains(index, lengths, sources, drafted, Event(self._tables.device))

    def _draft(self, size: int, depth: int, needs: Needs) -> None:
        lines = self._inputs[size][:, depth, :size]
        run, draft = TokenInputs(lines[_RUN]), TokenInputs(lines[_DRAFT])
        self._fill_logits(run, depth)
        self._sampler.propose(run, lines[_SOURCES], needs, draft.draft_ids)
        self._target.builder.ops.prepare_inputs(self._tables, draft)  # writes them to their rows

    def _upload(self, size: int, rows: np.ndarray, lengths: np.ndarray) -> None:
        """A row is padding at the depths beyond its length, since its table may end there."""
        if (content := rows.tobytes() + lengths.tobytes()) == self._uploaded.get(size):
            return
        depths = np.arange(self._depth)[:, None]
        active, sources = depths < lengths, np.full((self._depth, len(rows)), -1, np.int32)
        sources[active] = np.arange(np.count_nonzero(active))
        inputs = np.empty((_SOURCES + 1, self._depth, -(-size // 4) * 4), np.int32)
        inputs.T[:] = *[self._tables.padding_row, 0, 1, -1] * 2, -1
        used = inputs[:, :, : len(rows)]
        for lines, offsets in ((used[_RUN], depths), (used[_DRAFT], depths + 1)):
            lines[0], lines[1] = np.where(active, rows, self._tables.padding_row), offsets * active
        used[_SOURCES] = sources
        if size not in self._inputs:
            self._inputs[size] = self._tables.lengths.new_empty(inputs.shape)
        upload(self._inputs[size], inputs)
        self._uploaded[size], self._sources[size] = content, sources
