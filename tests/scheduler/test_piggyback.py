"""Which prompts are cut into chunks that piggyback on decoding steps."""

import pytest
from simulation import Simulation

HISTORY = [1] * 40


def with_streams(streams=12, step_tokens=30, reply=20, **settings):
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 400, "kv_cache_tokens": 1600}
    simulation = Simulation(piggyback_step_tokens=step_tokens, **sizes | settings)
    for _ in range(32):
        simulation.submit([*HISTORY, 2], reply, {"ignore_eos": True})
    simulation.finish()
    for _ in range(streams):
        simulation.submit([*HISTORY, 2], 20, {"ignore_eos": True})
    simulation.tick()
    return simulation


def chunks_of_turns(simulation, turns, steps):
    """The sizes of each step's chunks, and how many of their tokens piggybacked."""
    scheduler = simulation.scheduler
    for token, count in enumerate(turns, 3):
        simulation.submit(HISTORY + [token] * count, 9)
    chunks = [[chunk.count for chunk in scheduler.schedule(0).chunks] for _ in range(steps)]
    totals = {series.name: series.value for series in scheduler.meter.take()}
    return chunks, totals.get("piggybacked_tokens_total", 0)


@pytest.mark.parametrize(
    ("turns", "chunks", "piggybacked"),
    [
        ([10, 10, 10, 10], [[10, 8], [2, 10, 5], [5]], 40),
        ([9, 9, 9], [[9, 9], [9]], 27),
        ([10, 10], [[10, 10]], 20),  # the last two tokens get no step of their own
        ([10, 11, 10, 10], [[10, 11, 10, 10]], 10),  # too little of the second is cached
    ],
)
def test_cached_turns_fill_steps_of_one_size(turns, chunks, piggybacked):
    assert chunks_of_turns(with_streams(), turns, len(chunks)) == (chunks, piggybacked)


@pytest.mark.parametrize(
    "settings",
    [{"step_tokens": 0}, {"step_tokens": 23}, {"streams": 7}, {"reply": 5}],
    ids=["unsuited-model", "little-room", "little-decoding", "short-replies"],
)
def test_turns_are_left_whole_where_steps_could_not_hide_them(settings):
    assert chunks_of_turns(with_streams(**settings), [10] * 4, 1) == ([[10] * 4], 0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOKENS", 9), ("MAX_OVERLAPPED_PAIRS", 499)])
def test_large_turns_are_left_whole(monkeypatch, limit, value):
    monkeypatch.setattr(f"stretto.scheduler.piggyback.{limit}", value)
    assert chunks_of_turns(with_streams(), [10] * 4, 1) == ([[10] * 4], 0)


def test_the_next_hit_comes_back_from_the_host_while_a_turn_is_cut():
    simulation = with_streams(streams=0, host_pages=400, kv_cache_tokens=400)
    for token in range(3, 20):  # the later ones evict the first
        simulation.submit([token] * 41, 20, {"ignore_eos": True})
        simulation.finish()
    for _ in range(12):
        simulation.submit([*HISTORY, 2], 20, {"ignore_eos": True})
    while len(simulation.scheduler.waiting):
        simulation.tick()
    for prompt in (HISTORY + [3] * 10, HISTORY + [4] * 10, [3] * 50):
        simulation.submit(prompt, 9)
    step = simulation.scheduler.schedule(0)
    assert [chunk.count for chunk in step.chunks] == [10, 8] and len(step.transfers.loads) == 10
