"""Every request ends with its own tokens, whatever else the scheduler is doing."""

import random

import pytest
from fake_engine import FAKE_VOCAB
from simulation import FULL, MAX_LEN, MIXED, SLIDING, TOP, Simulation, expected_output

from stretto.protocol.model import StateSpec
from stretto.protocol.options import LogprobOptions

pytestmark = pytest.mark.usefixtures("small_margin")


def submit_random(simulation, rng, stems):
    prompt = rng.choice(stems)[: rng.randint(0, 40)]
    prompt += rng.choices(range(FAKE_VOCAB), k=rng.randint(not prompt, 8))
    if rng.random() < 0.1:
        sampling = {"ignore_eos": rng.random() < 0.3, "stop_token_ids": rng.choice([(), (7,)])}
        shape = rng.randint(1, TOP // 2), rng.choice([1.0, 0.0, 2.0, -1.0])
        simulation.search(*shape, prompt, rng.randint(1, 12), sampling, priority=rng.choice([0, 3]))
        return
    simulation.submit(
        prompt,
        rng.choice([0, 1, MAX_LEN - len(prompt), rng.randint(1, MAX_LEN - len(prompt))]),
        {"ignore_eos": rng.random() < 0.5, "stop_token_ids": rng.choice([(), (7,), (7, 9)])},
        priority=rng.choice([0, 0, 0, -1, 3]),
        front=rng.randrange(2),
        cache_salt=rng.choice(["", "", "pepper"]),
        logprobs=rng.choice([None, None, LogprobOptions(prompt_start=rng.randint(1, 20))]),
    )


@pytest.mark.parametrize("seed", range(125))
def test_every_request_gets_its_own_tokens_and_no_page_leaks(monkeypatch, seed):
    monkeypatch.setattr("stretto.scheduler.piggyback.MIN_HIT_RATIO", 1)
    monkeypatch.setattr("stretto.scheduler.piggyback.MIN_DECODING_RATIO", 0)
    rng = random.Random(seed)
    simulation = Simulation(
        lambda most: rng.choice([0, 1, 1, 1, rng.randint(1, most)]),
        speculative_algorithm=rng.choice([None, "ngram"]),
        speculative_adaptive=False,
        rope_switch_length=rng.choice([None, None, 24, 33]),
        max_num_seqs=rng.randint(1, 6),
        max_num_batched_tokens=rng.choice([6, 17, 100]),
        block_size=rng.choice([1, 4, 16]),
        kv_cache_tokens=rng.choice([0, 64, 96, 400]),
        caches=FULL if seed >= 75 else [FULL, MIXED, FULL, SLIDING, MIXED][seed % 5],
        state=StateSpec(pages=rng.choice([1, 3]), tile=rng.choice([2, 4])) if seed >= 75 else None,
        enable_prefix_caching=rng.random() < 0.8,
        host_pages=[0, 200, 0, 9][seed % 4],
        piggyback_step_tokens=[0, 4, 7][seed % 3],
    )
    scheduler = simulation.scheduler
    table, pool = scheduler.table, scheduler.cache.pool
    stems = [rng.choices(range(FAKE_VOCAB), k=40) for _ in range(3)]
    while len(simulation.requests) < 40:
        while rng.random() < 0.2:
            submit_random(simulation, rng, stems)
        if (
            live := [request for request in simulation.requests if not request.ended]
        ) and rng.random() < 0.03:
            scheduler.end(rng.choice(live), "abort")
        if rng.random() < 0.01:
            pool.flush()
        if rng.random() < 0.02:  # as while a suspect has the replica to itself
            scheduler.waiting.hold_back(rng.choice([0, 0, len(simulation.requests)]))
        simulation.tick()
        runs = [run for row in scheduler.cache._rows.values() for run in row.runs]
        held = {page for run in runs for block in run.blocks for page in block.pages}
        if states := scheduler.cache.states:
            blocks = [*map(states.block_of, table.requests), *states._unwritten]
            held |= {page for block in blocks for page in block.pages}
        if host := scheduler.cache.host:
            blocks = host._kept + [copy.block for copy in host._loads]
            held |= {page for block in blocks for page in block.pages}
            on_host = [
                *host._cached.values(),
                *(c.host for c in [*host._storing.values(), *host._loads]),
            ]
            assert (
                len({page for block in on_host for page in block.pages}) + len(host._free)
                == host.size
            )
        assert len(held) + pool.available == pool.size
    scheduler.waiting.hold_back(0)
    simulation.finish()

    for i, request in enumerate(simulation.requests):
        tokens, reason = expected_output(request.sequence)
        if simulation.endings[i].reason == "abort":
            assert simulation.outputs[i] == tokens[: len(simulation.outputs[i])]
            continue
        assert (simulation.outputs[i], simulation.endings[i].reason) == (tokens, reason)
        start = request.sequence.logprobs.prompt_start if request.sequence.logprobs else MAX_LEN
        assert simulation.scored[i] == [*range(start, request.prompt_len)]
    assert not table.requests and not len(scheduler.waiting)
    while scheduler.cache.host and scheduler.cache.host.is_loading:  # for an aborted request
        simulation.tick()
    every_page = pool.allocate(pool.available, False).pages
    assert sorted(every_page) == [*range(1, pool.size + 1)]


@pytest.mark.parametrize(("limit", "reason"), [(2 * 5 * 4, "length"), (2 * 5 * 4 - 1, "error")])
def test_a_search_delivers_only_so_many_logprobs(monkeypatch, limit, reason):
    monkeypatch.setattr("stretto.scheduler.beam_search.MAX_LOGPROBS_AT_ONCE", limit)
    simulation = Simulation()
    simulation.search(2, 1.0, [1], 5, {"ignore_eos": True}, logprobs=LogprobOptions(top=3))
    simulation.finish()
    assert [ending.reason for ending in simulation.endings.values()] == [reason] * 2


def test_a_pause_between_a_rows_late_masks_does_not_fail_it():
    """Only a worker can tell a slow mask from a pause, by its CPU time."""
    counts = iter([0, 0, 0])
    simulation = Simulation(lambda most: next(counts, 1), grammar_compile_timeout=5)
    request = simulation.submit([1], 5)
    for simulation.now in (0, 60, 120):
        simulation.tick()
    simulation.finish()
    outcome = simulation.outputs[0], simulation.endings[0].reason
    assert outcome == expected_output(request.sequence)
