"""Routing and the experts' kernels against plain torch, which is itself held to transformers."""

import pytest
import torch
from kernel_checks import DEVICE, exact

pytest.importorskip("triton")

from stretto.worker.kernels import moe_gemm
from stretto.worker.kernels.ops import FusedOps
from stretto.worker.kernels.routing import route
from stretto.worker.layers.experts import Experts, ExpertWeights, Routing
from stretto.worker.layers.ops import Activation, Ops

PADDING = 9
SILU, GELU, CLAMPED = Activation("silu"), Activation("gelu_tanh"), Activation("clamped", 1.5)


def rows_of(tokens, padding=0):
    rows = torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    rows[tokens - padding :] = PADDING
    return rows


def make_experts(randn, hidden, inner, count, activation, local=None, is_mxfp4=False):
    local = local or range(count)

    def projection(outputs, depth):
        bias = randn(len(local), outputs) / 4 if activation is CLAMPED else None
        if not is_mxfp4:
            return ExpertWeights(randn(len(local), outputs, depth) / depth**0.5, None, bias)
        shape, low = (len(local), outputs), 124 - depth.bit_length() // 2
        packed = torch.randint(256, (*shape, depth // 2), dtype=torch.uint8, device=DEVICE)
        scales = packed.new_zeros(*shape, -(-depth // 512) * 16).random_(low, low + 3)
        return ExpertWeights(packed, scales, bias)

    return Experts(
        projection(2 * inner, hidden), projection(hidden, inner), activation, local, count
    )


def check(randn, experts, hidden, top_k, tokens, invariant=False, padding=0, has_shared=False):
    x, logits = randn(tokens, hidden), torch.randn(tokens, experts.total, device=DEVICE)
    rows, routing = rows_of(tokens, padding), Routing(top_k, has_shared=has_shared)
    expected, _ = Ops().experts(exact(x), exact(logits), routing, exact(experts), rows, PADDING)
    x[tokens - padding :] = logits[tokens - padding :] = torch.nan
    ours, _ = FusedOps(invariant).experts(x, logits, routing, experts, rows, PADDING)
    error = (ours - expected).abs().max() / expected.abs().max()
    assert error < 2 * torch.finfo(x.dtype).eps
    return x, logits, ours


@pytest.mark.parametrize(
    "routing",
    [
        {"top_k": 3},
        {"top_k": 4, "renormalize": False, "expert_scales": True},
        {"top_k": 3, "selection_bias": True},
        {"top_k": 5, "selection_bias": True, "groups": 4, "kept_groups": 2, "scale": 2.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("experts", [12, 160])
def test_routing(routing, experts):
    torch.manual_seed(0)
    tensors = {
        name: torch.randn(experts, device=DEVICE) for name, on in routing.items() if on is True
    }
    routing, logits = Routing(**routing | tensors), 2 * torch.randn(8, experts, device=DEVICE)
    expected_ids, expected = routing.choose(logits[:6])
    logits[6:] = torch.nan  # a request that has overflowed, and padding
    ids, weights = route(logits, routing, rows_of(8, 1), PADDING, range(experts), None)
    assert ids[:6].tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights[:6], expected)
    assert len(set(ids[6].tolist()) & set(range(experts))) == routing.top_k
    assert weights[6].isnan().all() and (ids[7] == -1).all()


@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (3, 1), (24, 3)])
@pytest.mark.parametrize(
    ("hidden", "inner", "activation", "local", "is_mxfp4"),
    [
        (64, 22, SILU, None, False),
        (72, 40, GELU, range(1, 3), False),
        (96, 160, CLAMPED, None, True),
    ],
)
def test_experts(randn, hidden, inner, activation, local, is_mxfp4, tokens, padding):
    experts = make_experts(randn, hidden, inner, 3, activation, local, is_mxfp4)
    check(randn, experts, hidden, 2, tokens, padding=padding)


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_shared_expert_as_every_tokens_last_choice(randn, tokens):
    check(randn, make_experts(randn, 64, 32, 5, SILU), 64, 2, tokens, padding=1, has_shared=True)


@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_inputs_that_are_sorted_for_tma(randn, is_mxfp4, monkeypatch):
    tiles = moe_gemm.GroupedTiles(16, 64, 128, 4, 2, sorts_inputs=True)
    monkeypatch.setattr(moe_gemm, "choose_grouped_tiles", lambda *_: tiles)
    experts = make_experts(randn, 96, 64, 3, CLAMPED, range(1, 3), is_mxfp4)
    check(randn, experts, 96, 2, 30, padding=2)


def test_mxfp4_experts_that_are_decoded_ahead_of_a_large_step(randn, monkeypatch):
    monkeypatch.setattr(moe_gemm, "DEQUANTIZE_FROM", 1)
    check(randn, make_experts(randn, 160, 64, 3, CLAMPED, is_mxfp4=True), 160, 2, 6)


def test_a_few_tokens_choose_three_mxfp4_experts_on_two_ranks(randn):
    check(randn, make_experts(randn, 64, 544, 4, CLAMPED, range(2, 4), is_mxfp4=True), 64, 3, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "inner", "count", "top_k", "activation", "is_mxfp4"),
    [
        (2048, 768, 128, 8, SILU, False),
        (2816, 704, 128, 8, GELU, False),
        (2880, 2880, 32, 4, CLAMPED, True),
    ],
    ids=["qwen3-30b", "gemma-4-26b", "gpt-oss-20b"],
)
def test_real_shapes_and_their_bits_in_any_batch(hidden, inner, count, top_k, activation, is_mxfp4):
    def randn(*shape):
        return torch.randn(shape, device=DEVICE).bfloat16()

    torch.manual_seed(0)
    experts = make_experts(randn, hidden, inner, count, activation, is_mxfp4=is_mxfp4)
    for tokens in (1, 4):
        x, logits, first = check(randn, experts, hidden, top_k, tokens)
        few = x, logits, Routing(top_k), experts, rows_of(tokens), PADDING
        assert all(FusedOps(False).experts(*few)[0].equal(first) for _ in range(500))
    x, logits, whole = check(randn, experts, hidden, top_k, 8192, invariant=True)
    for tokens in (1, 30, 130, 300, 700, 2000, 5000) * 30:  # often, since a race may be rare
        part = x[:tokens], logits[:tokens], Routing(top_k), experts, rows_of(tokens), PADDING
        assert torch.equal(FusedOps(invariant=True).experts(*part)[0], whole[:tokens]), tokens
