"""The prefill kernel lets an image's tokens see each other, as the CPU's attention does."""

import pytest
import torch
from kernel_checks import DEVICE, assert_close

pytest.importorskip("triton")

from stretto.protocol.steps import Chunk
from stretto.worker.kernels.prefill import PrefillAttention
from stretto.worker.kv_cache import AttentionSpec, LayerCache
from stretto.worker.rows import RowTables


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("window", [None, 24])
def test_images_in_a_chunk(randn, window, invariant):
    """The first image began before the chunk. The second takes several query tiles and KV tiles."""
    spec = AttentionSpec(4, 1, 32, 32**-0.5, window, bidirectional=True)
    start, end, images = 40, 100, ((40, 43), (50, 90))
    tables, cache = RowTables(1, end, 16, DEVICE), LayerCache(spec, 0, None)
    tables.pages[0, 0] = torch.arange(tables.max_pages)
    cache.tensor, queries = randn(2, 16 * tables.max_pages, 1, 32), 2 * randn(end - start, 4, 32)
    cache.tensor[:, end:] = torch.nan

    own, other = torch.arange(start, end, device=DEVICE)[:, None], torch.arange(end, device=DEVICE)
    visible = other <= own
    for first, stop in images:
        visible |= (first <= own) & (own < stop) & (other < stop)
    visible &= own - other < (window or end)
    keys, values = cache.tensor[:, :end, 0].double()
    scores = (queries.double() @ keys.T * spec.scale).masked_fill(~visible[:, None], -torch.inf)

    prefill, out = PrefillAttention(tables, spec, invariant), torch.full_like(queries, torch.nan)
    tiles = prefill.plan_query_tiles(0, [Chunk(0, start, end - start, True, bidirectional=images)])
    prefill.run(torch.from_numpy(tiles).to(DEVICE), queries, cache, None, out)
    assert_close(out, scores.softmax(-1) @ values)
