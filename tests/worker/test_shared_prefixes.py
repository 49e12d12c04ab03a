"""The ranges of KV that decoding tokens are found to share."""

import itertools

import numpy as np
import pytest

from stretto.worker.attention.shared_prefixes import MAX_NESTING, find_shared_ranges


def ranges_of(pages, tiles):
    order, ranges = find_shared_ranges(np.array(pages), np.arange(len(pages)), np.array(tiles))
    return [(sorted(order[each.first : each.stop]), each.start, each.end) for each in ranges]


def test_choices_of_two_prompts_behind_one_system_prompt():
    system, first, second = [1] * 10, [2] * 20, [3] * 20
    pages = [system + first, system + second, [4] * 30, system + first, system + second]
    assert sorted(ranges_of(pages, [30] * 5)) == [
        ([0, 1, 3, 4], 0, 10),
        ([0, 3], 10, 30),
        ([1, 4], 10, 30),
    ]


def test_pages_that_a_former_request_left_are_not_shared():
    assert ranges_of([[1] * 30] * 3, [30, 12, 0]) == [([0, 1], 0, 12)]


@pytest.mark.parametrize("seed", range(20))
def test_each_token_gets_adjacent_ranges_of_its_own_pages(seed):
    rng, fresh, pages = np.random.default_rng(seed), itertools.count(1), [[0] * 60]
    for _ in range(80):
        kept = pages[rng.integers(len(pages))][: rng.integers(61)]
        pages.append(kept + [next(fresh) for _ in range(60 - len(kept))])
    tiles, reached, nesting = rng.integers(20, 61, len(pages)), np.zeros(81, int), np.zeros(81, int)
    for tokens, start, end in ranges_of(pages, tiles):
        assert (reached[tokens] == start).all() and (tiles[tokens] >= end).all()
        assert len({tuple(pages[token][:end]) for token in tokens}) == 1
        reached[tokens] = end
        nesting[tokens] += 1
    assert 1 < nesting.max() <= MAX_NESTING
