"""The real scheduler and workers in this process, with a thread for each rank and no sockets."""

import random
import tempfile
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from fake_engine import make_sequence

from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.deploy.config.speculation import resolve_speculation
from stretto.protocol.adapters import WriteAdapter
from stretto.protocol.control import ProcessConfig
from stretto.protocol.metrics import Meter
from stretto.protocol.options import LogprobOptions
from stretto.protocol.sequences import ROUTED_EXPERTS
from stretto.protocol.settings import Settings
from stretto.scheduler.request import Request
from stretto.scheduler.scheduler import Scheduler
from stretto.worker.grammar.masks import StepMasks
from stretto.worker.host_tokens import HostTokenTable
from stretto.worker.sampling.masks import Masks
from stretto.worker.speculative.drafter import Drafter
from stretto.worker.speculative.proposers import Proposer
from stretto.worker.startup import build, build_drafter
from stretto.worker.step import StepExecutor

TOP = 5


@dataclass
class Output:
    prompt: list
    token_ids: list = field(default_factory=list)
    top_ids: list = field(default_factory=list)  # for each output token
    top: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    routed_experts: bytes = b""
    pooled: np.ndarray | None = field(default=None, compare=False)


class LateMasks:
    """In place of the grammar engines: no token is masked, but now and then a mask is late."""

    def __init__(self, vocab_size):
        self.rng, self.late_rows = np.random.default_rng(0), 0
        self.bits = torch.zeros(1, -(-vocab_size // 32), dtype=torch.int32)

    def update_rows(self, step):
        pass

    def make_masks(self, rows, drafts):
        late = self.rng.random(len(rows)) < 0.3
        self.late_rows += late.sum()
        masks = Masks(self.bits, np.full(len(rows), -1, np.int32), late)
        return StepMasks(masks, np.ones(len(rows), bool))


class Oracle(Proposer):
    """Drafts the continuation of a known sequence, with a wrong token now and then."""

    def __init__(self, sequences):
        self.sequences, self.rng = sequences, random.Random(0)

    def propose(self, requests):
        return [self.draft(r.token_ids.tolist(), r.max_tokens) for r in requests]

    def draft(self, known, count):
        whole = next((each for each in self.sequences if each[: len(known)] == known), [])
        return [t // 2 if self.rng.random() < 0.2 else t for t in whole[len(known) :][:count]]


class LocalEngine:
    def __init__(self, folder, late_masks=False, drafts_from=None, **asked):
        asked = {"device": "cpu", "max_num_seqs": 8, "kv_cache_tokens": 16384} | asked
        if drafts_from:
            names = ["ngram", *filter(None, [asked.get("speculative_algorithm")])]
            asked["speculative_algorithm"] = ",".join(names)
        if "speculative_algorithm" in asked:
            asked["speculative_adaptive"] = False
        self.settings = Settings(
            model=str(folder), skip_tokenizer_init=True, max_logprobs=TOP, **asked
        )
        self.settings, self.model = resolve_speculation(
            self.settings, read_checkpoint(self.settings)
        )
        self.said = []
        self.late_masks = LateMasks(self.model.vocab_size) if late_masks else None
        self.drafts_from, self.meter = drafts_from, Meter(0)
        self.ranks = range(self.settings.tensor_parallel_size)
        self.reports = [deque() for _ in self.ranks]
        self.loras, self.adapters = {}, {}  # by rank; and each one's matrices, by serial
        self.host_pages = {}
        self.threads = ThreadPoolExecutor(len(self.ranks))
        with tempfile.TemporaryDirectory() as self.rendezvous:
            self.workers = self.on_all_ranks(self.start_worker)
        self.scheduler = Scheduler(
            self.config, self.model, self.runner.spec, self.meter, lambda *_: None
        )
        self.outputs = []
        self.pixels, self.fetched = {}, []  # what a front holds, by digest; and what was asked for
        self.preempts, self.rng = 0, random.Random(0)  # the chance of a preemption in each step

    def on_all_ranks(self, work):
        return list(self.threads.map(torch.inference_mode()(work), self.ranks))

    def start_worker(self, rank):
        process = ProcessConfig(
            role="worker",
            replica=0,
            rank=rank,
            settings=self.settings,
            model=self.model,
            supervisor="",
            folder="",
            rendezvous=f"{self.rendezvous}/store",
        )
        config, runners, sampler = build(process, self.said.append)
        runner = runners[0]
        self.config, self.runner, self.loras[rank] = config, runner, runner.lora
        tokens = HostTokenTable(config.logit_rows, config.max_model_len)
        drafter = build_drafter(config, self.model, runners, sampler, tokens, None)
        if self.drafts_from:
            oracle = [Oracle(self.drafts_from)]
            drafter = Drafter(oracle, tokens, (), runner.parallel, drafter.speculator)
        self.host_pages[rank] = runner.host_pages
        report = self.reports[rank].append
        return StepExecutor(runner, sampler, tokens, self.late_masks, drafter, report)

    def generate(
        self, prompts, max_tokens, score_prompts=False, serials=(), sampling=(), images=(), **fields
    ):
        """All at once, by default greedily. `serials` has each prompt's key in `adapters`, or 0."""
        logprobs = LogprobOptions(mode="model", top=TOP, prompt_start=1 if score_prompts else None)
        sampling = {"ignore_eos": True} | dict(sampling)
        if self.settings.enable_return_routed_experts:
            sampling["routed_experts_start"] = 0
        self.may_stop = "stop_token_ids" in sampling
        first, scheduler = len(self.outputs), self.scheduler
        for number, prompt in enumerate(prompts, first):
            self.outputs.append(Output(prompt))
            fields["adapter_serial"] = serials[number - first] if serials else 0
            fields["images"] = images[number - first] if images else ()
            sequence = make_sequence(
                number, prompt, max_tokens, sampling, logprobs=logprobs, **fields
            )
            scheduler.enqueue(Request(sequence, number))
        while (
            len(scheduler.waiting) + scheduler.adapters.num_waiting + scheduler.pixels.num_waiting
            or scheduler.table.requests
            or scheduler.in_flight
        ):
            if scheduler.table.requests and self.rng.random() < self.preempts:
                scheduler._preempt(max(scheduler.table.requests.values()))
            step = scheduler.schedule(0)
            while scheduler.pixels.to_fetch:
                front, digest = scheduler.pixels.to_fetch.popleft()
                self.fetched.append(digest)
                scheduler.pixels.receive(front, self.pixels[digest])
            self.on_all_ranks(lambda rank, step=step: self.workers[rank].step(step))
            for host in filter(None, self.host_pages.values()):
                host.report(scheduler.note_transfers)
            while scheduler.adapters.to_fetch:
                self.write_adapter(scheduler.adapters.to_fetch.pop())
            # Like the real loop, it schedules a step before it takes the last one's report.
            while all(self.reports) and (len(scheduler.in_flight) > 1 or not step.runs):
                reports = [each.popleft() for each in self.reports]
                assert len({report.checksum for report in reports}) == 1
                scheduler.update(reports[0], 0)
                for _, committed in scheduler.outbox.take():
                    self.receive(committed)
        return self.outputs[first:]

    def write_adapter(self, serial):
        message = WriteAdapter(self.scheduler.adapters.slots[serial], True, self.adapters[serial])
        self.on_all_ranks(lambda rank: self.loras[rank].write(message))
        self.scheduler.adapters.loaded(serial)

    def receive(self, committed):
        for opening in committed.openings:
            self.outputs[opening.sequence.id].cached_tokens = opening.cached_tokens
        for scores in committed.prompt_scores:
            self.outputs[scores.sequence_id].prompt_logprobs += scores.logprobs.chosen.tolist()
        drawn = committed.drawn
        for i, number in enumerate(committed.sequence_ids):
            output = self.outputs[number]
            output.token_ids.append(int(drawn.token_ids[i]))
            output.top_ids.append(drawn.logprobs.top_ids[i].tolist())
            output.top.append(drawn.logprobs.top[i].tolist())
            if drawn.observations:
                output.routed_experts += drawn.observations[ROUTED_EXPERTS][i]
        for ending in committed.endings:
            assert ending.reason == ("stop" if self.model.pooling else "length") or self.may_stop
            if ending.pooled:
                self.outputs[ending.sequence_id].pooled = np.frombuffer(ending.pooled, np.float32)

    def totals(self):
        totals = defaultdict(float, {series.name: series.value for series in self.meter.take()})
        return SimpleNamespace(
            accepted=totals["accepted_draft_tokens_total"],
            drafted=totals["draft_tokens_total"],
            drafts=totals["drafts_total"],
            trees=totals["draft_trees_total"],
        )
