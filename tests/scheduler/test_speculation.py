"""The speculation policy, against machines on which drafts pay and on which they don't."""

import numpy as np
import pytest
from fake_engine import engine_config, make_sequence

from stretto.scheduler.request import Request
from stretto.scheduler.speculation import SpeculationPolicy


def policy_of(rows, adaptive=True):
    settings = engine_config(
        speculative_algorithm="ngram",
        speculative_adaptive=adaptive,
        max_num_seqs=32,
        max_num_batched_tokens=512,
    )
    policy = SpeculationPolicy(settings)
    for row in range(rows):
        policy.add(row, Request(make_sequence(row, [1], 9), row))
    return policy, np.arange(32) < rows


def speed(policy, runs, accepted, cost, steps=3000):
    """Tokens a second for each row, where a plain step takes a second."""
    tokens = seconds = 0
    for _ in range(steps):
        limits = policy.limits(runs)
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
        limits = policy.limits(runs)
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
    assert policy.limits(runs) is not None
    speed(policy, runs, accepted=0, cost=2, steps=25)
    assert policy.limits(runs) is None


def test_a_dry_spell_or_one_slow_step_does_not_stop_drafts_that_pay():
    policy, runs = policy_of(1)
    speed(policy, runs, accepted=3, cost=1.2, steps=20)
    speed(policy, runs, accepted=0, cost=500, steps=1)
    speed(policy, runs, accepted=0, cost=1.2, steps=20)
    assert policy.limits(runs) is not None


def test_drafts_shrink_as_the_batch_fills():
    limits = [policy.limits(runs) for policy, runs in (policy_of(n, False) for n in (4, 8, 16, 17))]
    assert [each.max() for each in limits[:3]] == [7, 3, 1]
    assert limits[3] is None
