"""The two ends of a gated delta layer, where tokens are independent: convolution and gated norm.

A projection is passed as its pointer, and its `constexpr` strides by token and by key head.
"""

import triton
import triton.language as tl

from ..attention.delta_torch import NORM_EPS
from .delta_plan import RUN_FIELDS, TARGET, read_run
from .pdl import pdl_launch_dependents, pdl_wait
from .state_pages import TILE, entry_offsets, gate_pointers, vector_pointers

_NORM_EPS = tl.constexpr(NORM_EPS)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def l2_norm(x, AXIS: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + _NORM_EPS)


@triton.jit
def head_pointers(projection, token, head, GROUP: tl.constexpr, DIM: tl.constexpr):
    """Where the tokens' values for a head start. A key head has GROUP such heads."""
    within = head // GROUP * projection[2] + head % GROUP * DIM
    return projection[0] + token.to(tl.int64) * projection[1] + within


@triton.jit
def _locate(plan, count, layout, BLOCK: tl.constexpr):
    """This program's tokens, with their runs, and their lines in the scratch memory."""
    runs, token_runs = plan
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    run = tl.load(token_runs + token, token < count, -1)
    real = run >= 0
    row, first_token, start, _, origin, first_tile = read_run(runs, run, real)
    position = start + token - first_token
    line = (first_tile * TILE + position - origin).to(tl.int64) * layout.CONV_SIZE
    return token, real, row, start, position, line, runs + run * RUN_FIELDS + TARGET


@triton.jit
def _convolve_head(
    projection,
    head,
    channel,  # where the head starts among the queries, keys and values
    weights,
    convolved,
    located,
    states,
    state_start,
    layout,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,  # the L2 norm that its vectors get, if any
):
    token, real, row, start, position, line, targets = located
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    dims = tl.arange(0, DIM)[None, :]
    sources = head_pointers(projection, token, head, GROUP, DIM)[:, None] + dims
    table = 0 * row  # of the checkpoint at the token's position, if there is one
    for each in tl.static_range(1, layout.TABLES):
        table = tl.where(tl.load(targets + each, real, -1) == position, each, table)
    older, taps = (), ()  # tuples, so that every load is issued before the first is needed
    for back in tl.static_range(layout.CONV_WIDTH):
        in_ring = real & (position - back < start) & (position >= back) & (back > 0)
        entries = entry_offsets(state_start, position - back, layout)
        ring = vector_pointers(states, 0, row, entries, channel, in_ring, DIM, DTYPE, layout)
        older += (tl.load(ring, in_ring[:, None], 0.0),)  # type: ignore[assignment]
        tap = weights + (layout.CONV_WIDTH - 1 - back) * layout.CONV_SIZE + channel
        taps += (tl.load(tap + dims),)  # type: ignore[assignment]
    pdl_wait()

    total, inputs = tl.zeros(sources.shape, tl.float32), ()
    for back in tl.static_range(layout.CONV_WIDTH):
        in_batch = (real & (position - back >= start))[:, None]
        x = tl.where(in_batch, tl.load(sources - back * projection[1], in_batch), older[back])
        total += x.to(tl.float32) * taps[back].to(tl.float32)
        inputs += (x,)
    total = silu(total)
    if NORM is not None:
        total = l2_norm(total, 1) * NORM
    tl.store(convolved + line[:, None] + channel + dims, total, real[:, None])
    for back in tl.static_range(1, layout.CONV_WIDTH):
        saves = real & (table > 0) & (position >= back)
        entries = entry_offsets(state_start, position - back, layout)
        ring = vector_pointers(states, table, row, entries, channel, saves, DIM, DTYPE, layout)
        tl.store(ring, inputs[back], saves[:, None])


@triton.jit(do_not_specialize=["count", "page_count", "state_start"])
def convolve(
    queries,
    keys,
    values,
    weights,
    convolved,
    plan,
    count,
    memory,
    page_count,
    pages,
    state_start,
    layout,
    QUERY_NORM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Causal convolution, SiLU and L2 norm: a program for one head of BLOCK tokens.

    The token at a checkpoint's position also gives the checkpoint the inputs before it.
    """
    pdl_launch_dependents()
    head, located = tl.program_id(0), _locate(plan, count, layout, BLOCK)
    shared = weights, convolved, located, (memory, page_count, pages), state_start
    channel = head * layout.KEY_DIM
    if head < layout.KEY_HEADS:
        _convolve_head(queries, head, channel, *shared, layout, 1, layout.KEY_DIM, QUERY_NORM)
    elif head < 2 * layout.KEY_HEADS:
        _convolve_head(
            keys, head - layout.KEY_HEADS, channel, *shared, layout, 1, layout.KEY_DIM, 1.0
        )
    else:
        head -= 2 * layout.KEY_HEADS
        channel = 2 * layout.KEY_SIZE + head * layout.VALUE_DIM
        _convolve_head(values, head, channel, *shared, layout, layout.GROUP, layout.VALUE_DIM, None)


@triton.jit
def _keep(sources, channel, row, entries, mask, states, layout, DIM: tl.constexpr):
    vectors = tl.load(sources[:, None] + tl.arange(0, DIM)[None, :], mask[:, None])
    ring = vector_pointers(states, 0, row, entries, channel, mask, DIM, vectors.dtype, layout)
    tl.store(ring, vectors, mask[:, None])


@triton.jit(do_not_specialize=["count", "page_count", "state_start"])
def norm_and_keep(
    queries,
    keys,
    values,
    output_gates,
    write_gates,
    decay_gates,
    convolved,
    mixed,
    gains,
    eps,
    plan,
    count,
    memory,
    page_count,
    pages,
    state_start,
    layout,
    BLOCK: tl.constexpr,
):
    """The gated RMS norm of `mixed`, in place; and the ring's new entries.

    The entries are written last, since a chunk's may replace those that its first tokens read.
    Along the grid's third axis, one program does the norm, one the values, and one the keys.
    """
    pdl_launch_dependents()
    head, states = tl.program_id(0), (memory, page_count, pages)
    token, real, row, _, position, line, targets = _locate(plan, count, layout, BLOCK)
    kept = real & (position > tl.load(targets, real, 0) - layout.CONV_WIDTH)
    entries = entry_offsets(state_start, position, layout)
    shared = kept, states
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    pdl_wait()
    if tl.program_id(2) == 0:
        dims = tl.arange(0, layout.VALUE_DIM)[None, :]
        cells = mixed + (token.to(tl.int64)[:, None] * layout.VALUE_HEADS + head) * layout.VALUE_DIM
        x = tl.load(cells + dims, real[:, None], 0.0).to(tl.float32)
        gates = head_pointers(output_gates, token, head, layout.GROUP, layout.VALUE_DIM)
        gate = tl.load(gates[:, None] + dims, real[:, None], 0.0).to(tl.float32)
        gain = tl.load(gains + dims).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / layout.VALUE_DIM + eps)
        tl.store(cells + dims, x * gain * silu(gate), (token < count)[:, None])
    elif tl.program_id(2) == 1:
        channel = 2 * layout.KEY_SIZE + head * layout.VALUE_DIM
        raw = head_pointers(values, token, head, layout.GROUP, layout.VALUE_DIM)
        _keep(raw, channel, row, entries, *shared, layout, layout.VALUE_DIM)
        later = entries + layout.CONVOLVED_AT
        _keep(
            convolved + line + channel,
            channel - layout.KEY_SIZE,
            row,
            later,
            *shared,
            layout,
            layout.VALUE_DIM,
        )
        write = tl.load(head_pointers(write_gates, token, head, layout.GROUP, 1), kept)
        decay = tl.load(head_pointers(decay_gates, token, head, layout.GROUP, 1), kept)
        tl.store(gate_pointers(states, row, entries, head, kept, DTYPE, layout), write, kept)
        index = layout.VALUE_HEADS + head
        tl.store(gate_pointers(states, row, entries, index, kept, DTYPE, layout), decay, kept)
    elif head < layout.KEY_HEADS:
        channel = head * layout.KEY_DIM
        raw = head_pointers(queries, token, head, 1, layout.KEY_DIM)
        _keep(raw, channel, row, entries, *shared, layout, layout.KEY_DIM)
        raw = head_pointers(keys, token, head, 1, layout.KEY_DIM)
        _keep(raw, layout.KEY_SIZE + channel, row, entries, *shared, layout, layout.KEY_DIM)
        later = entries + layout.CONVOLVED_AT
        _keep(
            convolved + line + layout.KEY_SIZE + channel,
            channel,
            row,
            later,
            *shared,
            layout,
            layout.KEY_DIM,
        )
