"""The scheduler, and a worker whose every token depends on what its KV pages really hold."""

import itertools
import random
import zlib
from collections import defaultdict, deque

import numpy as np
import pytest
from fake_engine import FAKE_EOS, FAKE_MODEL, FAKE_VOCAB, engine_config, make_sequence
from hashed_states import HashedStates
from msgspec.structs import replace

from stretto.protocol.metrics import Meter
from stretto.protocol.model import CacheSpec, ModelSpec
from stretto.protocol.options import Beam
from stretto.protocol.sequences import Logprobs, SamplerOutput
from stretto.protocol.steps import StepReport, TransfersDone
from stretto.scheduler.beam_search import BeamSearch
from stretto.scheduler.request import Request
from stretto.scheduler.scheduler import Scheduler

MAX_LEN, TOP = 64, 8
FULL, SLIDING = (CacheSpec(),), (CacheSpec(window=9),)
MIXED = CacheSpec(), CacheSpec(window=6, page_tables=3)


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
        piggyback_step_tokens=0,
        **overrides,
    ):
        spec = ModelSpec(
            caches=caches, state=state, host_pages=host_pages, rope_switch_length=rope_switch_length
        )
        spec = replace(spec, piggyback_step_tokens=piggyback_step_tokens)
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
