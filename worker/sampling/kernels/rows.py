"""Reading a row of logits with its masks, bias and penalties applied on the way.

No kernel stores adjusted logits. Each recomputes the groups of 64 ids that it cares about, so
they must be launched without fused multiply-adds, to get the same bits every time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import noise, tables
from ..tables import Needs

GROUP = tl.constexpr(noise.GROUP)
INF = tl.constexpr(float("inf"))
CAPACITY = tl.constexpr(2048)  # of a row's candidates; at least the highest `max_logprobs`
THREADS = tl.constexpr(256)  # of a program that has a row to itself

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
    """By logit row."""

    maxima: Any  # float32 [GROUPS]: each group's best value; +inf if broken, -inf past the end
    parts: Any  # float32 [2, PARTS]: each scanned part's best value, and its mass relative to that
    banned: Any  # int64 [GROUPS]: bad words' last tokens and held ids, as bits
    floor: Any  # float32: the filters of the last draw kept what is above it
    listed: Any  # int32 [GROUPS]: the groups being visited
    candidates: Any  # float32 [CAPACITY]
    candidate_ids: Any  # int32 [CAPACITY]


class SamplerArgs(NamedTuple):
    """The argument of every kernel. Bits are in int64 words, one a group."""

    logits: Any
    rows: Any
    mask_index: Any
    offsets: Any
    masks: Any
    token_ids: Any
    tables: Any
    scratch: Any
    # Constants
    STRIDE: Any  # of the logits
    TOKEN_COUNT: Any
    MAX_LEN: Any
    WIDTH: Any  # of the wide tables
    GROUPS: Any  # a power of two, and at least THREADS
    PART: Any  # groups that one program scans
    TILE: Any  # groups that a row's program reads at once


class Row(NamedTuple):
    """One logit row under one distribution."""

    number: Any  # among the logit rows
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
def open_row(step, number, SCORING: tl.constexpr):
    """The row as it is drawn from before the filters, or else as its logprobs mode sees it."""
    tables = step.tables
    table = tl.load(step.rows + number).to(tl.int64)
    mask = tl.load(step.mask_index + number)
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
        tl.load(step.offsets + number),
        needs,
        stages,
        mask,
        scale,
        tl.load(tables.repetition + table),
        tl.load(tables.frequency + table),
        tl.load(tables.presence + table),
        tl.load(step.scratch.floor + number),
    )


@triton.jit
def allowed_bits(step, row, groups, live):
    words: tl.constexpr = step.WIDTH // GROUP
    masked, listed = (row.stages & GRAMMAR) != 0, (row.stages & ALLOWED) != 0
    bits = tl.load(step.masks + row.mask * words + groups, live & masked, other=-1)
    return bits & tl.load(step.tables.allowed + row.table * words + groups, live & listed, other=-1)


@triton.jit
def read(step, row, groups, live):
    """(values, ids), both [groups, GROUP]. Removed tokens have -inf, and broken ones +inf."""
    lanes = tl.arange(0, GROUP)[None, :]
    ids = groups[:, None] * GROUP + lanes
    live &= groups * GROUP < step.TOKEN_COUNT
    # Bounded by the stride, which unlike the token count is round enough for wide loads.
    inside = live[:, None] & (ids < step.STRIDE)
    raw = tl.load(step.logits + row.number * step.STRIDE + ids, inside, other=-INF).to(tl.float32)
    values = raw
    if (row.stages & BIAS) != 0:
        values += tl.load(step.tables.bias + row.table * step.WIDTH + ids, live[:, None], other=0.0)
    if (row.stages & PENALTIES) != 0:
        counts = tl.load(step.tables.counts + row.table * step.WIDTH + ids, live[:, None], other=0)
        for draft in range(row.offset):
            drafted = tl.load(step.tables.tokens + row.table * step.MAX_LEN + row.length + draft)
            counts += tl.where(ids == drafted, 2, 0)
        lowered = values * tl.where(values > 0, 1 / row.repetition, row.repetition)
        lowered -= tl.where(counts > 1, row.frequency * (counts >> 1) + row.presence, 0.0)
        values = tl.where(counts > 0, lowered, values)
    if (row.stages & (GRAMMAR | ALLOWED | HOLD | BAD_WORDS)) != 0:
        banning = live & ((row.stages & (HOLD | BAD_WORDS)) != 0)
        banned = tl.load(step.scratch.banned + row.number * step.GROUPS + groups, banning, other=0)
        bits = allowed_bits(step, row, groups, live) & ~banned
        values = tl.where((bits[:, None] & bit(lanes)) != 0, values, -INF)
    if (row.stages & FILTERS) != 0:
        values = tl.where(values > row.floor, values, -INF)
    values = tl.where(raw < INF, values, INF)
    return tl.where(ids < step.TOKEN_COUNT, values, -INF), ids


@triton.jit
def bit(ids):
    """A token's bit in its group's word."""
    return tl.full((), 1, tl.int64) << (ids % GROUP).to(tl.int64)


@triton.jit
def weigh(values, floor, best, scale):
    """Mass relative to the best token's, above `floor`. With a scale of 0, mass is a count."""
    return tl.where(values > floor, tl.exp((values - best) * scale), 0.0)
