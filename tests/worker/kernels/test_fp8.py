"""The kernels for FP8 blocks, against the same weights dequantised."""

import pytest
import torch
from kernel_checks import DEVICE, ON_GPU, exact

pytest.importorskip("triton")

from stretto.worker.kernels.ops import FusedOps
from stretto.worker.kernels.pdl import CAPABILITY
from stretto.worker.layers.experts import Experts, ExpertWeights, Routing
from stretto.worker.layers.ops import Activation, LinearWeights, NormWeights, Ops, Residual

pytestmark = pytest.mark.skipif(ON_GPU and CAPABILITY != (9, 0), reason="Hopper's kernels")

SILU = Activation("silu")
ROUNDED_INPUTS, EXACT_INPUTS = 0.04 if ON_GPU else 0.12, 0.006  # the interpreter rounds coarsely
COUNTS = (1, 2, 9, 17, 50, 100, 256, 300, 1001, 8192) if ON_GPU else (1, 3, 70)


def blocks(*shape):
    """Codes, their scales, and the weights that they stand for."""
    codes = torch.randn(shape, device=DEVICE).mul(100).clamp(-448, 448).to(torch.float8_e4m3fn)
    groups = shape[-1] // 128
    scales = torch.rand(*shape[:-2], shape[-2] // 128, -(-groups // 4) * 4, device=DEVICE)
    scales = (scales + 0.1) / 60 / shape[-1] ** 0.5
    each = scales[..., :groups].repeat_interleave(128, -1).repeat_interleave(128, -2)
    return codes, scales, codes.double() * each


def error(ours, expected):
    return ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("count", COUNTS)
def test_dense(randn, count):
    width, depth = (1280, 1152) if ON_GPU else (256, 384)
    (codes, scales, dense), bias = blocks(width, depth), randn(width) / 4
    ours, layer = FusedOps(False), LinearWeights(codes, bias, scales)
    reference, tolerance = LinearWeights(dense, exact(bias)), EXACT_INPUTS
    tolerance = tolerance if count == 1 else ROUNDED_INPUTS
    x = randn(count, depth)
    x[:, 128:256] *= 8
    assert error(ours.linear(x, layer), Ops().linear(exact(x), reference)) < 1.2 * tolerance

    stream, norm = Residual(x, randn(count, depth)), NormWeights(randn(depth), 1e-6)
    expected, summed = Ops().normed_linear(exact(stream), exact(norm), reference, SILU)
    out, stream = ours.normed_linear(stream, norm, layer, SILU)
    assert error(out, expected) < 3 * tolerance
    assert error(stream.stream, summed.stream) < EXACT_INPUTS

    gate_up = randn(count, 2 * depth)
    expected = Ops().linear_of_gated(exact(gate_up), SILU, reference)
    assert error(ours.linear_of_gated(gate_up, SILU, layer), expected) < ROUNDED_INPUTS


def make_experts(hidden, inner, local, total):
    pair = blocks(len(local), 2 * inner, hidden), blocks(len(local), hidden, inner)
    return (
        Experts(*(ExpertWeights(*each[:2], None) for each in pair), SILU, local, total),
        Experts(*(ExpertWeights(each[2], None, None) for each in pair), SILU, local, total),
    )


@pytest.mark.parametrize("count", COUNTS if ON_GPU else (1, 9))
def test_experts(randn, count):
    sizes = (1024, 384, range(2, 16), 16) if ON_GPU else (256, 128, range(1, 3), 3)
    experts, reference = make_experts(*sizes)
    x, logits = randn(count, sizes[0]), torch.randn(count, experts.total, device=DEVICE)
    rows, routing = torch.zeros(count, dtype=torch.int32, device=DEVICE), Routing(3)
    expected, _ = Ops().experts(exact(x), exact(logits), routing, reference, rows, 1)
    ours, _ = FusedOps(False).experts(x, logits, routing, experts, rows, 1)
    assert error(ours, expected) < 2 * (EXACT_INPUTS if count <= 4 else ROUNDED_INPUTS)


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_batch(randn):
    (codes, scales, _), (experts, _) = blocks(1280, 1024), make_experts(1024, 384, range(16), 16)
    x, logits = randn(8192, 1024), torch.randn(8192, 16, device=DEVICE)
    ops, rows = FusedOps(True), torch.zeros(8192, dtype=torch.int32, device=DEVICE)

    def run(some):
        routed, _ = ops.experts(x[some], logits[some], Routing(3), experts, rows[some], 1)
        return torch.cat([ops.linear(x[some], LinearWeights(codes, None, scales)), routed], 1)

    whole = run(slice(None))
    for count in (1, 7, 30, 100, 300, 1500):
        some = torch.randperm(8192, device=DEVICE)[:count]
        assert torch.equal(run(some), whole[some]), count
