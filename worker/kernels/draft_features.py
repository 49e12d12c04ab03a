"""Stores and finds a draft head's features. `speculative.head_cache` describes the two stores."""

import triton
import triton.language as tl

from .pdl import pdl_launch_dependents, pdl_wait


@triton.jit(do_not_specialize=["count"])
def store_features(
    features,
    rows,
    positions,
    slots,
    store,
    count,
    PERIOD: tl.constexpr,  # the ring's length, or with `slots` the page's
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With `slots`, the features of each page's last token; otherwise, of each run's last few."""
    pdl_launch_dependents()
    pdl_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, position = tl.load(rows + token), tl.load(positions + token)
    if slots is not None:
        kept, line = position % PERIOD == PERIOD - 1, tl.load(slots + token) // PERIOD
    else:
        kept = tl.load(rows + token + PERIOD, token + PERIOD < count, other=-1) != row
        line = row * PERIOD + position % PERIOD
    if kept:
        values = tl.load(features + token * WIDTH + columns, columns < WIDTH)
        tl.store(store + line.to(tl.int64) * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def previous_features(
    features,
    rows,
    positions,
    pages,
    page_ends,
    rings,
    out,
    MAX_PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Those of the position before each token: from `features` within a run, or else stored."""
    pdl_launch_dependents()
    pdl_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(rows + token).to(tl.int64)
    before = tl.maximum(tl.load(positions + token) - 1, 0)
    source = rings + (row * RING + before % RING) * WIDTH
    if before % PAGE == PAGE - 1:
        source = page_ends + tl.load(pages + row * MAX_PAGES + before // PAGE).to(tl.int64) * WIDTH
    if features is not None:  # noqa: SIM102, since only the first test is a constant
        if tl.load(rows + token - 1, token > 0, other=-1) == row:
            source = features + (token - 1) * WIDTH
    values = tl.load(source + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)
