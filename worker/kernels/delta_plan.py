"""Finds a step's runs and their tiles on the device, so that a graph can replay any step.

A run is the adjacent tokens of one row. Its tiles go from where the row's matrices stand to the
run's end, and have `TILE` lines each in the step's scratch memory.
"""

import triton
import triton.language as tl

from .state_pages import TILE, state_pointers

# The fields of a run. `_ORIGIN` is where its matrices stand before the step. From `TARGET` on are
# the positions at which they are stored: in the row's state, and in each checkpoint (or -1).
_ROW, _FIRST_TOKEN, _START, _END, _ORIGIN, _FIRST_TILE, TARGET = map(tl.constexpr, range(7))
RUN_FIELDS = tl.constexpr(16)


@triton.jit
def read_run(runs, run, mask):
    """Its row, first token, start, end, origin and first tile. `run` may be a vector."""
    record = runs + run * RUN_FIELDS
    return (
        tl.load(record + _ROW, mask, 0),
        tl.load(record + _FIRST_TOKEN, mask, 0),
        tl.load(record + _START, mask, 0),
        tl.load(record + _END, mask, 0),
        tl.load(record + _ORIGIN, mask, 0),
        tl.load(record + _FIRST_TILE, mask, 0),
    )


@triton.jit(
    do_not_specialize=["count", "page_count"],
    do_not_specialize_on_alignment=["rows", "positions", "decodes"],
)
def plan_runs(
    rows,
    positions,
    decodes,
    count,
    memory,
    page_count,
    pages,
    checkpoint_positions,
    runs,
    token_runs,  # -1 for padding
    tile_runs,
    totals,  # of runs, and of tiles
    layout,
    BLOCK: tl.constexpr,
):
    """One program. The padding row is the last."""
    states, num_runs, num_tiles = (memory, page_count, pages), 0, 0
    for block in range(0, count, BLOCK):
        token = block + tl.arange(0, BLOCK)
        row = tl.load(rows + token, token < count, layout.ROWS - 1)
        real, zeros = row != layout.ROWS - 1, 0 * row
        is_first = real & (tl.load(rows + token - 1, real & (token > 0), -1) != row)
        is_last = real & (tl.load(rows + token + 1, token + 1 < count, -1) != row)
        position = tl.load(positions + token, real, 0)
        sets_target = tl.where(tl.load(decodes + token, real, 0) != 0, is_first, is_last)
        header = state_pointers(states, 0, row, zeros, real, tl.int32, layout)
        origin = tl.load(header, is_first & (position > 0), 0)
        begins_tile = (real & (position % TILE == 0)).to(tl.int32)
        new_tiles = tl.where(is_first, (position - origin) // TILE + 1, begins_tile)
        run = num_runs + tl.cumsum(is_first.to(tl.int32), 0) - 1
        tiles_so_far = num_tiles + tl.cumsum(new_tiles, 0)
        num_runs += tl.sum(is_first.to(tl.int32))
        num_tiles += tl.sum(new_tiles)
        tl.debug_barrier()  # one thread reads the header that another writes

        tl.store(token_runs + token, tl.where(real, run, -1), token < count)
        for back in tl.static_range(1, layout.RING_LENGTH // TILE + 2):
            tl.store(tile_runs + tiles_so_far - back, run, new_tiles >= back)
        record = runs + run * RUN_FIELDS
        tl.store(record + _ROW, row, is_first)
        tl.store(record + _FIRST_TOKEN, token, is_first)
        tl.store(record + _START, position, is_first)
        tl.store(record + _END, position + 1, is_last)
        tl.store(record + _ORIGIN, origin, is_first)
        tl.store(record + _FIRST_TILE, tiles_so_far - new_tiles, is_first)
        tl.store(record + TARGET, position // TILE * TILE, sets_target)
        tl.store(header, position // TILE * TILE, sets_target)
        for table in tl.static_range(1, layout.TABLES):
            asked = checkpoint_positions + table * layout.ROWS + row
            stop = tl.load(asked, is_first, -1)
            tl.store(record + TARGET + table, stop, is_first)
            tl.store(
                state_pointers(states, table, row, zeros, stop >= 0, tl.int32, layout),
                stop,
                stop >= 0,
            )
            tl.debug_barrier()
            tl.store(asked, -1, is_first)
    tl.store(totals, num_runs)
    tl.store(totals + 1, num_tiles)
