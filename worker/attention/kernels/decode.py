"""Decode attention that reads lengths and page tables on the device, so a graph can replay it.

A step's KV is cut into pieces of equal length, about as many as keep the GPU busy. One long row
among short ones is thus shared out, while the grid and the scratch memory have fixed bounds.
Each program attends over one piece for one KV head; the last to finish a row merges its pieces.

To be invariant, rows are not cut, and chunks of prompts run here too, a few tokens to a program.
A token then sums over the same tiles in the same order, however it is run.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from ....protocol.steps import Chunk
from ...models.kernels.overlap import OVERLAPPED, await_inputs, let_next_start
from ...rows import RowTables
from ...transfer import to_device

_FIELDS = tl.constexpr(8)  # int32s that describe a piece; seven are used


@triton.jit(do_not_specialize=["row_count"])
def _cut(
    rows,
    row_count,
    positions,
    pieces,
    SPARE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Describe BLOCK pieces. There are at most `row_count + SPARE`; the others are empty."""
    index = tl.arange(0, ROWS)
    row = tl.load(rows + index, index < row_count, other=0)
    length = tl.load(positions + index, index < row_count, other=-1) + 1
    size = tl.max(length) if SPARE == 0 else tl.cdiv(tl.cdiv(tl.sum(length), SPARE), TILE) * TILE
    count = tl.cdiv(length, size)
    first = tl.cumsum(count, 0) - count

    piece = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    owns = (first[None, :] <= piece[:, None]) & (piece[:, None] < (first + count)[None, :])
    own_first = tl.sum(tl.where(owns, first[None, :], 0), 1)
    start = (piece - own_first) * size
    record = pieces + piece * _FIELDS
    tl.store(record, tl.sum(tl.where(owns, index[None, :], 0), 1))
    tl.store(record + 1, tl.sum(tl.where(owns, row[None, :], 0), 1))
    tl.store(record + 2, start)
    tl.store(record + 3, tl.minimum(start + size, tl.sum(tl.where(owns, length[None, :], 0), 1)))
    tl.store(record + 4, own_first)
    tl.store(record + 5, tl.sum(tl.where(owns, count[None, :], 0), 1))
    tl.store(record + 6, 1)


@triton.jit
def _merge(partials, log_sums, first, count, HEADS, DIM, heads, is_head, AT_ONCE: tl.constexpr):
    """The attention over a whole row, from that over each of its pieces, always in one order."""
    dims = tl.arange(0, DIM)
    peak = tl.full(heads.shape, float("-inf"), tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    merged = tl.zeros((heads.shape[0], DIM), tl.float32)
    for done in range(0, count, AT_ONCE):
        piece = done + tl.arange(0, AT_ONCE)
        cell = (first + piece)[:, None] * HEADS + heads[None, :]
        inside = (piece < count)[:, None] & is_head[None, :]
        # .cg: other programs wrote these, so this multiprocessor's own cache may be stale.
        log_sum = tl.load(log_sums + cell, inside, other=-1e30, cache_modifier=".cg")
        partial = tl.load(
            partials + cell[:, :, None] * DIM + dims,
            inside[:, :, None],
            other=0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(log_sum, 0))
        weight, decay = tl.exp2(log_sum - new_peak[None, :]), tl.exp2(peak - new_peak)
        merged = merged * decay[:, None] + tl.sum(weight[:, :, None] * partial, 0)
        total = total * decay + tl.sum(weight, 0)
        peak = new_peak
    return merged / total[:, None]


@triton.jit
def _attend(
    queries,
    keys,
    values,
    out,
    pages,
    pieces,
    partials,
    log_sums,
    arrivals,
    SCALE: tl.constexpr,
    MAX_PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    HEADS: tl.constexpr = KV_HEADS * GROUP
    DOT_ROWS: tl.constexpr = max(GROUP_BLOCK, 16)  # the least that a tensor core takes
    await_inputs()
    let_next_start()
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    record = pieces + piece * _FIELDS
    token, row = tl.load(record), tl.load(record + 1)
    start, end = tl.load(record + 2), tl.load(record + 3)
    first, count = tl.load(record + 4), tl.load(record + 5)
    tokens = tl.load(record + 6)  # adjacent ones, of which the last sees up to `end`
    if count == 0:
        return

    dims = tl.arange(0, DIM)
    later, member = tl.arange(0, DOT_ROWS) // GROUP_BLOCK, tl.arange(0, DOT_ROWS) % GROUP_BLOCK
    heads = kv_head * GROUP + member
    is_head = (member < GROUP) & (later < tokens)
    ends = end - tl.maximum(tokens - 1 - later, 0)
    cells = ((token + later) * HEADS + heads)[:, None] * DIM + dims
    query = tl.load(queries + cells, is_head[:, None], other=0.0)

    peak = tl.full((DOT_ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((DOT_ROWS,), tl.float32)
    mixed = tl.zeros((DOT_ROWS, DIM), tl.float32)
    for tile in range(start, end, TILE):
        position = tile + tl.arange(0, TILE)
        inside = position < end
        page = tl.load(pages + row * MAX_PAGES + position // PAGE, inside, other=0)
        slot = (page * PAGE + position % PAGE).to(tl.int64)
        stored = ((slot * KV_HEADS + kv_head) * DIM)[:, None] + dims
        key = tl.load(keys + stored, inside[:, None], other=0.0)
        value = tl.load(values + stored, inside[:, None], other=0.0)
        visible = position[None, :] < ends[:, None]
        scores = tl.where(visible, tl.dot(query, tl.trans(key)) * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    mixed /= total[:, None]

    if count == 1:
        tl.store(out + cells, mixed, is_head[:, None])
        return
    tl.store(partials + (piece * HEADS + heads)[:, None] * DIM + dims, mixed, is_head[:, None])
    tl.store(log_sums + piece * HEADS + heads, peak + tl.log2(total), is_head)
    tl.debug_barrier()  # every thread's stores come before the one thread's atomic
    arrived = arrivals + token * KV_HEADS + kv_head
    if tl.atomic_add(arrived, 1, sem="acq_rel") == count - 1:
        tl.store(arrived, 0)
        group = kv_head * GROUP + tl.arange(0, GROUP_BLOCK)
        in_group = tl.arange(0, GROUP_BLOCK) < GROUP
        AT_ONCE: tl.constexpr = max(4096 // (GROUP_BLOCK * DIM), 1)
        merged = _merge(partials, log_sums, first, count, HEADS, DIM, group, in_group, AT_ONCE)
        tl.store(out + (token * HEADS + group)[:, None] * DIM + dims, merged, in_group[:, None])


class DecodeAttention:
    TILE = 64
    PROGRAMS = 512  # how many the KV is shared out to, beyond one for each row and KV head
    WARPS = 2
    STAGES = 3
    _CUT_BLOCK = 8

    def __init__(
        self, tables: RowTables, heads: int, kv_heads: int, head_dim: int, invariant: bool = False
    ) -> None:
        self._tables = tables
        self._spare = 0 if invariant else max(self.PROGRAMS // kv_heads, 1)
        self._tokens_a_program = max(16 // triton.next_power_of_2(heads // kv_heads), 1)
        self._row_block = triton.next_power_of_2(tables.padding_row + 1)
        most = tables.padding_row + self._spare + self._CUT_BLOCK
        device = tables.device
        self._scratch = (
            torch.zeros(most, _FIELDS.value, dtype=torch.int32, device=device),
            torch.empty(most, heads, head_dim, dtype=torch.float32, device=device),
            torch.empty(most, heads, dtype=torch.float32, device=device),
            torch.zeros(tables.padding_row, kv_heads, dtype=torch.int32, device=device),
        )
        self._kv_heads = kv_heads
        self._constants = (
            math.log2(math.e) / math.sqrt(head_dim),
            tables.pages.shape[1],
            tables.page_size,
            kv_heads,
            heads // kv_heads,
            triton.next_power_of_2(heads // kv_heads),
            head_dim,
            self.TILE,
        )

    def plan(self, rows: torch.Tensor, positions: torch.Tensor) -> None:
        """Once a step, for all layers. A row with a draft comes once for each of its tokens."""
        _cut[(triton.cdiv(len(rows) + self._spare, self._CUT_BLOCK),)](
            rows,
            len(rows),
            positions,
            self._scratch[0],
            self._spare,
            self.TILE,
            self._row_block,
            self._CUT_BLOCK,
        )

    def plan_chunks(self, first_token: int, chunks: list[Chunk]) -> torch.Tensor:
        """Pieces for `run_pieces`, the longest first."""
        records = []
        for chunk in chunks:
            offsets = np.arange(0, chunk.count, self._tokens_a_program)
            tokens = np.minimum(chunk.count - offsets, self._tokens_a_program)
            fields = (
                first_token + offsets,
                chunk.row,
                0,
                chunk.start + offsets + tokens,
                0,
                1,
                tokens,
                0,
            )
            records.append(np.stack(np.broadcast_arrays(*fields), axis=1))
            first_token += chunk.count
        pieces = np.concatenate(records, dtype=np.int32)
        return to_device(pieces[np.argsort(-pieces[:, 3])], self._tables.device)

    def run(
        self, row_count: int, queries: torch.Tensor, kv: torch.Tensor, out: torch.Tensor
    ) -> None:
        """The planned rows are the first `row_count` of `queries` and `out`."""
        self.run_pieces(self._scratch[0][: row_count + self._spare], queries, kv, out)

    def run_pieces(
        self, pieces: torch.Tensor, queries: torch.Tensor, kv: torch.Tensor, out: torch.Tensor
    ) -> None:
        _attend[(len(pieces) * self._kv_heads,)](
            queries,
            kv[0],
            kv[1],
            out,
            self._tables.pages,
            pieces,
            *self._scratch[1:],
            *self._constants,
            num_warps=self.WARPS,
            num_stages=self.STAGES,
            **OVERLAPPED,
        )
