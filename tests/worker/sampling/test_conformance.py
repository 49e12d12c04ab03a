"""What every provider must do, against a float64 reference."""

import functools

import msgspec
import numpy as np
import pytest
import sampling_reference as reference
import torch
from sampling_rig import EOS_IDS, ON_GPU, Rig, make_request
from scipy import stats

from stretto.protocol.options import LogprobOptions
from stretto.worker.transfer import Event

# Triton's interpreter computes with NumPy, which warns where a GPU quietly gives inf or NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LARGE = {"vocab": 151_936, "token_count": 151_669}
SETUPS = {
    "torch": ("torch", {}),
    "triton": ("triton", {}),
    "greedy": ("greedy", {}),
    "gpu-flashinfer": ("flashinfer", {}),
    "gpu-flashinfer-large": ("flashinfer", LARGE),
    "gpu-torch-large": ("torch", LARGE),
    "gpu-triton-large": ("triton", LARGE),
    "gpu-triton-odd-half-eager": (
        "triton",
        {"vocab": 32_001, "token_count": 32_001, "dtype": torch.float16, "enforce_eager": True},
    ),
}


@functools.cache
def make_rig(name):
    backend, options = SETUPS[name]
    return Rig(backend, **options)


def setups(*without):
    return [
        pytest.param(name, marks=[pytest.mark.gpu] if name.startswith("gpu") else [])
        for name in SETUPS
        if name not in without
    ]


@pytest.fixture(params=setups())
def rig(request):
    return make_rig(request.param)


@pytest.fixture(params=setups("greedy"))
def sampling_rig(request):
    return make_rig(request.param)


def check_scores(scores, index, weights, token, top, picked_ids):
    logprobs = reference.log_softmax(weights)
    best = np.argsort(-weights, kind="stable")[:top]
    close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-5)
    close(scores.chosen[index], logprobs[token])
    assert scores.ranks[index] == 1 + (weights > weights[token]).sum()
    assert scores.top_ids[index, :top].tolist() == best.tolist()
    close(scores.top[index, :top], logprobs[best])
    close(scores.picked[index, : len(picked_ids)], logprobs[list(picked_ids)])


def check_step(rig, new_requests, logits, masks=None):
    """Sample once for rows already added, compare with the reference, and return the tokens."""
    before = [rig.tokens(request.row) for request in new_requests]
    collected = rig.draw([request.row for request in new_requests], logits, masks).collect()
    assert collected.failures == {}
    assert collected.counts.tolist() == [1] * len(new_requests)
    drawn = collected.drawn
    for i, (request, token) in enumerate(zip(new_requests, drawn.token_ids.tolist(), strict=True)):
        stages = reference.distributions(logits[i], request, before[i], masks and masks[i], EOS_IDS)
        if request.sampling.temperature:
            noise = reference.gumbel_noise(request.sampling.seed, len(before[i]), rig.token_count)
            perturbed = stages["sampled"] - stages["sampled"].max() + noise
            assert perturbed[token] > perturbed.max() - 1e-4, request
        else:
            assert token == stages["sampled"].argmax(), request
        assert rig.tokens(request.row) == [*before[i], token]
        if (asked := request.logprobs) and asked.top is not None:
            check_scores(drawn.logprobs, i, stages[asked.mode], token, asked.top, asked.token_ids)
    return drawn.token_ids.tolist()


def check(rig, new_requests, logits, masks=None):
    rig.add(new_requests)
    return check_step(rig, new_requests, logits, masks)


def only(rig, *ids):
    return np.isin(np.arange(rig.token_count), ids)


def test_greedy_takes_the_lowest_id_among_ties(rig):
    logits = rig.random_logits(np.random.default_rng(0), 3)
    last = rig.token_count - 1
    logits[0, [last, 4100, 700, 701]] = 30
    logits[1, last] = 30
    logits[2] = -0.0
    logits[2, 9] = 0.0
    assert check(rig, [make_request(row) for row in (7, 0, 3)], logits) == [700, last, 0]


FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 300, "top_p": 0.99},
    {"top_k": 3000},
    {"top_p": 1e-6},
    {"top_p": 0.9},
    {"min_p": 1.0},
    {"min_p": 0.05, "top_p": 0.8},
    {"top_k": 20, "top_p": 0.7, "min_p": 0.02},
    {"top_k": 4000, "top_p": 0.95},
]


@pytest.mark.parametrize("spread", [4.0, 0.25], ids=["peaked", "flat"])
def test_filters_keep_exactly_the_reference_set(sampling_rig, spread):
    rig = sampling_rig
    logits = rig.random_logits(np.random.default_rng(1), len(FILTERS), spread)
    new_requests = []
    for row, filters in enumerate(FILTERS):
        request = make_request(row, temperature=0.8, seed=row, **filters)
        # The kept set is an interval of the sorted row, so the ids around its end show it all.
        kept = np.isfinite(
            reference.filtered(logits[row] / np.float64(0.8), request.sampling)
        ).sum()
        edge = np.argsort(-logits[row], kind="stable")[max(kept - 128, 0) : kept + 128]
        logprobs = LogprobOptions(mode="sampled", top=3, token_ids=tuple(edge.tolist()))
        new_requests.append(msgspec.structs.replace(request, logprobs=logprobs))
    tokens = check(rig, new_requests, logits)
    unscored = [msgspec.structs.replace(request, logprobs=None) for request in new_requests]
    assert check(rig, unscored, logits) == tokens


def test_a_wide_nucleus_never_yields_a_token_outside_it(sampling_rig):
    logits = sampling_rig.random_logits(np.random.default_rng(2), 8, 0.25)
    new_requests = [
        make_request(row, temperature=1.0, top_p=0.1 + row / 12, seed=row) for row in range(8)
    ]
    check(sampling_rig, new_requests, logits)


def test_thousands_of_ties_are_all_kept_and_listed_by_id(sampling_rig):
    logits = np.zeros((3, sampling_rig.token_count), np.float32)
    logits[:, [4000, 90]] = 1.0
    logits[2] -= 1.0
    logprobs = LogprobOptions(mode="sampled", top=64, token_ids=(0, 4400))
    new_requests = [
        make_request(row, temperature=1.0, seed=row, logprobs=logprobs, **filters)
        for row, filters in enumerate([{"top_k": 3}, {"top_p": 0.5}, {"top_k": 1}])
    ]
    check(sampling_rig, new_requests, logits)


def test_extreme_temperatures_and_seeds(sampling_rig):
    logits = sampling_rig.random_logits(np.random.default_rng(3), 3)
    logits[:, 1234] = 40
    mask = only(sampling_rig, 17, 1234, 4000)
    logprobs = LogprobOptions(mode="tempered", top=0)
    new_requests = [
        make_request(0, temperature=1e-45, seed=2**63 - 1, top_p=0.5, logprobs=logprobs),
        make_request(1, temperature=1e300, seed=2**63 - 1, min_p=0.5, logprobs=logprobs),
        make_request(2, temperature=1.0, top_k=10, logprobs=LogprobOptions(mode="sampled", top=5)),
    ]
    assert check(sampling_rig, new_requests, logits, [None, mask, mask])[0] == 1234


def random_request(rng, rig, row, likely):
    """Options that bear on the `likely` ids, so that each of them matters."""

    def some(count):
        return tuple(rng.choice(likely, count).tolist())

    choices = {
        "repetition_penalty": rng.choice([0.8765, 1.2345, 2.0]),
        "frequency_penalty": rng.choice([-0.5, 0.3456]),
        "presence_penalty": rng.choice([-1.0, 1.6789]),
        "logit_bias": {token: rng.uniform(-5, 5) for token in some(4)},
        "allowed_token_ids": (*likely.tolist(), *rng.choice(rig.token_count, 900).tolist()),
        "bad_words": (some(1), *(some(2) for _ in range(40)), *(some(3) for _ in range(200))),
        "min_tokens": 4,
        "stop_token_ids": some(2),
        "ignore_eos": True,
        "grammar": True,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.5}
    if "temperature" in rig.sampler.features and rng.random() < 0.75:
        options |= {"temperature": rng.uniform(0.3, 2), "seed": int(rng.integers(2**63))}
        options |= FILTERS[rng.integers(len(FILTERS))]
    mode = ["model", "masked", "tempered", "sampled", None][row % 5]
    logprobs = mode and LogprobOptions(mode=mode, top=int(rng.integers(65)), token_ids=some(9))
    return make_request(row, some(4), some(rng.integers(5)), logprobs, **options)


@pytest.mark.parametrize("seed", range(6 if ON_GPU else 1))
def test_any_mix_of_options_in_one_batch_over_several_steps(rig, seed):
    rng = np.random.default_rng(seed)
    likely = np.array([*EOS_IDS, *rng.choice(rig.token_count, 10), rig.token_count - 1])
    new_requests = [
        random_request(rng, rig, int(row), likely) for row in rng.permutation(rig.rows)[:11]
    ]
    rig.add(new_requests)
    for spread in (3.0, 1.0, 2.0):
        logits = rig.random_logits(rng, len(new_requests), spread)
        logits[:, likely] = rng.integers(40, 60, (len(new_requests), len(likely))) / 4
        shared = rng.random(rig.token_count) < 0.7
        masks = [None if request.grammar_id is None else shared for request in new_requests]
        check_step(rig, new_requests, logits, masks)
        new_requests = new_requests[::-1][:-2]


def test_penalties_count_the_prompt_and_the_output_apart(rig):
    logits = np.full((3, rig.token_count), -10, np.float32)
    logits[:, [5, 8, 9]] = [4, 3.5, 3]
    new_requests = [
        make_request(0, prompt=[5], repetition_penalty=2.0),
        make_request(1, prompt=[5], frequency_penalty=0.375),
        make_request(2, prompt=[5], output=[8, 8], presence_penalty=2.0),
    ]
    rig.add(new_requests)
    steps = [check_step(rig, new_requests, logits) for _ in range(3)]
    assert np.transpose(steps).tolist() == [[8, 9, 5], [5, 5, 8], [5, 9, 5]]
    assert check(rig, [make_request(0, prompt=[9], repetition_penalty=2.0)], logits[:1]) == [5]


def test_bad_words_match_the_output_and_not_the_prompt(rig):
    logits = np.zeros((4, rig.token_count), np.float32)
    logits[:, [9, 8]] = [2, 1]
    histories = [([1], [5, 6]), ([5], [6]), ([1], [6, 6]), ([1], [7])]
    words = ((5, 6, 9), (7, 9), (7, 8))
    new_requests = [make_request(row, *past, bad_words=words) for row, past in enumerate(histories)]
    assert check(rig, new_requests, logits) == [8, 9, 9, 0]


def test_what_min_tokens_and_ignore_eos_hold_back(rig):
    eos, other_eos, stop, plain = *EOS_IDS, 11, 12
    cases = [
        ({"min_tokens": 2}, None, plain),
        ({"min_tokens": 1}, None, eos),
        ({"ignore_eos": True}, None, eos),
        ({"min_tokens": 2, "grammar": True}, None, stop),
        ({"ignore_eos": True, "grammar": True}, only(rig, eos, plain), plain),
        ({"ignore_eos": True, "grammar": True}, only(rig, eos), eos),
        ({"min_tokens": 2, "grammar": True}, only(rig, other_eos), other_eos),
        ({"min_tokens": 2, "grammar": True, "bad_words": ((12,),)}, only(rig, eos, plain), eos),
    ]
    logits = np.zeros((len(cases), rig.token_count), np.float32)
    logits[:, [eos, other_eos, stop, plain]] = [4, 3, 2, 1]
    options, masks, expected = zip(*cases, strict=True)
    new_requests = [
        make_request(i, output=[3], stop_token_ids=(stop,), **o) for i, o in enumerate(options)
    ]
    assert check(rig, new_requests, logits, masks) == list(expected)


@pytest.mark.parametrize("noisy", [False, True], ids=["greedy", "sampled"])
def test_broken_and_fully_masked_rows_fail_alone(rig, noisy):
    options = {"logprobs": LogprobOptions(mode="sampled", top=2)}
    if noisy and "temperature" in rig.sampler.features:
        options |= {"temperature": 1.0, "top_k": 5, "top_p": 0.9}
    logits = rig.random_logits(np.random.default_rng(4), 7)
    logits[0, 4400], logits[1, 3], logits[2], logits[5] = np.nan, np.inf, np.nan, -np.inf
    logits[6, ::2] = -np.inf
    masks = [only(rig, 1), None, None, only(rig), None, None, None]
    new_requests = [make_request(row, **options) for row in range(7)]
    new_requests[4] = make_request(4, allowed_token_ids=(2,), min_tokens=1, **options)
    alone = check(rig, new_requests[6:], logits[6:])
    rig.add(new_requests)
    collected = rig.draw(range(7), logits, masks).collect()
    statuses = {row: failure.status for row, failure in collected.failures.items()}
    assert statuses == {0: 500, 1: 500, 2: 500, 3: 400, 4: 400, 5: 400}
    assert collected.counts.tolist() == [0] * 6 + [1]
    assert collected.drawn.token_ids.tolist() == alone
    assert len(collected.drawn.logprobs.chosen) == 1
    assert [len(rig.tokens(row)) for row in range(7)] == [2] * 6 + [3]


def test_late_and_removed_rows_commit_nothing(rig):
    logits = np.zeros((3, rig.token_count), np.float32)
    logits[[0, 1, 2], [10, 11, 12]] = 1
    rig.add([make_request(row, presence_penalty=2.0) for row in range(3)])
    draw = rig.draw([0, 1, 2], logits, [None, only(rig), None], late=[False, True, False])
    rig.sampler.remove([0])
    rig.add([make_request(0, prompt=[7], presence_penalty=2.0)])
    collected = draw.collect()
    assert (collected.counts.tolist(), collected.failures) == ([0, 0, 1], {})
    assert collected.drawn.token_ids.tolist() == [12]
    assert rig.draw([0, 1, 2], logits).collect().drawn.token_ids.tolist() == [10, 11, 0]
    assert [rig.tokens(row) for row in (0, 1)] == [[7, 10], [5, 6, 11]]
    assert rig.tokens(rig.tables.padding_row) == [0]


def test_a_full_row_does_not_spill_into_the_next(rig):
    width = rig.tables.tokens.shape[1]
    rig.add([make_request(0, prompt=[5] * width), make_request(1)])
    rig.draw([0], np.zeros((1, rig.token_count), np.float32)).collect()
    assert (rig.tokens(0), rig.tokens(1)) == ([5] * width, [5, 6])


def test_prompt_scores_use_the_models_distribution(rig):
    logits = rig.random_logits(np.random.default_rng(5), 3)
    targets = [0, rig.token_count - 1, int(logits[2].argmax())]
    padded = torch.full_like(rig.logits[:3], 1000.0)
    padded[:, : rig.token_count] = torch.from_numpy(logits)
    options = LogprobOptions(mode="sampled", top=1, prompt_top=7, token_ids=(3, 4400))
    rig.add([make_request(0, logprobs=LogprobOptions(top=1))])
    unsettled = rig.draw([0], logits[2:])
    read = rig.sampler.score(padded, torch.tensor(targets, device=rig.device), options)
    Event(rig.device).wait()
    assert unsettled.collect().drawn.logprobs.top_ids.tolist() == [targets[2:]]
    for i, target in enumerate(targets):
        check_scores(read(), i, logits[i].astype(np.float64), target, 7, options.token_ids)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("limit", [0, 300])
def test_max_logprobs_at_its_ends_and_an_odd_batch_limit(backend, limit):
    rig = Rig(backend, rows=3, max_logprobs=limit)
    request = make_request(2, logprobs=LogprobOptions(top=limit, token_ids=(7,)))
    check(rig, [request], rig.random_logits(np.random.default_rng(8), 1))


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"top_k": 12, "min_p": 0.01}], ids=str)
def test_draws_follow_the_distribution(sampling_rig, filters):
    rig = sampling_rig
    if rig.sampler.backend == "triton" and not ON_GPU:
        pytest.skip("too slow to interpret; its draws are checked one by one above")
    logits = np.random.default_rng(6).integers(-160, -96, (1, rig.token_count)) / 16
    # Neighbours share a group's noise, and must still be independent.
    logits[0, [*range(128, 140), 700, 701, 4000]] = np.linspace(0, 3.5, 15)
    new_requests = [
        make_request(row, temperature=1.25, seed=row, **filters) for row in range(rig.rows)
    ]
    rig.add(new_requests)
    batch = torch.from_numpy(logits).to(rig.device)
    tokens = [rig.draw(range(rig.rows), batch).collect().drawn.token_ids for _ in range(250)]
    seen = np.bincount(np.concatenate(tokens), minlength=rig.token_count)
    weights = reference.distributions(logits[0], new_requests[0], [5, 6], None, EOS_IDS)["sampled"]
    expected = np.exp(reference.log_softmax(weights)) * seen.sum()
    assert not seen[expected == 0].any()
    bins = np.where(expected > 10, np.arange(len(seen)) + 1, 0)  # the rare ones pooled
    seen, expected = np.bincount(bins, seen), np.bincount(bins, expected)
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.gpu
def test_triton_gives_a_row_the_same_bits_alone_and_in_a_full_batch():
    rig, rng = Rig("triton", rows=256, **LARGE), np.random.default_rng(7)
    logits = np.concatenate([rig.random_logits(rng, 128, spread) for spread in (4.0, 0.5)])
    likely = rng.choice(rig.token_count, 12)
    new_requests = [random_request(rng, rig, row, likely) for row in range(256)]
    rig.add(new_requests)
    crowd = rig.draw(range(256), logits).collect().drawn
    for row in range(0, 256, 3):
        rig.add([new_requests[row]])
        alone = rig.draw([row], logits[row : row + 1]).collect().drawn
        assert alone.token_ids[0] == crowd.token_ids[row]
        if asked := new_requests[row].logprobs:
            assert alone.logprobs.chosen[0] == crowd.logprobs.chosen[row]
            assert alone.logprobs.top[0].tolist() == crowd.logprobs.top[row, : asked.top].tolist()
