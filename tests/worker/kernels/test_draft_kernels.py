"""The kernels of draft heads and trees against their plain torch forms, in float64."""

import copy
from types import SimpleNamespace

import pytest
import torch
from kernel_checks import DEVICE, assert_close

pytest.importorskip("triton")

from stretto.worker.attention.tree import TreeAttention, TreeMask
from stretto.worker.forward_batch import QKV
from stretto.worker.kernels.tree_attention import TreeKernel
from stretto.worker.kv_cache import AttentionSpec, LayerCache
from stretto.worker.rows import RowTables
from stretto.worker.speculative.head_cache import HeadCache

CPU = torch.device("cpu")


def tables_with(lengths, device, page_size=16):
    tables = RowTables(len(lengths), max(lengths) + 64, page_size, device)
    tables.lengths[:-1] = torch.tensor(lengths)
    order = torch.randperm(tables.pages.numel(), generator=torch.Generator().manual_seed(0))
    tables.pages.copy_(order.view(tables.pages.shape))
    return tables


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("spec", "lengths", "width", "first"),
    [
        (AttentionSpec(3, 1, 64, 0.1), [1, 600], 13, 1),
        (AttentionSpec(2, 1, 80, 0.1, window=300, soft_cap=3.0, has_sinks=True), [400, 5], 4, 0),
        on_gpu(AttentionSpec(32, 8, 128, 0.1), [5000, 70, 300], 33, 0),
        on_gpu(AttentionSpec(16, 2, 256, 0.1), [20000], 1, 1),
        on_gpu(AttentionSpec(16, 2, 512, 0.1), [900], 8, 0),
    ],
)
def test_tree_attention(randn, spec, lengths, width, first):
    tables, on_cpu, trees = tables_with(lengths, DEVICE), tables_with(lengths, CPU), len(lengths)
    rows, ancestors = torch.arange(trees, dtype=torch.int32), torch.ones(trees, width).long()
    depths = torch.zeros(trees, width, dtype=torch.int32)
    for node in range(1, width):
        parents = torch.randint(node, (trees,))
        ancestors[:, node] = ancestors[rows, parents] | 1 << node
        depths[:, node] = depths[rows, parents] + 1
    roots = on_cpu.lengths[:-1, None] - 1
    tail = on_cpu.slots(rows[:, None], roots + torch.arange(width + 1).int())[0]
    mask = TreeMask(rows, (roots + depths).flatten(), ancestors, [tail], first)
    cache = LayerCache(spec, 0, None)
    cache.tensor = randn(2, tables.pages.numel() * 16, spec.kv_heads + 1, spec.head_dim)[:, :, 1:]
    cache.tensor[:, tail[:, -1]] = torch.nan  # no token sees this entry
    queries = randn(trees * width, spec.heads, spec.head_dim)
    sinks = randn(spec.heads) if spec.has_sinks else None

    exact, qkv = copy.copy(cache), QKV(queries.cpu().double(), None, None)
    exact.tensor = cache.tensor.cpu().double()
    plan = TreeAttention(spec, on_cpu).plan(mask)
    expected = plan.run(qkv, exact, None if sinks is None else sinks.cpu().double())
    mask = TreeMask(*(each.to(DEVICE) for each in mask[:3]), [tail.to(DEVICE)], first)
    kernel = TreeKernel(tables, spec)
    for _ in range(2):  # the second run finds the counters as the first left them
        assert_close(kernel.run(mask, queries, cache, sinks).cpu(), expected)


def test_features_of_the_position_before(randn):
    """Row 1 starts from a page that row 0 fills in the same step. Then both verify drafts."""
    tables = tables_with([20, 20], DEVICE, page_size=4)
    tables.pages[0, 1, :2] = tables.pages[0, 0, :2]
    known = randn(2, 16, 24)  # by row and position
    known[1, :8] = known[0, :8]
    cache = HeadCache(tables, known.dtype, 24, max_draft=2, scratch_slots=1)
    cache.add_layer(AttentionSpec(1, 1, 16, 1.0), None)
    cache.lay_out(frees_windows=False)
    cache.allocate(tables.pages.numel())
    cache.uses_kernels = True
    for runs in ([(1, 8, 10), (0, 0, 10)], [(0, 10, 13), (1, 9, 12)], [(0, 10, 11), (1, 12, 13)]):
        tokens = [(row, at) for row, start, end in runs for at in range(start, end)]
        rows, positions = torch.tensor(tokens, dtype=torch.int32, device=DEVICE).T.contiguous()
        batch = SimpleNamespace(rows=rows, positions=positions, slots=tables.slots(rows, positions))
        previous, expected = cache.shift(known[rows, positions], batch), known[rows, positions - 1]
        assert torch.equal(previous[positions > 0], expected[positions > 0])
    assert torch.equal(cache.previous(batch), expected)

    cache.add([SimpleNamespace(row=1, parent_row=0)])  # a beam, which goes on from position 10
    batch.positions[1] = 11
    assert torch.equal(cache.previous(batch)[1], known[0, 10])
