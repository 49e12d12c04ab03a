"""The gated delta rule in its chunkwise form, on tensor cores, for prefill and decoding alike.

`solve_tiles` does all that needs no state, for every tile at once. `scan_tiles` then takes each
run's matrices through its tiles, in registers. Tiles lie at fixed positions, and no token's result
depends on a later one. So a token gets the same bits however it is batched, chunked or decoded.
"""

import triton
import triton.language as tl

from .delta_plan import RUN_FIELDS, TARGET, read_run
from .delta_tokens import head_pointers
from .pdl import pdl_launch_dependents, pdl_wait
from .state_pages import (
    TILE,
    entry_offsets,
    gate_pointers,
    state_pointers,
    sum_pointers,
    vector_pointers,
)


@triton.jit
def _inverse(lower):
    """Of the identity plus a strictly lower triangle, by doubling the diagonal's solved blocks.

    A Neumann series would take as many products, but its terms grow large where keys repeat.
    """
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def log_decay(gate, rate, bias):
    """-rate * softplus(gate + bias). A series stands in where log(1 + e) would lose e's digits."""
    x = gate.to(tl.float32) + bias
    e = tl.exp(-tl.abs(x))
    rest = tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
    return -rate * (tl.maximum(x, 0.0) + rest)


@triton.jit(do_not_specialize=["page_count", "state_start"])
def solve_tiles(
    write_gates,
    decay_gates,
    log_rates,
    decay_biases,
    convolved,
    factors,  # [tiles, value heads, 2, TILE, TILE]: from errors to updates, and on to outputs
    log_decays,  # float32 [tiles, value heads, TILE]: summed from the tile's start
    runs,
    tile_runs,
    totals,
    memory,
    page_count,
    pages,
    state_start,
    layout,
):
    """Also completes `convolved` with the keys and values of earlier steps, from the ring."""
    pdl_launch_dependents()
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    head, states, places = tl.program_id(0), (memory, page_count, pages), tl.arange(0, TILE)
    i, j = places[:, None], places[None, :]
    key_at = head // layout.GROUP * layout.KEY_DIM
    value_at = layout.KEY_SIZE + head * layout.VALUE_DIM
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(decay_biases + head)
    for tile in tl.range(tl.program_id(1), tl.load(totals + 1), tl.num_programs(1), num_stages=1):
        row, first_token, start, end, origin, first_tile = read_run(
            runs, tl.load(tile_runs + tile), True
        )
        position = origin + (tile - first_tile) * TILE + places
        old, new = position < start, (position >= start) & (position < end)
        entries = entry_offsets(state_start, position, layout)
        later = entries + layout.CONVOLVED_AT
        keys = vector_pointers(states, 0, row, later, key_at, old, layout.KEY_DIM, DTYPE, layout)
        values = vector_pointers(
            states, 0, row, later, value_at, old, layout.VALUE_DIM, DTYPE, layout
        )
        writes = gate_pointers(states, row, entries, head, old, DTYPE, layout)
        decays = gate_pointers(states, row, entries, layout.VALUE_HEADS + head, old, DTYPE, layout)
        old_keys, old_values = tl.load(keys, old[:, None], 0.0), tl.load(values, old[:, None])
        old_write, old_decay = tl.load(writes, old, 0.0), tl.load(decays, old, 0.0)
        pdl_wait()

        lines = convolved + (i + tile * TILE).to(tl.int64) * layout.CONV_SIZE
        queries = lines + key_at + tl.arange(0, layout.KEY_DIM)[None, :]
        q = tl.load(queries, new[:, None], 0.0)
        k = tl.load(queries + layout.KEY_SIZE, new[:, None], 0.0)
        token = first_token + position - start
        write = tl.load(head_pointers(write_gates, token, head, layout.GROUP, 1), new, 0.0)
        decay = tl.load(head_pointers(decay_gates, token, head, layout.GROUP, 1), new, 0.0)
        tl.store(queries + layout.KEY_SIZE, old_keys, old[:, None] & (head % layout.GROUP == 0))
        value_dims = layout.KEY_SIZE + value_at + tl.arange(0, layout.VALUE_DIM)[None, :]
        tl.store(lines + value_dims, old_values, old[:, None])

        k = tl.where(old[:, None], old_keys, k)
        beta = tl.sigmoid(tl.where(old, old_write, write).to(tl.float32))
        sums = tl.cumsum(log_decay(tl.where(old, old_decay, decay), rate, bias), 0)
        between = tl.where(i >= j, tl.exp(sums[:, None] - sums[None, :]), 0.0)
        overlaps = tl.where(i > j, beta[:, None] * between * tl.dot(k, tl.trans(k)), 0.0)
        cell = (head + tile * layout.VALUE_HEADS).to(tl.int64)
        square = factors + (2 * cell * TILE + i) * TILE + j
        tl.store(square, _inverse(overlaps) * beta[None, :])
        tl.store(square + TILE * TILE, between * tl.dot(q, tl.trans(k)))
        tl.store(log_decays + cell * TILE + places, sums)
    pdl_wait()


@triton.jit
def _matrix_pointers(states, table, row, offsets, mask, layout):
    starts = state_pointers(states, table, row, offsets, mask, tl.float32, layout)
    return starts[:, None] + tl.arange(0, layout.KEY_DIM)[None, :]


@triton.jit(do_not_specialize=["page_count", "state_start"])
def scan_tiles(
    convolved,
    factors,
    log_decays,
    mixed,
    runs,
    totals,
    memory,
    page_count,
    pages,
    state_start,
    layout,
    KEEPS_UPDATES: tl.constexpr,  # of each run's last tile, for `delta_decode`
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program has BLOCK of a head's value dimensions, which are lines of its matrix.

    Tokens are columns here, so that each product's result is the next one's left operand.
    """
    pdl_launch_dependents()
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    states, places = (memory, page_count, pages), tl.arange(0, TILE)
    head = tl.program_id(0) * BLOCK // layout.VALUE_DIM
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offsets = state_start + channels * (4 * layout.KEY_DIM)
    lines = convolved + places[:, None] * layout.CONV_SIZE
    queries = lines + head // layout.GROUP * layout.KEY_DIM + tl.arange(0, layout.KEY_DIM)[None, :]
    values = lines + 2 * layout.KEY_SIZE + channels[None, :]
    square = factors + places[:, None] * TILE + places[None, :]
    num_runs = tl.load(totals)
    for index in tl.range(tl.program_id(1), num_runs, tl.num_programs(1), num_stages=1):
        run = num_runs - 1 - index  # chunks come last in a batch, and take longest
        row, first_token, start, end, origin, first_tile = read_run(runs, run, True)
        targets = runs + run * RUN_FIELDS + TARGET
        target, first_stop, second_stop = (
            tl.load(targets),
            tl.load(targets + 1),
            tl.load(targets + 2),
        )
        target = tl.where(target > origin, target, -1)
        matrix = tl.load(_matrix_pointers(states, 0, row, offsets, True, layout), origin > 0, 0.0)
        pdl_wait()
        tiles, updates = tl.cdiv(end - origin, TILE), tl.zeros([BLOCK, TILE], tl.float32)
        for step in tl.range(0, tiles, num_stages=STAGES):
            at, tile = origin + step * TILE, (first_tile + step).to(tl.int64)
            used = (at + places < end)[:, None]
            new = used & (at + places >= start)[:, None]
            q = tl.load(queries + tile * (TILE * layout.CONV_SIZE), new, 0.0)
            k = tl.load(queries + tile * (TILE * layout.CONV_SIZE) + layout.KEY_SIZE, used, 0.0)
            v = tl.load(values + tile * (TILE * layout.CONV_SIZE), used, 0.0)
            cell = tile * layout.VALUE_HEADS + head
            to_updates = tl.trans(tl.load(square + 2 * cell * TILE * TILE))
            to_outputs = tl.trans(tl.load(square + (2 * cell + 1) * TILE * TILE))
            sums = tl.load(log_decays + cell * TILE + places)[None, :]
            if (at == target) | (at == first_stop) | (at == second_stop):
                for table in tl.range(layout.TABLES, num_stages=1):
                    if at == tl.where(
                        table == 0, target, tl.where(table == 1, first_stop, second_stop)
                    ):
                        tl.store(
                            _matrix_pointers(states, table, row, offsets, True, layout), matrix
                        )

            rounded, decays = matrix.to(DTYPE), tl.exp(sums)
            predicted = tl.dot(rounded, tl.trans(k)) * -decays
            out = tl.dot(rounded, tl.trans(q)) * decays
            updates = tl.dot(predicted.to(DTYPE), to_updates, tl.dot(tl.trans(v), to_updates))
            out = tl.dot(updates.to(DTYPE), to_outputs, out)
            total = tl.min(sums, 1, keep_dims=True)  # the last, since they only fall
            matrix = tl.dot((updates * tl.exp(total - sums)).to(DTYPE), k, matrix * tl.exp(total))
            token = (first_token + at - start + places).to(tl.int64)[:, None]
            cells = mixed + token * (layout.VALUE_HEADS * layout.VALUE_DIM) + channels[None, :]
            tl.store(cells, tl.trans(out.to(DTYPE)), new)
        if KEEPS_UPDATES:
            positions = origin + (tiles - 1) * TILE + places
            kept, entries = positions < end, entry_offsets(state_start, positions, layout)
            later, channel = entries + layout.UPDATES_AT, tl.program_id(0) * BLOCK
            ring = vector_pointers(states, 0, row, later, channel, kept, BLOCK, DTYPE, layout)
            tl.store(ring, tl.trans(updates.to(DTYPE)), kept[:, None])
            last = log_decays + ((first_tile + tiles - 1) * layout.VALUE_HEADS + head) * TILE
            tl.store(
                sum_pointers(states, row, entries, head, kept, layout), tl.load(last + places), kept
            )
    pdl_wait()
