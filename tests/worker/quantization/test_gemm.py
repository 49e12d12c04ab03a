"""The GPU's GEMMs on quantised weights, against the same weights dequantised."""

from types import SimpleNamespace

import pytest
import torch

from stretto.worker.quantization.matrix import random_matrix
from stretto.worker.quantization.schemes import Format, Scheme

pytestmark = pytest.mark.gpu

LAYOUTS = {  # with whether inputs are rounded to FP8
    "fp8-blocks": (Format("fp8", 128, 128), True),
    "fp8-channels": (Format("fp8"), True),
    "fp8-weights-only": (Format("fp8", 128, 128), False),
    "int4": (Format("int4", 128), False),
    "int4-zeros-one-group": (Format("gptq", has_zeros=True), False),
    "mxfp4": (Format("mxfp4", 32), False),
}


def make(layout, shape, dtype, invariant):
    from stretto.worker.quantization.gemm import QuantizedGemm

    (stored, fp8_inputs), generator = LAYOUTS[layout], torch.Generator("cuda").manual_seed(0)
    matrices = []
    for _ in range(shape[0]):
        matrix = random_matrix(stored, shape[1:], (slice(None),) * 2, generator)
        factors = torch.rand_like(matrix.scales)[:: stored.block_rows].add(0.5).bfloat16().float()
        scales = 2**-10 * factors.repeat_interleave(stored.block_rows, 0)
        zeros = matrix.zeros.random_(16) if stored.has_zeros else None
        whole = 1.0 if stored.kind == "int4" or stored.block_rows > 1 else 0.3
        matrices.append(matrix._replace(scales=scales, zeros=zeros, global_scale=whole))
    options = SimpleNamespace(
        scheme=Scheme(stored, fp8_inputs=fp8_inputs), dtype=dtype, invariant=invariant
    )
    gemm = QuantizedGemm("w", stored, shape, shape[0] > 1, options)
    gemm.load(matrices)
    return gemm, [matrix.dequantize() for matrix in matrices], 0.04 if fp8_inputs else 0.006


def error(ours, expected):
    return ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense(layout):
    dtype = torch.float16 if layout in ("fp8-channels", "int4-zeros-one-group") else torch.bfloat16
    inputs = 1024 if "blocks" in layout or layout == "int4" else 576
    gemm, (weight,), tolerance = make(layout, (1, 1280, inputs), dtype, invariant=False)
    for rows in (1, 2, 9, 17, 50, 100, 256, 300, 1000, 8192):
        x = torch.randn(rows, inputs, device="cuda").to(dtype)
        assert error(gemm(x), x.float() @ weight.T) < tolerance, rows


@pytest.mark.parametrize("experts", [1, 8])
@pytest.mark.parametrize("layout", ["fp8-blocks", "int4"])
def test_a_row_has_the_same_bits_in_any_batch(layout, experts):
    gemm, weights, tolerance = make(layout, (experts, 768, 512), torch.bfloat16, invariant=True)
    x = torch.randn(8192, 512, device="cuda").bfloat16()
    owners = torch.randint(experts, (8192,), device="cuda").sort().values

    def run(rows):
        bounds = torch.searchsorted(owners[rows], torch.arange(experts + 1, device="cuda")).int()
        return gemm(x[rows], bounds if experts > 1 else None)

    whole = run(torch.arange(8192, device="cuda"))
    expected = torch.cat([x[owners == e].float() @ weight.T for e, weight in enumerate(weights)])
    assert error(whole, expected) < tolerance
    for count in (1, 7, 30, 100, 300, 1500):
        rows = torch.randperm(8192, device="cuda")[:count].sort().values
        assert torch.equal(run(rows), whole[rows]), count
