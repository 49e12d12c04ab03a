"""A step's draft tokens, laid out as logit rows."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Drafts:
    """A sequence's run is the logit row of its last token, and then one for each draft token.

    All fields are int32, with one entry for each logit row.
    """

    rows: np.ndarray  # the table row
    offsets: np.ndarray  # the number of draft tokens up to it: its depth
    # The draft token that is this row's input. -1 at offset 0, and after the end of a draft that
    # turned out shorter than its run: such a row is unused.
    token_ids: np.ndarray
    # For rejection sampling: the row that stores the draft model's distribution of the next draft
    # token, or -1 if no draft model sampled it.
    sources: np.ndarray
    # For trees: the logit row of its parent, which comes earlier. A root has its own.
    parents: np.ndarray | None = None

    @staticmethod
    def of(rows: np.ndarray, drafts: np.ndarray, sources: np.ndarray | None = None) -> "Drafts":
        """Each row has a line of `drafts` and of `sources`, padded with at least one -1."""
        token_ids = drafts[:, np.arange(-1, drafts.shape[1] - 1)]
        used = token_ids >= 0
        used[:, 0] = True
        lines, offsets = used.nonzero()
        sources = np.full(len(lines), -1, np.int32) if sources is None else sources[used]
        return Drafts(rows[lines], offsets.astype(np.int32), token_ids[used], sources)

    def cut(self, logit_row: int) -> None:
        """Drop this row's draft token, and those after it. Rejection sampling still judges it."""
        end = logit_row + 1  # in a tree, its descendants are never reached
        while self.parents is None and end < len(self.offsets) and self.offsets[end]:
            end += 1
        self.token_ids[logit_row:end] = -1

    @property
    def used(self) -> np.ndarray:
        used: np.ndarray = (self.offsets == 0) | (self.token_ids >= 0)
        return used

    @property
    def places(self) -> np.ndarray:
        """Each logit row's index within its run, which is where the forward pass puts its KV."""
        if self.parents is None:
            return self.offsets
        index = np.arange(len(self.rows), dtype=np.int32)
        places: np.ndarray = index - np.maximum.accumulate(index * (self.offsets == 0))
        return places

    def reached(self, drawn: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """The logit rows whose ancestors are all valid, and sampled the drafts on their way."""
        if (parents := self.parents) is not None:
            on_branch: np.ndarray = valid[parents] & (drawn[parents] == self.token_ids)
            on_branch |= self.offsets == 0
            for _ in range(self.offsets.max() - 1):
                on_branch &= on_branch[parents]
            return on_branch
        breaks = np.zeros(len(drawn), np.int32)
        (~valid[:-1] | (drawn[:-1] != self.token_ids[1:])).cumsum(out=breaks[1:])
        reached: np.ndarray = breaks == breaks[np.arange(len(breaks)) - self.offsets]
        return reached

    def per_run(self, flags: np.ndarray) -> np.ndarray:
        """The number of set flags in each run."""
        return np.add.reduceat(flags, (self.offsets == 0).nonzero()[0], dtype=np.int32)

    def of_runs(self, starts: np.ndarray) -> list[list[int]]:
        """The drafts of the runs that start at these logit rows."""
        token_ids = [*self.token_ids.tolist(), -1]
        return [token_ids[at : token_ids.index(-1, at)] for at in (starts + 1).tolist()]
