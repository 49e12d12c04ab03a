"""The only pass over all the logits, which finds each group's maximum and the softmax sums."""

import triton
import triton.language as tl

from .rows import INF, LOGPROBS, THREADS, load_row, mass_above, read


@triton.jit
def scan(args, SCORING: tl.constexpr):
    """Summarise one part of one row. Parts have a fixed size, so the sums are batch-invariant."""
    part = tl.program_id(0)
    row = load_row(args, tl.program_id(1), SCORING)
    if SCORING:
        if (row.needs & LOGPROBS) != 0:
            _summarise(args, row, part, True)
    else:
        top_k = tl.load(args.tables.top_k + row.table)
        top_p = tl.load(args.tables.top_p + row.table)
        _summarise(args, row, part, (top_k == 0) & (top_p < 1))


@triton.jit
def _summarise(args, row, part, with_mass):
    groups = part * args.PART + tl.arange(0, args.PART)
    values, _ = read(args, row, groups, groups >= 0)
    maxima = tl.max(values, 1)
    tl.store(args.scratch.maxima + row.number * args.GROUPS + groups, maxima)
    if with_mass:
        parts: tl.constexpr = args.GROUPS // args.PART
        best = tl.max(maxima)
        at = args.scratch.parts + row.number * 2 * parts + part
        tl.store(at, best)
        tl.store(at + parts, tl.sum(tl.sum(mass_above(values, -INF, best, row.scale), 1)))


@triton.jit
def all_groups(args):
    """The index of every group, laid out with one column for each thread."""
    return tl.arange(0, args.GROUPS // THREADS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]


@triton.jit
def load_maxima(args, row):
    at = args.scratch.maxima + row.number * args.GROUPS + all_groups(args)
    return tl.load(tl.max_contiguous(at, (1, 1)))  # a vectorised load would change the layout


@triton.jit
def scanned_mass(args, row, best):
    """The softmax denominator of the whole row, relative to `best`."""
    parts: tl.constexpr = args.GROUPS // args.PART
    at = args.scratch.parts + row.number * 2 * parts + tl.arange(0, parts)
    return tl.sum(mass_above(tl.load(at), -INF, best, row.scale) * tl.load(at + parts))
