"""The gated delta rule's back ends against its recurrence, however a sequence is cut into steps."""

import random

import pytest
import torch
from delta_rig import DeltaRig
from kernel_checks import DEVICE, DTYPES, ON_GPU

from stretto.worker.attention.delta_torch import TorchDeltaBackend
from stretto.worker.attention.delta_triton import TritonDeltaBackend
from stretto.worker.kernels.gates import add_gated, gate_heads
from stretto.worker.state_cache import DeltaSpec

SPEC = DeltaSpec(4, 12, 128, 128, 4) if ON_GPU else DeltaSpec(1, 2, 32, 16, 4)
SEEDS = range(8) if ON_GPU else [pytest.param(0, marks=pytest.mark.trained)]  # slow if interpreted


def assert_close(ours, expected):
    """By the mean, since the norm magnifies the rounding of an output that is nearly zero."""
    errors = (ours - expected).abs().mean(1) / expected.abs().mean()
    assert errors.max() < max(8 * torch.finfo(ours.dtype).eps, 1e-4)


def in_random_steps(rig, sequences, rng):
    """Chunks, and then decoding with late masks and drafts. Returns each token's last output."""
    outputs = [[None] * len(tokens) for tokens in sequences]
    starts, prompts = [0] * len(sequences), [len(tokens) - 22 for tokens in sequences]
    decoding, most = [False] * len(sequences), 1 + rig.cache.max_draft_tokens
    while rows := [row for row, start in enumerate(starts) if start < len(sequences[row])]:
        runs = []
        for row in sorted(rows, key=lambda row: not decoding[row]):
            start, tokens, decodes = starts[row], sequences[row], decoding[row]
            if decodes:
                right = tokens[start : start + min(rng.choice([1, 3, 6, 6]), most)]
                fed = torch.cat([right, rig.tokens(rng.randint(0, most - len(right)))])
                starts[row] += len(right) * (rng.random() > 0.15)
            else:
                fed = tokens[start : min(start + rng.choice([2, 16, 37]), prompts[row])]
                decoding[row] = start + len(fed) == prompts[row]
                starts[row] += len(fed) - (decoding[row] and rng.random() < 0.5)
            runs.append((row, start, fed, decodes))
        for (row, start, *_), out in zip(runs, rig.step(runs, rng.randrange(3)), strict=True):
            outputs[row][start : starts[row]] = out[: starts[row] - start]
    return [torch.stack(each) for each in outputs]


@pytest.mark.parametrize("seed", range(6))
def test_torch_gives_the_recurrence_in_any_steps(seed):
    spec, page = DeltaSpec(2, 6, 12, 10, 2 + seed % 3), (2, 1024 >> seed)
    rig = DeltaRig(TorchDeltaBackend, spec, torch.float32, torch.device("cpu"), page=page)
    sequences = [rig.tokens(length) for length in (23, 38, 70, 121)]
    outputs = in_random_steps(rig, sequences, random.Random(seed))
    for tokens, out in zip(sequences, outputs, strict=True):
        assert_close(out, rig.expected(tokens))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_give_the_recurrence_with_the_same_bits_in_any_steps(dtype, seed):
    rig = DeltaRig(TritonDeltaBackend, SPEC, dtype, DEVICE)
    sequences = [rig.tokens(length) for length in ((23, 38, 170, 700) if ON_GPU else (23, 60))]
    sequences[1][20:] = sequences[1][20]  # equal keys are the hardest for the triangular solve
    whole = rig.step([(row, 0, tokens, False) for row, tokens in enumerate(sequences)])
    stepped = in_random_steps(rig, sequences, random.Random(seed))
    for tokens, once, in_steps in zip(sequences, whole, stepped, strict=True):
        assert_close(once, rig.expected(tokens))
        assert once.equal(in_steps)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_for_single_tokens_take_turns_with_the_others(dtype, seed):
    rig = DeltaRig(TritonDeltaBackend, SPEC, dtype, DEVICE, drafts=0)
    sequences = [rig.tokens(length) for length in ((23, 38, 170, 300) if ON_GPU else (51,))]
    stepped = in_random_steps(rig, sequences, random.Random(seed))
    for tokens, out in zip(sequences, stepped, strict=True):
        assert_close(out, rig.expected(tokens))
        length, more = len(tokens), rig.tokens(3)
    (out,) = rig.step([(len(sequences) - 1, length, more, False)])
    assert_close(out, rig.expected(torch.cat([tokens, more]))[length:])


@pytest.mark.parametrize(
    "kind",
    [
        (TorchDeltaBackend, torch.float32, torch.device("cpu")),
        (TritonDeltaBackend, DTYPES[-1], DEVICE),
    ],
    ids=["torch", "triton"],
)
def test_rows_go_on_from_checkpoints_and_from_copies(kind):
    rig = DeltaRig(kind[0], SPEC, *kind[1:], drafts=0)
    tokens = rig.tokens(54)
    rig.step([(0, 0, tokens[:15], False)])
    rig.assign(0, 1, 16, state=4)  # some of the inputs before it are in the ring, and some new
    rig.assign(0, 2, 32, state=5)
    rig.step([(0, 15, tokens[15:47], False)])
    for at in range(47, 50):  # into the next tile
        (out,) = rig.step([(0, at, tokens[at : at + 1], True)])
        assert_close(out, rig.expected(tokens)[at : at + 1])
    rig.copy((4, 1), (5, 6), (6, 2), (0, 3))
    starts = {1: 16, 2: 32, 3: 48}
    outputs = rig.step([(row, start, tokens[start:], False) for row, start in starts.items()])
    for start, out in zip(starts.values(), outputs, strict=True):
        assert_close(out, rig.expected(tokens)[start:])


def test_sigmoid_gates(randn):
    x, gates = randn(3, 6, 200), randn(3, 14, 200)[:, 1:12:2]
    assert_close(
        gate_heads(x, gates).flatten(1), (x.double() * gates.double().sigmoid()).flatten(1)
    )
    out, update, logits = randn(3, 200), randn(3, 200), randn(3, 7).float()[:, -1:]
    expected = out + logits.double().sigmoid() * update
    add_gated(out, update, logits)
    assert_close(out, expected)
