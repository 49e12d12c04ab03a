import numpy as np
import pytest
import sampling_reference as reference
import torch
import triton
import triton.language as tl
from sampling_rig import ON_GPU
from scipy import stats

from stretto.worker.sampling import noise
from stretto.worker.sampling.kernels.gumbel import exponential


def test_words_are_splitmix64s():
    # The generator's published first outputs for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    words = noise.random_words(torch.tensor(1234567), torch.arange(3))
    assert words.numpy().view(np.uint64).tolist() == expected
    assert reference.splitmix64(1234567, np.arange(3)).tolist() == expected


@triton.jit
def exponentials(words, out):
    at = tl.arange(0, 4)
    tl.store(out + at, exponential(tl.load(words + at).to(tl.uint64)))


def test_extreme_words_give_positive_finite_noise():
    words = torch.tensor([0, -1, 2**63 - 1, -(2**63)], device="cuda" if ON_GPU else "cpu")
    from_kernel = torch.zeros(4, device=words.device)
    exponentials[(1,)](words, from_kernel)
    expected = pytest.approx([24 * np.log(2), 2**-24, np.log(2), np.log(2)], rel=1e-5)
    assert noise.exponential(words).tolist() == expected
    assert from_kernel.tolist() == expected


def test_the_noise_is_independent_and_exponential():
    seeds, positions = torch.arange(4000) % 50, torch.arange(4000) // 50
    values = noise.exponential_noise(seeds, positions, 130).double().numpy()
    assert stats.kstest(values.ravel(), "expon").pvalue > 1e-3
    assert stats.kstest(128 * values[:, :128].min(1), "expon").pvalue > 1e-3
    assert stats.chisquare(np.bincount(values.argmin(1))).pvalue > 1e-3
    # Along positions, seeds and ids.
    cube = values.reshape(80, 50, 130)
    for axis in range(3):
        assert abs(np.corrcoef(cube.ravel(), np.roll(cube, 1, axis).ravel())[0, 1]) < 0.005
