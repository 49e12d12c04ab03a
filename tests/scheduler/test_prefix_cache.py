"""What the prefix cache keeps and finds: pages, windows and checkpoints, in both tiers."""

import random

import pytest
from fake_engine import FAKE_VOCAB
from simulation import MIXED, Simulation, expected_output

from stretto.protocol.model import CacheSpec, StateSpec

pytestmark = pytest.mark.usefixtures("small_margin")


def test_prompts_and_outputs_are_reused_only_under_the_same_salt():
    simulation = Simulation(kv_cache_tokens=400)
    prompt = [*range(1, 11)]
    for _ in range(2):  # the second shares pages that the first computes in the same step
        simulation.submit(prompt, 12, {"ignore_eos": True})
    simulation.finish()
    for salt in ("", "other"):
        simulation.submit(prompt + simulation.outputs[0], 1, cache_salt=salt)
        simulation.finish()
    assert simulation.cached == {0: 0, 1: 8, 2: 20, 3: 0}


def test_a_long_sequence_holds_only_its_window_in_the_window_layers():
    simulation, most = Simulation(caches=MIXED, max_num_batched_tokens=8, kv_cache_tokens=400), 0
    simulation.submit([1] * 40, 24, {"ignore_eos": True})
    pool = simulation.scheduler.cache.pool
    while not simulation.endings:
        simulation.tick()
        most = max(most, pool.size - pool.available)
    assert most <= 16 + 3 * 5  # all 16 blocks in the full layers, and not 16 in the others too


@pytest.mark.parametrize("seed", range(5))
def test_a_next_turn_and_a_system_prompt_hit_though_window_pages_were_recycled(seed):
    rng, taken = random.Random(seed), []
    caches = CacheSpec(), CacheSpec(window=4, page_tables=10)
    simulation = Simulation(
        caches=caches, max_num_batched_tokens=8, block_size=2, kv_cache_tokens=2 * 80
    )
    pool = simulation.scheduler.cache.pool
    allocate, pool.allocate = pool.allocate, lambda *call: taken.append(call[0]) or allocate(*call)

    def text(length):
        return rng.choices(range(1, FAKE_VOCAB), k=length)

    def ask(prompt, max_tokens):
        number = simulation.submit(prompt, max_tokens, {"ignore_eos": True}).sequence.id
        simulation.finish()
        return simulation.cached[number], prompt + simulation.outputs[number]

    system = text(20)
    ask(system + text(30), 1)
    ask(system + text(30), 1)  # this use shows where the prompts part
    _, chat = ask(text(21), 20)
    taken.clear()
    for _ in range(6):
        ask(text(63), 1)
    assert sum(taken) > 2 * pool.size
    assert ask(chat + text(5), 1)[0] == 40
    assert ask(chat[:20] + text(5), 1)[0] == 20  # a template has dropped the reply's thinking
    assert ask(system + text(30), 1)[0] == 20
    assert ask(system[:10] + [0] * 9, 1)[0] == 0  # no prompt had parted there
    counts = {series.name: series.value for series in simulation.scheduler.meter.take()}
    assert counts["prefix_cache_window_missed_tokens_total"] == 10


@pytest.mark.parametrize("seed", range(6))
def test_choices_a_next_turn_and_a_system_prompt_start_from_checkpoints(monkeypatch, seed):
    monkeypatch.undo()  # the real margins
    monkeypatch.setattr("simulation.MAX_LEN", 512)
    rng, drafts = random.Random(seed), {"speculative_algorithm": "ngram"} if seed % 2 else {}
    simulation = Simulation(
        lambda most: rng.choice([0, 1, most]),
        state=StateSpec(pages=5, tile=16),
        max_num_batched_tokens=rng.choice([100, 1000]),
        block_size=16,
        kv_cache_tokens=8192,
        speculative_adaptive=False,
        **drafts,
    )

    def text(least):
        return rng.choices(range(1, FAKE_VOCAB), k=least + rng.randrange(64))

    def ask(prompts, max_tokens=1):
        ids = [simulation.submit(p, max_tokens, {"ignore_eos": True}).sequence.id for p in prompts]
        simulation.finish()
        return [simulation.cached[i] for i in ids], simulation.outputs[ids[0]]

    prompt, system = text(100), text(100)
    (first, *others), reply = ask([prompt] * 4, 100 + rng.randrange(64))
    assert first == 0 and min(others) >= len(prompt) - 64
    # As it was; without a stop string; and without the reply and its opening tag.
    for history in (prompt + reply, prompt + reply[:-9], prompt[:-4]):
        assert ask([[*history, 0, *text(1)]])[0][0] >= len(history) - 64
    hits, _ = ask([[*system, number, *text(100)] for number in range(4)])
    assert hits == [0, 0, *[len(system) // 16 * 16] * 2]
    counts = {series.name: series.value for series in simulation.scheduler.meter.take()}
    assert counts["prefix_cache_state_missed_tokens_total"] >= hits[-1]
    assert counts["state_checkpoints_total"] >= 8


def test_beams_share_their_pages():
    simulation, most = Simulation(), 0
    simulation.search(4, 1.0, [1] * 40, 10, {"ignore_eos": True})
    pool = simulation.scheduler.cache.pool
    while not simulation.endings:
        simulation.tick()
        most = max(most, pool.size - pool.available)
    assert 10 + 4 <= most <= 10 + 4 * 3  # the prompt once, and each beam's own output


@pytest.mark.parametrize(
    "kind", [{}, {"caches": MIXED}, {"state": StateSpec(pages=3, tile=4)}], ids=str
)
@pytest.mark.parametrize("host_pages", [0, 400])
def test_an_evicted_prefix_comes_back_from_the_host(kind, host_pages):
    simulation = Simulation(host_pages=host_pages, kv_cache_tokens=88, **kind)

    def hit(token, **fields):
        request = simulation.submit(
            [token] * (50 if "caches" in kind else 52), 8, {"ignore_eos": True}, **fields
        )
        simulation.finish()
        assert simulation.outputs[request.sequence.id] == expected_output(request.sequence)[0]
        return simulation.cached[request.sequence.id]

    assert [hit(token) for token in (1, 2, 3, 4, 5)] == [0] * 5
    assert hit(1) == (48 if host_pages else 0)
    assert hit(2, cache_salt="pepper") == 0
    simulation.scheduler.cache.forget_prefixes()
    assert hit(3) == 0


@pytest.mark.parametrize(
    ("event", "hit"), [("abort", 48), ("preemption", 48), ("flush", 0), ("new weights", 0)]
)
def test_what_happens_while_a_prefix_is_on_its_way_back(event, hit):
    simulation = Simulation(host_pages=400, kv_cache_tokens=88)
    scheduler, cache = simulation.scheduler, simulation.scheduler.cache
    for token in (1, 2, 3):
        simulation.submit([token] * 50, 8, {"ignore_eos": True})
        simulation.finish()
    stream = simulation.submit([4], 20, {"ignore_eos": True})
    simulation.tick()
    request = simulation.submit([1] * 50, 2, {"ignore_eos": True})
    simulation.reports.append(simulation.worker.run(scheduler.schedule(0)))
    assert cache.host.is_loading
    if event == "abort":
        scheduler.end(request, "abort")
        request = simulation.submit([1] * 50, 2, {"ignore_eos": True})
    elif event == "preemption":
        scheduler.retract_all()
    elif event == "flush":
        cache.pool.flush()
    else:
        cache.forget_prefixes()
    simulation.finish()
    assert simulation.cached[request.sequence.id] == hit
    for each in (stream, request):
        assert simulation.outputs[each.sequence.id] == expected_output(each.sequence)[0]
    assert cache.pool.available == cache.pool.size
