"""A router's top-k choice of experts, with a program for each token.

For the grouped GEMM it also sorts: each choice takes the next place in its expert's list. The order
within a list varies from run to run, and changes no token's result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..layers.experts import Routing
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

COUNT_STRIDE = tl.constexpr(8)  # a cache sector for each counter, so that atomics don't queue


class ExpertLists(NamedTuple):
    """For each of this rank's experts, the choices of it. A choice is token * top_k + rank."""

    counts: torch.Tensor  # int32 [experts, COUNT_STRIDE]
    choices: torch.Tensor  # int32 [experts, at least tokens]


@triton.jit
def _best(scores, ids, NONE: tl.constexpr):
    """The id of the highest score; the lowest id among ties."""
    return tl.min(tl.where(scores == tl.max(scores), ids, NONE))


@triton.jit
def _in_best_groups(scores, ids, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Which experts are in the KEPT groups whose two best scores have the highest sums."""
    group_scores = tl.full(ids.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(ids // SIZE == group, scores, float("-inf"))
        second = tl.max(tl.where(ids == _best(members, ids, ids.shape[0]), float("-inf"), members))
        group_scores = tl.where(ids // SIZE == group, tl.max(members) + second, group_scores)
    kept = ids < 0
    for _ in range(KEPT):
        best = _best(tl.where(kept, float("-inf"), group_scores), ids, ids.shape[0])
        kept |= ids // SIZE == best // SIZE
    return kept


@triton.jit(do_not_specialize=["list_stride"])
def _route(
    logits,
    rows,
    selection_bias,
    expert_scales,
    chosen_ids,
    chosen_weights,
    counts,
    choices,
    list_stride,
    PADDING_ROW: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,  # without a shared one
    HAS_SHARED: tl.constexpr,
    FIRST: tl.constexpr,  # of this rank's experts
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pdl_launch_dependents()
    pdl_wait()
    token, ids = tl.program_id(0), tl.arange(0, BLOCK)
    exists = ids < EXPERTS
    is_real = tl.load(rows + token) != PADDING_ROW
    # Padding's hidden states may be anything, so its logits aren't read.
    values = tl.load(logits + token * STRIDE + ids, exists & is_real, other=0.0)
    if HAS_SHARED:
        gate = tl.load(logits + token * STRIDE + EXPERTS, is_real, other=0.0)
    values = tl.where(exists, values, float("-inf"))
    if SIGMOID:
        weights = tl.sigmoid(values)
        scores = weights + tl.load(selection_bias + ids, exists, other=0.0)
    else:
        weights = tl.exp(values - tl.max(values))
        weights, scores = weights / tl.sum(weights), values
    # A NaN must still choose experts that exist. Its weights carry the NaN on to the logits.
    scores = tl.where(exists, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    if GROUPS > 1:
        kept = _in_best_groups(scores, ids, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)
        scores = tl.where(kept, scores, float("-inf"))

    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = ids == _best(scores, ids, BLOCK)
        ranks, scores = tl.where(is_best, rank, ranks), tl.where(is_best, float("-inf"), scores)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        weights /= tl.sum(tl.where(chosen, weights, 0.0)) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids, exists, other=0.0).to(tl.float32)
    choice = token * (TOP_K + HAS_SHARED) + ranks
    tl.store(chosen_ids + choice, tl.where(is_real, ids, -1), chosen)
    tl.store(chosen_weights + choice, weights * SCALE, chosen)
    if counts is not None:
        local = ids - FIRST
        listed = chosen & is_real & (local >= 0) & (local < LOCAL)
        place = tl.atomic_add(counts + local * COUNT_STRIDE, 1, listed, sem="relaxed")
        tl.store(choices + local * list_stride + place, choice, listed)
    if HAS_SHARED:
        last = token * (TOP_K + 1) + TOP_K
        tl.store(chosen_ids + last, tl.where(is_real, EXPERTS, -1))
        tl.store(chosen_weights + last, tl.sigmoid(gate))
        if counts is not None:
            at = tl.atomic_add(counts + EXPERTS * COUNT_STRIDE, 1, is_real, sem="relaxed")
            tl.store(choices + EXPERTS * list_stride + at, last, is_real)


def route(
    logits: torch.Tensor,
    routing: Routing,
    rows: torch.Tensor,
    padding_row: int,
    local: range,
    lists: ExpertLists | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts, best first and -1 for padding, and their weights. Fills `lists`."""
    tokens, experts = len(logits), logits.shape[1] - routing.has_shared
    ids = rows.new_empty(tokens, routing.top_k + routing.has_shared)
    weights = logits.new_empty(ids.shape)
    _route[(tokens,)](
        logits,
        rows,
        routing.selection_bias,
        routing.expert_scales,
        ids,
        weights,
        *(lists or (None, None)),
        lists.choices.stride(0) if lists else 0,
        padding_row,
        logits.stride(0),
        experts,
        int(routing.has_shared),
        local.start,
        len(local),
        routing.top_k,
        routing.selection_bias is not None,
        routing.renormalize,
        routing.groups,
        routing.kept_groups,
        routing.scale,
        max(1 << (experts - 1).bit_length(), 32),
        num_warps=1,
        **PDL_LAUNCH,
    )
    return ids, weights


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Its expert; its start in that list; the list's length; and the lists' lengths before it."""
    ids = tl.arange(0, BLOCK)
    count = tl.load(counts + ids * COUNT_STRIDE, ids < EXPERTS, other=0)
    tiles = tl.cdiv(count, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    start = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    length = tl.load(counts + expert * COUNT_STRIDE, expert < EXPERTS, other=0)
    return expert, start, length, tl.sum(tl.where(before, count, 0))


def most_tiles(choices: int, experts: int, rows: int) -> int:
    return min(choices, (choices + experts * (rows - 1)) // rows)


def list_arguments(lists: ExpertLists, top_k: int) -> tuple[object, ...]:
    experts = len(lists.counts)
    return *lists, lists.choices.stride(0), experts, 1 << (experts - 1).bit_length(), top_k
