"""The kernels that read and extend a sequence's tokens. There is one program for each row."""

import triton
import triton.language as tl

from ....protocol.options import MAX_BAD_WORD_TOKENS
from .rows import BAD_WORDS, GRAMMAR, GROUP, HOLD, PENALTIES, allowed_bits, bit, load_row

_BAD_TOKENS = tl.constexpr(MAX_BAD_WORD_TOKENS)


@triton.jit
def ban(args, HELD: tl.constexpr):
    """Mark the tokens that would complete a bad word, or end the sequence too early."""
    tables = args.tables
    row = load_row(args, tl.program_id(0), False)
    if (row.needs & (BAD_WORDS | HOLD)) == 0:
        return
    position = row.length + row.offset
    banned = args.scratch.banned + row.number * args.GROUPS
    groups = tl.arange(0, args.GROUPS)
    live = groups * GROUP < args.TOKEN_COUNT
    tl.store(banned + groups, 0, live)
    if (row.needs & BAD_WORDS) != 0:
        slots = tl.arange(0, _BAD_TOKENS)
        ids = tl.load(tables.bad_ids + row.table * _BAD_TOKENS + slots)
        spans = tl.load(tables.bad_spans + row.table * _BAD_TOKENS + slots)
        in_output = (spans > 0) & (position - spans >= tl.load(tables.prompt_len + row.table))
        history = tables.tokens + row.table * args.MAX_LEN
        earlier = tl.load(history + position - spans, in_output, -1)
        differs = ((spans > 0) & (earlier != ids)).to(tl.int32)
        misses = tl.cumsum(differs, 0) - differs
        starts = tl.maximum(slots + tl.minimum(spans, 0), 0)
        _mark(args, banned, ids, (spans <= 0) & (misses == tl.gather(misses, starts, 0)))
    if ((row.needs & HOLD) != 0) & (position < tl.load(tables.held_until + row.table)):
        tl.debug_barrier()
        bad = tl.load(banned + groups, live, other=-1, volatile=True)
        held = tl.load(tables.held_ids + row.table * HELD + tl.arange(0, HELD))
        _mark(args, banned, held, True)
        if (row.needs & GRAMMAR) != 0:  # lift the suppression if the grammar allows nothing else
            legal = ~tl.load(banned + groups, live, other=-1, volatile=True)
            legal &= allowed_bits(args, row, groups, live)
            last = groups == args.TOKEN_COUNT // GROUP
            legal &= tl.where(last, bit(groups * 0 + args.TOKEN_COUNT) - 1, legal)
            if tl.max((legal != 0).to(tl.int32)) == 0:
                tl.store(banned + groups, bad, live)


@triton.jit
def _mark(args, words, ids, wanted):
    ids = tl.where(wanted & (ids < args.TOKEN_COUNT), ids, -1)
    tl.debug_barrier()
    tl.atomic_or(words + ids // GROUP, bit(tl.maximum(ids, 0)), ids >= 0, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def commit(
    tables,
    rows,
    offsets,
    token_ids,
    PADDING_ROW: tl.constexpr,
    MAX_LEN: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Append the sampled tokens to their sequences.

    The program of a sequence's first logit row also commits its later rows, for as long as the
    sampled tokens match the drafts.
    """
    number = tl.program_id(0)
    row = tl.load(rows + number).to(tl.int64)
    length = tl.load(tables.lengths + row)
    counted = (tl.load(tables.needs + row) & PENALTIES) != 0
    token = tl.load(token_ids + number)
    accepting = (tl.load(offsets + number) == 0) & (row != PADDING_ROW)
    while accepting & (token >= 0) & (length < MAX_LEN):
        drafted = tl.load(tables.tokens + row * MAX_LEN + length)
        tl.debug_barrier()  # all threads must read the draft before one overwrites it
        tl.store(tables.tokens + row * MAX_LEN + length, token)
        tl.store(tables.lengths + row, length + 1)
        tl.atomic_add(tables.counts + row * WIDTH + token, 2, counted, sem="relaxed")
        number, length = number + 1, length + 1
        inside = number < tl.num_programs(0)
        accepting = (token == drafted) & (tl.load(offsets + number, inside, other=0) > 0)
        token = tl.load(token_ids + number, inside, other=-1)
