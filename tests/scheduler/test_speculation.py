"""The speculation policy, against machines on which drafts pay and on which they don't."""

import numpy as np
import pytest
from fake_engine import engine_config, make_sequence

from stretto.scheduler.request import Request
from stretto.scheduler.speculation import SpeculationPolicy


def policy_of(rows, adaptive=True, **asked):
    settings = engine_config(
        speculative_adaptive=adaptive,
        max_num_seqs=32,
        max_num_batched_tokens=512,
        **{"speculative_algorithm": "ngram"} | asked,
    )
    policy = SpeculationPolicy(settings)
    for row in range(rows):
        policy.add(row, Request(make_sequence(row, [1], 9), row))
    return policy, np.arange(32) < rows


def limits_of(policy, runs):
    plan = policy.plan(runs)
    return plan and plan.limits


def speed(policy, runs, accepted, cost, steps=3000):
    """Tokens a second for each row, where a plain step takes a second."""
    tokens = seconds = 0
    for _ in range(steps):
        limits = limits_of(policy, runs)
        drafted = None if limits is None else limits[runs]
        counts = np.ones(runs.sum(), int) + (0 if limits is None else np.minimum(drafted, accepted))
        took = 1 if limits is None else cost
        policy.learn(np.flatnonzero(runs), counts, drafted, took)
        tokens, seconds = tokens + counts.mean(), seconds + took
    return tokens / seconds


@pytest.mark.parametrize("cost", [1.02, 1.3, 3.0])
def test_drafts_that_fail_cost_little_and_are_tried_again(cost):
    policy, runs = policy_of(2)
    assert speed(policy, runs, accepted=0, cost=cost) > 0.95
    speed(policy, runs, accepted=5, cost=cost)
    assert speed(policy, runs, accepted=5, cost=cost) > 0.9 * 6 / cost


@pytest.mark.parametrize("seed", range(3))
def test_plain_steps_that_were_slow_do_not_excuse_drafts_that_fail(seed):
    (policy, runs), rng = policy_of(1), np.random.default_rng(seed)
    machine, tried = rng.choice([1, 2], 2000, p=[0.7, 0.3]).repeat(4), 0
    for seconds in machine:
        limits = limits_of(policy, runs)
        drafted = None if limits is None else 0 * limits[runs]
        tried += limits is not None
        policy.learn(
            np.array([0]), np.array([1]), drafted, seconds * (1 if limits is None else 1.2)
        )
    assert 0 < tried < 0.1 * len(machine)


def test_what_drafts_have_saved_carries_them_through_a_long_string():
    policy, runs = policy_of(1)
    speed(policy, runs, accepted=5, cost=2, steps=20)
    speed(policy, runs, accepted=0, cost=2, steps=25)
    assert limits_of(policy, runs) is not None
    speed(policy, runs, accepted=0, cost=2, steps=25)
    assert limits_of(policy, runs) is None


def test_a_dry_spell_or_one_slow_step_does_not_stop_drafts_that_pay():
    policy, runs = policy_of(1)
    speed(policy, runs, accepted=3, cost=1.2, steps=20)
    speed(policy, runs, accepted=0, cost=500, steps=1)
    speed(policy, runs, accepted=0, cost=1.2, steps=20)
    assert limits_of(policy, runs) is not None


def test_drafts_shrink_as_the_batch_fills():
    limits = [
        limits_of(policy, runs) for policy, runs in (policy_of(n, False) for n in (4, 8, 16, 17))
    ]
    assert [each.max() for each in limits[:3]] == [7, 3, 1]
    assert limits[3] is None


def test_a_full_batch_gets_a_models_drafts():
    policy, runs = policy_of(32, False, speculative_algorithm="mtp", speculative_tokens=4)
    assert policy.plan(runs).limits.tolist() == [4] * 32


@pytest.mark.parametrize(
    ("rate", "cost_of_a_token"), [(0.9, 0.05), (0.6, 0.1), (0.5, 0.3), (0, 0.1)]
)
def test_a_models_depth_settles_where_it_is_fastest(rate, cost_of_a_token):
    (policy, runs), rng = policy_of(4, speculative_algorithm="mtp"), np.random.default_rng(0)
    tokens = seconds = 0
    for _ in range(3000):
        plan = policy.plan(runs)
        depth = plan.depth if plan else 0
        counts = 1 + (rng.random((4, depth)) < rate).cumprod(1).sum(1)
        took = (1 + depth * cost_of_a_token) * rng.uniform(0.95, 1.05)
        policy.learn(np.arange(4), counts, plan and plan.limits[runs], took, depth)
        tokens, seconds = tokens + counts.mean(), seconds + took
    best = max(sum(rate**i for i in range(d + 1)) / (1 + d * cost_of_a_token) for d in range(8))
    assert tokens / seconds > 0.96 * best


def test_trees_are_for_small_batches_without_masks_or_penalties():
    trees = {"speculative_algorithm": "mtp", "speculative_eagle_topk": 4, "speculative_tokens": 15}
    plans = [policy.plan(runs) for policy, runs in (policy_of(n, False, **trees) for n in (16, 17))]
    assert [(plan.trees, plan.limits.max()) for plan in plans] == [(True, 15), (False, 5)]
    policy, runs = policy_of(2, False, **trees)
    policy.add(1, Request(make_sequence(1, [1], 9, {"presence_penalty": 1.0}), 1))
    assert not policy.plan(runs).trees
