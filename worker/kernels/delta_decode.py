"""A gated delta layer for steps in which each row has one token, so that reading S is all the work.

The ring has each token's update u since the matrix S was stored, so the true state is
d S + sum of d_j u_j k_j'. `prepare_step` folds those terms into four vectors for each head, which
leaves `finish_step` two products of S with a vector. It writes S only when a tile is complete.
"""

import triton
import triton.language as tl

from .delta_plan import read_run
from .delta_rule import log_decay
from .delta_tokens import head_pointers, l2_norm, silu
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
def _vector(states, row, entry, channel, layout, DIM: tl.constexpr, DTYPE: tl.constexpr):
    offset = entry + channel * (DTYPE.primitive_bitwidth // 8)
    return state_pointers(states, 0, row, offset, True, DTYPE, layout) + tl.arange(0, DIM)


@triton.jit
def _convolve_history(
    weights, channel, states, row, position, state_start, layout, DIM: tl.constexpr
):
    """The sum over the earlier tokens, and the weights for this one."""
    taps = weights + channel + tl.arange(0, DIM)
    total = tl.zeros([DIM], tl.float32)
    for tap in tl.static_range(layout.CONV_WIDTH - 1):
        earlier = position + tap + 1 - layout.CONV_WIDTH
        entry = entry_offsets(state_start, earlier, layout)
        inputs = _vector(states, row, entry, channel, layout, DIM, weights.dtype.element_ty)
        weight = tl.load(taps + tap * layout.CONV_SIZE).to(tl.float32)
        total += tl.load(inputs, earlier >= 0, 0.0).to(tl.float32) * weight
    return total, tl.load(taps + (layout.CONV_WIDTH - 1) * layout.CONV_SIZE).to(tl.float32)


@triton.jit
def _earlier_tokens(states, row, head, origin, end, state_start, layout, DTYPE: tl.constexpr):
    """For the tile from `origin`: which tokens precede `end`, their entries, sums and updates."""
    positions = origin + tl.arange(0, TILE)
    used, entries = positions < end, entry_offsets(state_start, positions, layout)
    sums = tl.load(sum_pointers(states, row, entries, head, used, layout), used, 0.0)
    at, channel = entries + layout.UPDATES_AT, head * layout.VALUE_DIM
    updates = vector_pointers(states, 0, row, at, channel, used, layout.VALUE_DIM, DTYPE, layout)
    return used, entries, sums, tl.load(updates, used[:, None], 0.0)


@triton.jit(do_not_specialize=["page_count", "state_start"])
def prepare_step(
    queries,
    keys,
    values,
    write_gates,
    decay_gates,
    weights,
    log_rates,
    decay_biases,
    key_terms,  # float32 [tokens, value heads, 2, KEY_DIM]: k' and q'
    value_terms,  # float32 [tokens, value heads, 2, VALUE_DIM]: a and b
    runs,
    totals,
    memory,
    page_count,
    pages,
    state_start,
    layout,
    QUERY_NORM: tl.constexpr,
):
    """Makes the token's update a - S k', and its output b + S q'. Writes the rest of its entry."""
    pdl_launch_dependents()
    DTYPE: tl.constexpr = weights.dtype.element_ty
    KEY_DIM: tl.constexpr = layout.KEY_DIM
    VALUE_DIM: tl.constexpr = layout.VALUE_DIM
    head, token, states = tl.program_id(0), tl.program_id(1), (memory, page_count, pages)
    if token < tl.load(totals):
        row, _, position, _, origin, _ = read_run(runs, token, True)
        key_head, key_dims, value_dims = (
            head // layout.GROUP,
            tl.arange(0, KEY_DIM),
            tl.arange(0, VALUE_DIM),
        )
        q_at, v_at = key_head * KEY_DIM, 2 * layout.KEY_SIZE + head * VALUE_DIM
        k_at, place = layout.KEY_SIZE + q_at, (states, row, position, state_start)
        q, q_tap = _convolve_history(weights, q_at, *place, layout, KEY_DIM)
        k, k_tap = _convolve_history(weights, k_at, *place, layout, KEY_DIM)
        v, v_tap = _convolve_history(weights, v_at, *place, layout, VALUE_DIM)
        used, entries, sums, updates = _earlier_tokens(
            states, row, head, origin, position, state_start, layout, DTYPE
        )
        later = entries + layout.CONVOLVED_AT
        old_keys = vector_pointers(states, 0, row, later, q_at, used, KEY_DIM, DTYPE, layout)
        old_keys = tl.load(old_keys, used[:, None], 0.0)
        rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(decay_biases + head)
        pdl_wait()

        raw_q = tl.load(head_pointers(queries, token, key_head, 1, KEY_DIM) + key_dims)
        raw_k = tl.load(head_pointers(keys, token, key_head, 1, KEY_DIM) + key_dims)
        raw_v = tl.load(head_pointers(values, token, head, layout.GROUP, VALUE_DIM) + value_dims)
        write = tl.load(head_pointers(write_gates, token, head, layout.GROUP, 1))
        decay = tl.load(head_pointers(decay_gates, token, head, layout.GROUP, 1))
        q = l2_norm(silu(q + raw_q.to(tl.float32) * q_tap), 0) * QUERY_NORM
        k = l2_norm(silu(k + raw_k.to(tl.float32) * k_tap), 0)
        v = silu(v + raw_v.to(tl.float32) * v_tap)
        beta, step = tl.sigmoid(write.to(tl.float32)), log_decay(decay, rate, bias)
        total = tl.min(sums) + step  # the sums only fall
        old_keys = old_keys.to(tl.float32) * tl.exp(total - sums)[:, None]
        updates = updates.to(tl.float32)
        a = beta * (v - tl.sum(updates * tl.sum(old_keys * k[None, :], 1)[:, None], 0))
        b = tl.sum(updates * tl.sum(old_keys * q[None, :], 1)[:, None], 0)
        overlap, cell = tl.sum(k * q), 2 * (token * layout.VALUE_HEADS + head)
        tl.store(key_terms + cell * KEY_DIM + key_dims, tl.exp(total) * beta * k)
        tl.store(
            key_terms + (cell + 1) * KEY_DIM + key_dims, tl.exp(total) * (q - overlap * beta * k)
        )
        tl.store(value_terms + cell * VALUE_DIM + value_dims, a)
        tl.store(value_terms + (cell + 1) * VALUE_DIM + value_dims, b + overlap * a)

        entry = entry_offsets(state_start, position, layout)
        convolved = entry + layout.CONVOLVED_AT
        if head % layout.GROUP == 0:
            tl.store(_vector(states, row, entry, q_at, layout, KEY_DIM, DTYPE), raw_q)
            tl.store(_vector(states, row, entry, k_at, layout, KEY_DIM, DTYPE), raw_k)
            tl.store(_vector(states, row, convolved, q_at, layout, KEY_DIM, DTYPE), k)
        tl.store(_vector(states, row, entry, v_at, layout, VALUE_DIM, DTYPE), raw_v)
        tl.store(
            _vector(states, row, convolved, v_at - layout.KEY_SIZE, layout, VALUE_DIM, DTYPE), v
        )
        tl.store(gate_pointers(states, row, entry, head, True, DTYPE, layout), write)
        tl.store(
            gate_pointers(states, row, entry, layout.VALUE_HEADS + head, True, DTYPE, layout), decay
        )
        in_tile = tl.where(position % TILE == 0, step, total)
        tl.store(sum_pointers(states, row, entry, head, True, layout), in_tile)
    pdl_wait()


@triton.jit
def _advance_matrix(lines, states, row, head, origin, state_start, layout, DTYPE: tl.constexpr):
    """Past the complete tile at `origin`, a few columns at a time, to need few registers."""
    used, entries, sums, updates = _earlier_tokens(
        states, row, head, origin, origin + TILE, state_start, layout, DTYPE
    )
    total, key_at = tl.min(sums), head // layout.GROUP * layout.KEY_DIM
    updates = tl.trans((updates.to(tl.float32) * tl.exp(total - sums)[:, None]).to(DTYPE))
    COLUMNS: tl.constexpr = min(layout.KEY_DIM, 32)
    later = entries + layout.CONVOLVED_AT
    keys = vector_pointers(states, 0, row, later, key_at, used, COLUMNS, DTYPE, layout)
    for column in tl.range(0, layout.KEY_DIM, COLUMNS, num_stages=1):
        cells = lines[:, None] + column + tl.arange(0, COLUMNS)[None, :]
        part = tl.load(cells, origin > 0, 0.0) * tl.exp(total)
        tl.store(cells, tl.dot(updates, tl.load(keys + column), part))


@triton.jit(do_not_specialize=["page_count", "state_start"])
def finish_step(
    output_gates,
    key_terms,
    value_terms,
    mixed,
    gains,
    eps,
    runs,
    totals,
    memory,
    page_count,
    pages,
    state_start,
    layout,
    COLUMNS: tl.constexpr,
):
    """One program for each token and value head, through the gated norm.

    It takes S in narrow blocks of COLUMNS, so that most of each sum stays within a thread.
    """
    pdl_launch_dependents()
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    DIM: tl.constexpr = layout.VALUE_DIM
    head, token, states = tl.program_id(0), tl.program_id(1), (memory, page_count, pages)
    dims, cell = tl.arange(0, DIM), token * layout.VALUE_HEADS + head
    if token < tl.load(totals):
        row, _, position, _, origin, _ = read_run(runs, token, True)
        offsets = state_start + (head * DIM + dims) * (4 * layout.KEY_DIM)
        lines = state_pointers(states, 0, row, offsets, True, tl.float32, layout)
        columns, blocks = tl.arange(0, COLUMNS)[None, :], ()
        for column in tl.static_range(0, layout.KEY_DIM, COLUMNS):
            blocks += (tl.load(lines[:, None] + column + columns, origin > 0, 0.0),)  # type: ignore[assignment]
        gain = tl.load(gains + dims).to(tl.float32)
        entry = entry_offsets(state_start, position, layout) + layout.UPDATES_AT
        update = _vector(states, row, entry, head * DIM, layout, DIM, DTYPE)
        pdl_wait()

        gate = tl.load(head_pointers(output_gates, token, head, layout.GROUP, DIM) + dims)
        a = tl.load(value_terms + 2 * cell * DIM + dims)
        b = tl.load(value_terms + (2 * cell + 1) * DIM + dims)
        terms = key_terms + 2 * cell * layout.KEY_DIM + columns
        by_key, by_query = (
            tl.zeros([DIM, COLUMNS], tl.float32),
            tl.zeros([DIM, COLUMNS], tl.float32),
        )
        for block in tl.static_range(layout.KEY_DIM // COLUMNS):
            by_key += blocks[block] * tl.load(terms + block * COLUMNS)
            by_query += blocks[block] * tl.load(terms + block * COLUMNS + layout.KEY_DIM)
        tl.store(update, a - tl.sum(by_key, 1))
        out = b + tl.sum(by_query, 1)
        out *= tl.rsqrt(tl.sum(out * out) / DIM + eps)
        tl.store(mixed + cell * DIM + dims, out * gain * silu(gate.to(tl.float32)))
        if position == origin + TILE:
            _advance_matrix(lines, states, row, head, origin, state_start, layout, DTYPE)
    else:
        pdl_wait()
        tl.store(mixed + cell * DIM + dims, 0.0)
