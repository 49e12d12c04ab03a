"""Looks up each token's id, position and KV slot in the rows' tables."""

import torch
import triton
import triton.language as tl

from ..forward_batch import TokenInputs
from ..rows import RowTables


@triton.jit(do_not_specialize=["count", "stride"])
def _prepare_inputs(
    inputs,
    out,
    count,
    stride,
    lengths,
    tokens,
    pages,
    MAX_LEN: tl.constexpr,
    MAX_PAGES: tl.constexpr,
    PAGE_TABLES: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    row = tl.load(inputs + index, inside, other=0).to(tl.int64)
    decodes = tl.load(inputs + 2 * stride + index, inside, other=0) != 0
    position = tl.load(inputs + stride + index, inside, other=0)
    position += tl.load(lengths + row, decodes, other=1) - 1
    draft = tl.load(inputs + 3 * stride + index, inside, other=-1)
    known = tl.load(tokens + row * MAX_LEN + position)
    tl.store(tokens + row * MAX_LEN + position, draft, draft >= 0)
    entry = pages + row * MAX_PAGES + position // PAGE
    tl.store(out + index, tl.where(draft >= 0, draft, known), inside)
    tl.store(out + stride + index, position, inside)
    for table in tl.static_range(PAGE_TABLES):
        tl.store(
            out + (2 + table) * stride + index, tl.load(entry) * PAGE + position % PAGE, inside
        )
        entry += TABLE_STRIDE


def prepare_inputs(tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
    packed = inputs.packed
    count, stride, block = packed.shape[1], packed.stride(0), 256
    out = packed.new_empty(2 + len(tables.pages), stride)
    sizes = (
        tables.max_len,
        tables.max_pages,
        len(tables.pages),
        tables.pages.stride(0),
        tables.page_size,
        block,
    )
    _prepare_inputs[(-(-count // block),)](
        packed, out, count, stride, tables.lengths, tables.tokens, tables.pages, *sizes
    )
    return out[:, :count].unbind()
