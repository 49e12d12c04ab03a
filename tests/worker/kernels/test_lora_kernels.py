"""LoRA's kernels against plain torch, which is itself held to peft."""

import pytest
import torch
from kernel_checks import DEVICE, ON_GPU, assert_close, exact

pytest.importorskip("triton")

from stretto.worker.kernels.lora import add_lora
from stretto.worker.layers.ops import Activation, Ops
from stretto.worker.lora import LoraLinear


@pytest.mark.parametrize(
    ("heights", "activation", "slots", "rank"),
    [((72, 8, 24), None, 3, 16), ((40, 40), Activation("silu"), 4, 48)],
)
def test_any_mix_of_adapters(randn, heights, activation, slots, rank):
    count, depth = (8192, 4104) if ON_GPU else (70, 264)
    a = randn(len(heights), slots, rank, depth) / depth**0.5
    arrivals = torch.zeros(count, dtype=torch.int32, device=DEVICE)
    layer = LoraLinear(a, randn(sum(heights), slots, rank) / rank**0.5 / 2, heights, arrivals)
    x, base = randn(count, depth), randn(count, sum(heights)) / 2
    chosen = torch.randint(slots + 1, (count,), dtype=torch.int32, device=DEVICE)
    chosen[64:128] = 1  # a tile that skips the other slots
    x[chosen == 0] = torch.nan  # like padding, which must harm no other token
    reference = layer._replace(a=exact(a), b=exact(layer.b))
    expected = Ops().add_lora(exact(base), exact(x), reference, chosen, activation)
    whole = add_lora(base.clone(), x, layer, chosen, activation)
    assert_close(whole, expected)
    assert not arrivals.any()
    if ON_GPU:  # the same bits in another batch and another slot
        moved = layer._replace(a=a.roll(1, 1), b=layer.b.roll(1, 1))
        others = torch.where(chosen > 0, chosen % slots + 1, 0)[5:30].clone()
        assert torch.equal(add_lora(base[5:30], x[5:30], moved, others, activation), whole[5:30])
