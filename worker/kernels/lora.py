"""LoRA's two products, for any mix of adapters: shrink by A, then expand by B and add.

A tile of tokens multiplies several slots at once, as one operand, and each token keeps its own
slot's part. Slots that no token of the tile uses are skipped. Every sum has one order, so a token
has the same bits in any batch and any slot.

The tokens' slots are written before the first layer, so they are read ahead of `pdl_wait`.
"""

import itertools

import torch
import triton
import triton.language as tl

from ..layers.ops import Activation
from ..lora import LoraLinear
from .activation import activate, constants
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait, prefetch

ROWS = 64
STEP, STAGES = 64, 4  # inputs that the shrink takes at once, and how many steps it loads ahead
COLUMNS = 64  # outputs that the expand takes at once
MAX_SPLITS = 8  # of the inputs: a few tokens would otherwise keep only a few multiprocessors busy
_OPERAND = 128  # ranks of all the slots that are multiplied at once, at most


@triton.jit(do_not_specialize=["count"])
def _lora_shrink(
    x,
    a,
    slots,
    partials,
    arrivals,
    low_rank,
    count,
    DEPTH: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    RANK: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_STEPS: tl.constexpr,
):
    """Split-K: the last program to finish a tile sums the `partials` of its splits."""
    projection, split = tl.program_id(0) % PROJECTIONS, tl.program_id(0) // PROJECTIONS
    tokens = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tokens[:, None]
    lines = tl.program_id(1) * OPERAND + tl.arange(0, OPERAND)
    slot = tl.load(slots + tokens, tokens < count, other=0)[:, None] - 1
    partials += (rows * PROJECTIONS + projection) * SPLITS * RANK
    own = slot == (lines // RANK)[None, :]
    is_used = tl.max(own.to(tl.int32)) > 0
    pdl_wait()
    pdl_launch_dependents()
    if is_used:
        firsts = a + (projection * SLOTS * RANK + lines % (SLOTS * RANK))[:, None] * DEPTH
        total = tl.zeros((ROWS, OPERAND), tl.float32)
        for step in range(SPLIT_STEPS):
            inner = (split * SPLIT_STEPS + step) * STEP + tl.arange(0, STEP)[None, :]
            inputs = tl.load(x + rows * DEPTH + inner, (rows < count) & (inner < DEPTH), other=0.0)
            total = tl.dot(inputs, tl.load(firsts + inner, inner < DEPTH, other=0.0).T, total)
        tl.store(partials + split * RANK + (lines % RANK)[None, :], total, own)
    tl.debug_barrier()  # every thread's stores come before the one thread's atomic
    arrived = arrivals + tl.program_id(2) * PROJECTIONS + projection
    if tl.atomic_add(arrived, 1, sem="acq_rel") == SPLITS * tl.num_programs(1) - 1:
        tl.store(arrived, 0)
        for first in range(0, RANK, 16):
            ranks, sums = first + tl.arange(0, 16)[None, :], tl.zeros((ROWS, 16), tl.float32)
            for each in tl.static_range(SPLITS):
                sums += tl.load(
                    partials + each * RANK + ranks, slot >= 0, 0.0, cache_modifier=".cg"
                )
            tl.store(low_rank + (rows * PROJECTIONS + projection) * RANK + ranks, sums, slot >= 0)


@triton.jit(do_not_specialize=["count"])
def _lora_expand(
    low_rank,
    b,
    slots,
    base,
    out,
    count,
    EDGES: tl.constexpr,  # of the projections' outputs
    SLOTS: tl.constexpr,
    RANK: tl.constexpr,
    OPERAND: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`out` is `base` plus the update. With an activation, that of its two projections."""
    PROJECTIONS: tl.constexpr = len(EDGES) - 1
    ALL: tl.constexpr = EDGES[PROJECTIONS]
    tile, projection, left, end = tl.program_id(0), 0, 0, 0
    for each in tl.static_range(PROJECTIONS if KIND is None else 1):
        if tile >= 0:
            projection, left, end = each, EDGES[each] + tile * COLUMNS, EDGES[each + 1]
        tile -= (EDGES[each + 1] - EDGES[each] + COLUMNS - 1) // COLUMNS
    tokens = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tokens[:, None]
    columns = left + tl.arange(0, COLUMNS)
    inside = (rows < count) & (columns < end)[None, :]
    # The shrink lets this kernel start only once `base` is written, so only `low_rank` must wait.
    slot = tl.load(slots + tokens, tokens < count, other=0)[:, None] - 1
    low_rank += (rows * PROJECTIONS + projection) * RANK
    b += tl.minimum(columns, end - 1).to(tl.int64) * SLOTS * RANK
    if SLOTS * RANK <= OPERAND and tl.program_id(1) == 0:
        prefetch(b, 2 * SLOTS * RANK)
        if KIND is not None:
            prefetch(b + ALL // 2 * SLOTS * RANK, 2 * SLOTS * RANK)
    b = b[:, None]
    total = tl.load(base + rows * ALL + columns, inside).to(tl.float32)
    if KIND is not None:
        up = tl.load(base + rows * ALL + ALL // 2 + columns, inside).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    for first in tl.range(0, SLOTS * RANK, OPERAND, num_stages=1):
        lines = first + tl.arange(0, OPERAND)[None, :]
        own, exists = slot == lines // RANK, lines < SLOTS * RANK
        if SLOTS * RANK <= OPERAND or tl.max(own.to(tl.int32)) > 0:
            block = tl.load(b + lines, exists, other=0.0)
            values = tl.load(low_rank + lines % RANK, own, other=0.0)
            total = tl.dot(values, block.T, total)
            if KIND is not None:
                block = tl.load(b + ALL // 2 * SLOTS * RANK + lines, exists, other=0.0)
                values = tl.load(low_rank + RANK + lines % RANK, own, other=0.0)
                up = tl.dot(values, block.T, up)
    if KIND is None:
        tl.store(out + rows * ALL + columns, total, inside)
    else:
        tl.store(out + rows * (ALL // 2) + columns, activate(total, up, KIND, LIMIT), inside)


def add_lora(
    base: torch.Tensor,
    x: torch.Tensor,
    layer: LoraLinear,
    slots: torch.Tensor,
    activation: Activation | None,
) -> torch.Tensor:
    (projections, slot_count, rank, depth), count = layer.a.shape, len(x)
    operand = min(1 << (slot_count * rank - 1).bit_length(), _OPERAND)
    split_steps = max(-(-depth // STEP // MAX_SPLITS), 4)
    splits, row_tiles = -(-depth // STEP // split_steps), -(-count // ROWS)
    low_rank = x.new_empty(count, projections, rank)
    sizes = slot_count, rank, operand
    _lora_shrink[projections * splits, -(-slot_count * rank // operand), row_tiles](
        x,
        layer.a,
        slots,
        x.new_empty(count, projections, splits, rank, dtype=torch.float32),
        layer.arrivals,
        low_rank,
        count,
        depth,
        projections,
        *sizes,
        ROWS,
        STEP,
        splits,
        split_steps,
        num_stages=STAGES,
        **PDL_LAUNCH,
    )
    heights = layer.heights[:1] if activation else layer.heights
    out = x.new_empty(count, heights[0]) if activation else base
    _lora_expand[sum(-(-height // COLUMNS) for height in heights), row_tiles](
        low_rank,
        layer.b,
        slots,
        base,
        out,
        count,
        (0, *itertools.accumulate(layer.heights)),
        *sizes,
        *constants(activation),
        ROWS,
        COLUMNS,
        **PDL_LAUNCH,
    )
    return out
