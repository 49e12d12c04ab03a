"""Which waiting requests a step admits, and in what order."""

import random

import pytest
from fake_engine import FAKE_VOCAB
from simulation import MAX_LEN, Simulation, expected_output

from stretto.protocol.mailbox import encode
from stretto.protocol.model import StateSpec
from stretto.protocol.options import pack_bias

pytestmark = pytest.mark.usefixtures("small_margin")


@pytest.mark.parametrize("seed", range(5))
def test_an_endless_stream_of_small_requests_does_not_starve_a_large_one(seed):
    rng, simulation = random.Random(seed), Simulation(kv_cache_tokens=MAX_LEN)
    for tick in range(200):
        simulation.submit([rng.randrange(FAKE_VOCAB)], rng.randint(1, 9), {"ignore_eos": True})
        if tick == 10:
            large = simulation.submit([1] * 50, 14, {"ignore_eos": True})
        simulation.tick()
    assert simulation.outputs[large.sequence.id] == expected_output(large.sequence)[0]


def test_a_more_urgent_request_takes_the_place_of_a_running_one():
    simulation = Simulation(max_num_seqs=1)
    simulation.submit([1], 30, {"ignore_eos": True})
    for _ in range(3):
        simulation.tick()
    simulation.submit([2], 2, priority=1)
    simulation.submit([3], 2, priority=-1)
    simulation.finish()
    assert list(simulation.endings) == [2, 0, 1]
    assert simulation.scheduler.preemptions == 1


@pytest.mark.parametrize(
    ("streams", "prompts", "expected"), [(0, 4, [4]), (1, 4, [2, 2]), (1, 9, [5, 2, 2])]
)
def test_a_few_prompts_take_turns_beside_a_stream(monkeypatch, streams, prompts, expected):
    monkeypatch.setattr("stretto.scheduler.prefill.AMPLE_TOKENS", 8)
    simulation = Simulation(max_num_seqs=16, max_num_batched_tokens=64, kv_cache_tokens=400)
    for _ in range(streams):
        simulation.submit([1], 30, {"ignore_eos": True})
        simulation.tick()
    for n in range(prompts):
        simulation.submit([n + 2] * 5, 20)
    assert [len(simulation.scheduler.schedule(0).chunks) for _ in expected] == expected


def test_a_step_sets_up_only_so_many_rows_with_large_options():
    simulation = Simulation(max_num_seqs=64, max_num_batched_tokens=64, kv_cache_tokens=800)
    sampling = {"logit_bias": pack_bias(dict.fromkeys(range(2**17), 1.0))}
    for _ in range(40):
        simulation.submit([1], 20, sampling)
    assert [len(simulation.scheduler.schedule(0).new_requests) for _ in range(5)] == [8] * 5
    ((_, opened),) = simulation.scheduler.outbox.take()
    assert len(opened.openings) == 40 and len(encode(opened)) < 1.1 * len(sampling["logit_bias"])


def test_other_prompts_pass_the_choices_that_wait_for_a_checkpoint_but_leave_them_rows():
    sizes = {"max_num_seqs": 6, "max_num_batched_tokens": 100, "kv_cache_tokens": 800}
    simulation = Simulation(state=StateSpec(pages=2, tile=4), **sizes)
    for token in (1, 1, 1, 2, 2, 2, 3):
        simulation.submit([token] * 20, 9)
    steps = [simulation.scheduler.schedule(0) for _ in range(2)]
    assert [[new.sequence_id for new in s.new_requests] for s in steps] == [[0, 3], [1, 2, 4, 5]]
    assert [chunk.start for chunk in steps[1].chunks] == [16] * 4


def test_short_prompts_pass_long_ones_which_still_finish():
    simulation = Simulation(kv_cache_tokens=400, max_num_seqs=8, max_num_batched_tokens=10)
    long_ones = [simulation.submit([token] * 60, 1) for token in (1, 2)]
    simulation.tick()
    short = simulation.submit([3] * 4, 1)
    for _ in range(3):
        simulation.tick()
    assert short.ended and not long_ones[0].ended
    for tick in range(25):  # the long prompts keep half of each step
        for _ in range(4):
            simulation.submit([4, tick, 5], 1)
        simulation.tick()
    assert all(request.ended for request in long_ones)
