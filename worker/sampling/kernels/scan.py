"""The one pass over all the logits, and what is derived from its summary."""

import triton
import triton.language as tl

from .rows import INF, LOGPROBS, THREADS, open_row, read, weigh


@triton.jit
def scan(step, SCORING: tl.constexpr):
    """Summarise one part of one row. Parts are the same at any batch size, and so are the sums."""
    part = tl.program_id(0)
    row = open_row(step, tl.program_id(1), SCORING)
    if SCORING:
        if (row.needs & LOGPROBS) != 0:
            _summarise(step, row, part, True)
    else:
        top_k = tl.load(step.tables.top_k + row.table)
        top_p = tl.load(step.tables.top_p + row.table)
        _summarise(step, row, part, (top_k == 0) & (top_p < 1))


@triton.jit
def _summarise(step, row, part, with_mass):
    groups = part * step.PART + tl.arange(0, step.PART)
    values, _ = read(step, row, groups, groups >= 0)
    maxima = tl.max(values, 1)
    tl.store(step.scratch.maxima + row.number * step.GROUPS + groups, maxima)
    if with_mass:
        parts: tl.constexpr = step.GROUPS // step.PART
        best = tl.max(maxima)
        at = step.scratch.parts + row.number * 2 * parts + part
        tl.store(at, best)
        tl.store(at + parts, tl.sum(tl.sum(weigh(values, -INF, best, row.scale), 1)))


@triton.jit
def all_groups(step):
    """Every group's number, with a column for each thread."""
    return tl.arange(0, step.GROUPS // THREADS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]


@triton.jit
def load_maxima(step, row):
    at = step.scratch.maxima + row.number * step.GROUPS + all_groups(step)
    return tl.load(tl.max_contiguous(at, (1, 1)))  # a wide load would deal them out differently


@triton.jit
def scanned_mass(step, row, best):
    """The whole row's mass, relative to `best`."""
    parts: tl.constexpr = step.GROUPS // step.PART
    at = step.scratch.parts + row.number * 2 * parts + tl.arange(0, parts)
    return tl.sum(weigh(tl.load(at), -INF, best, row.scale) * tl.load(at + parts))
