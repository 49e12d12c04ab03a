"""Reads a row of logits, applying its masks, bias and penalties on the fly.

The vocabulary is handled in groups of 64 ids. No kernel stores adjusted logits: each recomputes the
groups that it needs. So all must be launched without fused multiply-add (FMA), to get the same bits
every time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import noise, tables
from ..tables import Needs

GROUP = tl.constexpr(noise.GROUP)
INF = tl.constexpr(float("inf"))
CAPACITY = tl.constexpr(2048)  # candidate tokens for each row; at least the highest `max_logprobs`
THREADS = tl.constexpr(256)  # in a program of the per-row kernels

GRAMMAR = tl.constexpr(Needs.GRAMMAR.value)
ALLOWED = tl.constexpr(Needs.ALLOWED.value)
BIAS = tl.constexpr(Needs.BIAS.value)
HOLD = tl.constexpr(Needs.HOLD.value)
PENALTIES = tl.constexpr(Needs.PENALTIES.value)
BAD_WORDS = tl.constexpr(Needs.BAD_WORDS.value)
NOISE = tl.constexpr(Needs.NOISE.value)
FILTERS = tl.constexpr(Needs.FILTERS.value)
LOGPROBS = tl.constexpr(Needs.LOGPROBS.value)
MASKED = tl.constexpr(tables.MASKED)
TEMPERED = tl.constexpr(tables.TEMPERED)
SAMPLED = tl.constexpr(tables.SAMPLED)


class Scratch(NamedTuple):
    """Scratch buffers, indexed by logit row."""

    maxima: Any  # float32 [GROUPS]: each group's maximum; +inf for NaN, and -inf past the end
    # Float32 [2, PARTS]: the maximum of each scanned part, and its sum of exp(value - maximum).
    parts: Any
    banned: Any  # int64 [GROUPS]: a bitmask of bad words' last tokens and suppressed stop ids
    floor: Any  # float32: the last draw's top-k, top-p and min-p kept the values above this
    listed: Any  # int32 [GROUPS]: the indices of the groups that a pass has to read
    candidates: Any  # float32 [CAPACITY]
    candidate_ids: Any  # int32 [CAPACITY]


class SamplerArgs(NamedTuple):
    """The argument of every kernel. Bitmasks have one int64 word for each group."""

    logits: Any
    rows: Any
    mask_index: Any
    offsets: Any
    masks: Any
    token_ids: Any
    tables: Any
    scratch: Any
    # Constants
    STRIDE: Any  # the row stride of the logits
    TOKEN_COUNT: Any
    MAX_LEN: Any
    WIDTH: Any  # the width of the vocabulary-wide tables
    GROUPS: Any  # a power of two, and at least THREADS
    PART: Any  # groups that one program scans
    TILE: Any  # groups that a row's program reads at once


class Row(NamedTuple):
    """One logit row's options, for sampling or for its logprobs mode."""

    number: Any  # its index among the logit rows
    table: Any  # its row of the tables
    length: Any  # of its sequence, without drafts
    offset: Any
    needs: Any
    stages: Any  # the needs that `read` applies
    mask: Any
    scale: Any
    repetition: Any
    frequency: Any
    presence: Any
    floor: Any


@triton.jit
def load_row(args, number, SCORING: tl.constexpr):
    """Load a row for sampling, without the filters, or with SCORING for its logprobs mode."""
    tables = args.tables
    table = tl.load(args.rows + number).to(tl.int64)
    mask = tl.load(args.mask_index + number)
    needs = tl.load(tables.needs + table).to(tl.int32)
    stages = tl.where(mask >= 0, needs | GRAMMAR, needs & ~GRAMMAR)
    scale = tl.load(tables.scale + table)
    if SCORING:
        mode = tl.load(tables.mode + table)
        stages &= tl.where(mode >= TEMPERED, -1, tl.where(mode == MASKED, GRAMMAR | ALLOWED, 0))
        stages &= tl.where(mode == SAMPLED, -1, ~FILTERS)
        scale = tl.where(mode >= TEMPERED, scale, 1.0)
    else:
        stages &= ~FILTERS
    return Row(
        number.to(tl.int64),
        table,
        tl.load(tables.lengths + table),
        tl.load(args.offsets + number),
        needs,
        stages,
        mask,
        scale,
        tl.load(tables.repetition + table),
        tl.load(tables.frequency + table),
        tl.load(tables.presence + table),
        tl.load(args.scratch.floor + number),
    )


@triton.jit
def allowed_bits(args, row, groups, live):
    words: tl.constexpr = args.WIDTH // GROUP
    masked, listed = (row.stages & GRAMMAR) != 0, (row.stages & ALLOWED) != 0
    bits = tl.load(args.masks + row.mask * words + groups, live & masked, other=-1)
    return bits & tl.load(args.tables.allowed + row.table * words + groups, live & listed, other=-1)


@triton.jit
def read(args, row, groups, live):
    """Return (values, ids), both [groups, GROUP]. A masked logit is -inf, and a NaN is +inf."""
    lanes = tl.arange(0, GROUP)[None, :]
    ids = groups[:, None] * GROUP + lanes
    live &= groups * GROUP < args.TOKEN_COUNT
    # The bound is the stride, which unlike the token count is aligned for vectorised loads.
    inside = live[:, None] & (ids < args.STRIDE)
    raw = tl.load(args.logits + row.number * args.STRIDE + ids, inside, other=-INF).to(tl.float32)
    values = raw
    if (row.stages & BIAS) != 0:
        values += tl.load(args.tables.bias + row.table * args.WIDTH + ids, live[:, None], other=0.0)
    if (row.stages & PENALTIES) != 0:
        counts = tl.load(args.tables.counts + row.table * args.WIDTH + ids, live[:, None], other=0)
        for draft in range(row.offset):
            drafted = tl.load(args.tables.tokens + row.table * args.MAX_LEN + row.length + draft)
            counts += tl.where(ids == drafted, 2, 0)
        penalised = values * tl.where(values > 0, 1 / row.repetition, row.repetition)
        penalised -= tl.where(counts > 1, row.frequency * (counts >> 1) + row.presence, 0.0)
        values = tl.where(counts > 0, penalised, values)
    if (row.stages & (GRAMMAR | ALLOWED | HOLD | BAD_WORDS)) != 0:
        banning = live & ((row.stages & (HOLD | BAD_WORDS)) != 0)
        banned = tl.load(args.scratch.banned + row.number * args.GROUPS + groups, banning, other=0)
        bits = allowed_bits(args, row, groups, live) & ~banned
        values = tl.where((bits[:, None] & bit(lanes)) != 0, values, -INF)
    if (row.stages & FILTERS) != 0:
        values = tl.where(values > row.floor, values, -INF)
    values = tl.where(raw < INF, values, INF)
    return tl.where(ids < args.TOKEN_COUNT, values, -INF), ids


@triton.jit
def bit(ids):
    """A token's bit in its group's word."""
    return tl.full((), 1, tl.int64) << (ids % GROUP).to(tl.int64)


@triton.jit
def mass_above(values, floor, best, scale):
    """Unnormalised probabilities of the values above `floor`, with 1 for `best`.

    With a scale of 0 each of them is 1, so that their sum is a count.
    """
    return tl.where(values > floor, tl.exp((values - best) * scale), 0.0)
