"""Finds the prefixes that decoding tokens share, from their page tables.

Rows that have the same page at one index have the same tokens up to it, so they form a tree.
Sorting their pages puts each subtree's rows next to each other.
"""

from typing import NamedTuple

import numpy as np

MAX_NESTING = 4  # shared ranges for one token
MIN_SAVING = 8  # tiles that a range must save reading


class SharedRange(NamedTuple):
    """The tokens `order[first:stop]` share the KV tiles from `start` to `end`."""

    first: int
    stop: int
    start: int
    end: int

    @property
    def saving(self) -> int:
        return (self.stop - self.first - 1) * (self.end - self.start)


def find_shared_ranges(
    pages: np.ndarray,  # [rows, tiles]: the last page of each tile of KV
    rows: np.ndarray,  # of each token
    tiles: np.ndarray,  # that each token could share
) -> tuple[np.ndarray, list[SharedRange]]:
    """An order of the tokens that share, and their ranges. A range comes before those inside it."""
    (tokens,) = tiles.nonzero()
    _, kinds, counts = np.unique(pages[rows[tokens], 0], return_inverse=True, return_counts=True)
    if not len(tokens := tokens[counts[kinds] > 1]):
        return tokens, []
    width = int(tiles[tokens].max())
    keys = np.zeros((len(tokens), width + 1), np.int32)
    keys[:, :width] = pages[rows[tokens], :width]
    # What lies beyond a token's tiles, such as a former request's pages, matches no other's.
    np.copyto(keys, -1 - tokens[:, None], where=np.arange(width + 1) >= tiles[tokens, None])
    order = keys.view(f"V{keys.strides[0]}")[:, 0].argsort()
    keys = keys[order]
    common = (keys[1:] != keys[:-1]).argmax(1).tolist()  # tiles, with the next in order

    ranges, subtrees = [], [(0, len(order), 0, 0)]
    while subtrees:
        first, stop, start, nesting = subtrees.pop()
        within = common[first : stop - 1]
        shared = SharedRange(first, stop, start, min(within))
        # A short range is left to the subtrees, which have few levels to spend.
        is_long = 8 * (shared.end - start) >= max(within) - start
        if shared.saving >= MIN_SAVING and is_long:
            ranges.append(shared)
            start, nesting = shared.end, nesting + 1
        if nesting < MAX_NESTING:
            cuts = [first + i + 1 for i, length in enumerate(within) if length == shared.end]
            bounds = zip([first, *cuts], [*cuts, stop], strict=True)
            subtrees += [(a, b, start, nesting) for a, b in bounds if b - a > 1]
    return tokens[order], ranges
