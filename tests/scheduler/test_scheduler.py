"""The scheduler against a worker whose every token depends on what its KV pages really hold."""

import itertools
import random
import zlib
from collections import defaultdict, deque

import numpy as np
import pytest
from fake_engine import FAKE_EOS, FAKE_MODEL, FAKE_VOCAB, engine_config, make_sequence
from hashed_states import HashedStates
from msgspec.structs import replace

from stretto.protocol.mailbox import encode
from stretto.protocol.metrics import Meter
from stretto.protocol.model import CacheSpec, ModelSpec, StateSpec
from stretto.protocol.options import Beam, LogprobOptions, pack_bias
from stretto.protocol.sequences import Logprobs, SamplerOutput
from stretto.protocol.steps import StepReport, TransfersDone
from stretto.scheduler.beam_search import BeamSearch
from stretto.scheduler.request import Request
from stretto.scheduler.scheduler import Scheduler

MAX_LEN, TOP = 64, 8
FULL, SLIDING = (CacheSpec(),), (CacheSpec(window=9),)
MIXED = CacheSpec(), CacheSpec(window=6, page_tables=3)


@pytest.fixture(autouse=True)
def small_margin(monkeypatch):
    """So that these short sequences leave pages behind their windows."""
    for module in ("protocol.model", "scheduler.cache.kinds"):
        monkeypatch.setattr(f"stretto.{module}.WINDOW_MARGIN", 2)
    monkeypatch.setattr("stretto.scheduler.prefill.SHORT_PROMPT", 5)
    for name, tokens in (("END_MARGIN", 3), ("MIN_GAIN", 4), ("DECODING_INTERVAL", 8)):
        monkeypatch.setattr(f"stretto.scheduler.cache.recurrent.{name}", tokens)


def next_token(context):
    return zlib.crc32(bytes(context)) % FAKE_VOCAB


def alternatives(context):
    rng = random.Random(bytes(context))
    return rng.sample(range(12), TOP), sorted(
        (-rng.randrange(1, 2**12) / 2**10 for _ in range(TOP)), reverse=True
    )


def expected_beam(sequence):
    """Beam search with no pruning and no shortcuts."""
    prompt, beam, sampling = sequence.prompt_ids.tolist(), sequence.beam, sequence.sampling
    stops = {*sampling.stop_token_ids, *([] if sampling.ignore_eos else [FAKE_EOS])}
    live, finished = [([], 0.0)], []
    for _ in range(sampling.max_tokens):
        candidates = [
            ([*tokens, token], total + logprob)
            for tokens, total in live
            for token, logprob in [*zip(*alternatives(prompt + tokens), strict=True)][
                : 2 * beam.width
            ]
        ]
        candidates.sort(key=lambda candidate: -candidate[1])
        finished += [c for c in candidates if c[0][-1] in stops]
        live = [c for c in candidates if c[0][-1] not in stops][: beam.width]
    ranked = sorted(finished + live, key=lambda c: -c[1] / len(c[0]) ** beam.length_penalty)
    tokens = ranked[beam.rank][0]
    return tokens, "stop" if tokens[-1] in stops else "length"


def expected_output(sequence):
    if sequence.beam:
        return expected_beam(sequence)
    sampling, tokens = sequence.sampling, sequence.prompt_ids.tolist()
    stops = {*sampling.stop_token_ids, *([] if sampling.ignore_eos else [FAKE_EOS])}
    for _ in range(sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in stops:
            return tokens[len(sequence.prompt_ids) :], "stop"
    return tokens[len(sequence.prompt_ids) :], "length"


class PagedWorker:
    """A slot's KV is the prefix that it was computed from, so any stale or shared page shows."""

    def __init__(self, settings, spec, draw_count):
        self.windows = [c.window or MAX_LEN for c in spec.caches for _ in range(c.page_tables)]
        self.rope_switch_length = spec.rope_switch_length or MAX_LEN
        self.settings, self.draw_count = settings, draw_count
        self.tokens, self.limits, self.pages, self.kv = {}, {}, {}, {}
        self.host, self.loads, self.stores, self.done = {}, deque(), deque(), [0, 0]
        self.states = spec.state and HashedStates(spec.state, settings.block_size, self.kv)

    def slot(self, table, row, position):
        size = self.settings.block_size
        return self.pages[row][table, position // size], position % size

    def content(self, table, row, position):
        tokens = self.tokens[row]
        return table, len(tokens) > self.rope_switch_length, tokens[: position + 1]

    def write(self, row, positions):
        for table, position in itertools.product(range(len(self.windows)), positions):
            self.kv[self.slot(table, row, position)] = self.content(table, row, position)

    def read(self, row, positions):
        for table, window in enumerate(self.windows):
            for position in range(max(positions[0] + 1 - window, 0), positions[-1] + 1):
                assert self.kv[self.slot(table, row, position)] == self.content(
                    table, row, position
                )

    def transfer(self, rng):
        """Make some of the copies that are due, so that each takes any time."""
        for way, queue in enumerate((self.loads, self.stores)):
            while queue and rng.random() < 0.5:
                for (page, host), i in itertools.product(queue.popleft().tolist(), range(16)):
                    if way:
                        self.host[host, i] = self.kv.get((page, i))
                    else:
                        self.kv[page, i] = self.host[host, i]
                self.done[way] += 1
        return TransfersDone(0, *self.done)

    def run(self, step):
        if transfers := step.transfers:
            self.loads += [transfers.loads] if len(transfers.loads) else []
            self.stores += [transfers.stores] if len(transfers.stores) else []
        for new_request in step.new_requests:
            self.tokens[new_request.row], self.pages[new_request.row] = (
                new_request.token_ids.tolist(),
                {},
            )
            self.limits[new_request.row] = new_request.prompt_len + new_request.sampling.max_tokens
        for table, row, index, page in step.new_pages.T.tolist():
            self.pages[row][table, index] = page
        copies = {
            (target, i): self.kv.get((source, i))
            for source, target in step.copied_pages
            for i in range(self.settings.block_size)
        }
        if step.states:
            self.states.apply(step.states)
        self.kv |= copies
        assert step.num_scheduled_tokens <= self.settings.max_num_batched_tokens
        for chunk in step.chunks:  # as in a layer, all of a step's KV is written before any is read
            self.write(chunk.row, range(chunk.start, chunk.start + chunk.count))
        if self.states:
            self.states.run(step, self.tokens)
        drawn, scores = [], []
        limits = 0 * step.decode_rows if step.draft_limits is None else step.draft_limits
        for row, limit in zip(step.decode_rows.tolist(), limits.tolist(), strict=True):
            count = min(self.draw_count(limit + 1), self.limits[row] - len(self.tokens[row]))
            drawn.append([self.decode(row) for _ in range(count)])
        for chunk in step.chunks:
            self.read(chunk.row, range(chunk.start, chunk.start + chunk.count))
            if chunk.scored:
                assert (
                    chunk.start < chunk.scored[0] < chunk.scored[1] <= chunk.start + chunk.count + 1
                )
                scores.append(Logprobs(*[np.arange(*chunk.scored)] * 5))
            if chunk.samples:
                drawn.append([self.decode(chunk.row) for _ in range(self.draw_count(1))])
        counts = np.array([len(run) for run in drawn], np.int32)
        token_ids, top_ids, top = (
            np.array([record[i] for run in drawn for record in run], kind).reshape(
                counts.sum(), width
            )
            for i, (kind, width) in enumerate([(np.int32, 1), (np.int32, TOP), (np.float32, TOP)])
        )
        logprobs = Logprobs(top[:, 0], top_ids[:, 0], top_ids, top, top[:, :0])
        drawn = SamplerOutput(token_ids[:, 0], logprobs)
        return StepReport(counts, drawn, scores, drafted=step.draft_limits)

    def decode(self, row):
        context = self.tokens[row]
        self.write(row, [len(context) - 1])
        self.read(row, [len(context) - 1])
        if self.states:
            self.states.check(row, context)
        record = next_token(context), *alternatives(context)
        context.append(record[0])
        return record


class Simulation:
    def __init__(
        self,
        draw_count=lambda most: 1,
        caches=FULL,
        rope_switch_length=None,
        state=None,
        host_pages=0,
        **overrides,
    ):
        spec = ModelSpec(
            caches=caches, state=state, host_pages=host_pages, rope_switch_length=rope_switch_length
        )
        defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4}
        settings = engine_config(
            max_model_len=MAX_LEN, **defaults | {"kv_cache_tokens": 80} | overrides
        )
        least = spec.cache_tokens_for(MAX_LEN, settings.block_size)
        if settings.kv_cache_tokens < least:  # with which a server starts
            settings = replace(settings, kv_cache_tokens=least)
        self.scheduler = Scheduler(settings, FAKE_MODEL, spec, Meter(0), lambda *_: None)
        self.worker = PagedWorker(settings, spec, draw_count)
        self.requests, self.reports, self.now = [], deque(), 0.0
        self.cached, self.endings, self.rng = {}, {}, random.Random(0)
        self.outputs, self.scored = defaultdict(list), defaultdict(list)

    def submit(self, *arguments, **fields):
        self.requests.append(
            Request(make_sequence(len(self.requests), *arguments, **fields), len(self.requests))
        )
        self.scheduler.waiting.push(self.requests[-1])
        return self.requests[-1]

    def search(self, width, length_penalty, *arguments, **fields):
        members = []
        for rank in range(width):
            beam = Beam(rank, width, length_penalty)
            members.append(
                Request(
                    make_sequence(len(self.requests), *arguments, beam=beam, **fields),
                    len(self.requests),
                )
            )
            self.requests.append(members[-1])
        BeamSearch(members, FAKE_MODEL.eos_ids)
        self.scheduler.waiting.push(members[0])

    def tick(self):
        while len(self.scheduler.in_flight) < 2:
            if not (step := self.scheduler.schedule(self.now)).runs:
                if step.changes_rows or step.transfers:
                    self.worker.run(step)
                break
            self.reports.append(self.worker.run(step))
        if self.reports:
            self.scheduler.update(self.reports.popleft(), self.now)
        if self.scheduler.cache.host:
            self.scheduler.note_transfers(self.worker.transfer(self.rng))
        for front, committed in self.scheduler.outbox.take():
            self.receive(front, committed)

    def receive(self, front, committed):
        for opening in committed.openings:
            assert opening.sequence.id not in self.cached
            self.cached[opening.sequence.id] = opening.cached_tokens
        for scores in committed.prompt_scores:
            assert not self.outputs[scores.sequence_id]
            self.scored[scores.sequence_id] += scores.logprobs.chosen.tolist()
        for i, token in zip(committed.sequence_ids, committed.drawn.token_ids, strict=True):
            assert i in self.cached and i not in self.endings
            assert self.requests[i].sequence.front == front
            self.outputs[i].append(token)
        for ending in committed.endings:
            assert ending.sequence_id in self.cached and ending.sequence_id not in self.endings
            self.endings[ending.sequence_id] = ending
        for ending in committed.endings:  # or a crash could leave half a search to be sent again
            if search := self.requests[ending.sequence_id].search:
                assert all(member.sequence.id in self.endings for member in search.members)

    def finish(self):
        for _ in range(20_000):
            self.tick()
            if len(self.endings) == len(self.requests) and not self.reports:
                return
        pytest.fail("a request starved")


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
def test_every_request_gets_its_own_tokens_and_no_page_leaks(seed):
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


@pytest.mark.parametrize(("limit", "reason"), [(2 * 5 * 4, "length"), (2 * 5 * 4 - 1, "error")])
def test_a_search_delivers_only_so_many_logprobs(monkeypatch, limit, reason):
    monkeypatch.setattr("stretto.scheduler.beam_search.MAX_LOGPROBS_AT_ONCE", limit)
    simulation = Simulation()
    simulation.search(2, 1.0, [1], 5, {"ignore_eos": True}, logprobs=LogprobOptions(top=3))
    simulation.finish()
    assert [ending.reason for ending in simulation.endings.values()] == [reason] * 2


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
    monkeypatch.setattr(f"{__name__}.MAX_LEN", 512)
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


def test_other_prompts_pass_the_choices_that_wait_for_a_checkpoint_but_leave_them_rows():
    sizes = {"max_num_seqs": 6, "max_num_batched_tokens": 100, "kv_cache_tokens": 800}
    simulation = Simulation(state=StateSpec(pages=2, tile=4), **sizes)
    for token in (1, 1, 1, 2, 2, 2, 3):
        simulation.submit([token] * 20, 9)
    steps = [simulation.scheduler.schedule(0) for _ in range(2)]
    assert [[new.sequence_id for new in s.new_requests] for s in steps] == [[0, 3], [1, 2, 4, 5]]
    assert [chunk.start for chunk in steps[1].chunks] == [16] * 4


def test_beams_share_their_pages():
    simulation, most = Simulation(), 0
    simulation.search(4, 1.0, [1] * 40, 10, {"ignore_eos": True})
    pool = simulation.scheduler.cache.pool
    while not simulation.endings:
        simulation.tick()
        most = max(most, pool.size - pool.available)
    assert 10 + 4 <= most <= 10 + 4 * 3  # the prompt once, and each beam's own output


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
