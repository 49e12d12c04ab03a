"""A step's prefill: which waiting requests are admitted, and the chunk that each one runs."""

from collections.abc import Callable

from ..protocol.metrics import Meter
from ..protocol.model import ModelInfo, ModelSpec
from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk
from .cache.manager import Prefix
from .images import EncoderCache
from .outbox import Outbox
from .piggyback import PiggybackPolicy
from .request import Request, WaitingQueue
from .running import RunningBatch

# Beside decoding rows, a step takes no further prompt once it has AMPLE_TOKENS of prefill: that
# keeps a GPU busy, and more would delay the streams. With over FEW_PROMPTS waiting, it takes more.
AMPLE_TOKENS, FEW_PROMPTS = 512, 4
# A cache hit costs no prefill, but its row must still be set up, here and on the workers. So a step
# also takes no further prompt once the `_setup_cost` of its prompts comes to this.
MAX_SETUP_COST = 2**19
_ROUTED_EXPERTS_COST = 8  # for each prompt token, whose experts are hundreds of bytes to pass on
# A request with at most SHORT_PROMPT tokens to prefill passes a longer one that is under way, and
# up to MAX_PASSED that wait. Such requests get at most half of a step.
SHORT_PROMPT, MAX_PASSED = 1024, 16
# Beside other requests, a chunk is cut to about a tenth of a second of an H200's work. It keeps at
# least two units, and the step is whole units, which fill the kernels' tiles.
MAX_CHUNK_FLOPS, _CHUNK_UNIT = 6e13, 1024


class PrefillScheduler:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelInfo,
        spec: ModelSpec,
        running: RunningBatch,
        waiting: WaitingQueue,
        outbox: Outbox,
        meter: Meter,
        preempt: Callable[[Request], None],
        encoder: EncoderCache | None,
    ) -> None:
        self.running, self.table, self.cache = running, running.table, running.cache
        self.waiting, self.outbox, self.meter = waiting, outbox, meter
        self._spec, self._preempt, self._encoder = spec, preempt, encoder
        self.piggyback = PiggybackPolicy(spec, running.table, waiting)
        self._token_budget = config.max_num_batched_tokens
        self._pools = model.pooling is not None

    def schedule(self, num_decoding: int, is_in_flight: bool, now: float) -> list[Chunk]:
        budget = self._token_budget - num_decoding
        chunks = self._schedule_short_prompts(budget // 2, now) if self.running.prefilling else []
        deferred: list[Request] = []
        tokens, setup, short = sum(chunk.count for chunk in chunks), 0, len(chunks)
        piggybacks = not chunks  # until a prompt doesn't suit
        while tokens < budget and (request := self._next_to_prefill(now, deferred)):
            if any(chunk.row == request.row for chunk in chunks[:short]):
                break  # its window layers had too few pages for all of it, or an image must wait
            most = budget - tokens
            if num_decoding or chunks:
                most = min(most, self._longest_chunk(request, num_decoding + tokens))
            if piggybacks:
                assert request.row is not None
                computed = self.cache.num_computed(request.row)
                size = self.piggyback.chunk_size(request, computed, num_decoding, tokens)
                most, piggybacks = min(most, size or most), size > 0
            chunk = self._schedule_chunk(request, most)
            if chunk is None:  # there are no pages for its window layers, or its image must wait
                if self._encoder and self._encoder.lacks_pixels:
                    break
                if num_decoding or chunks or is_in_flight:
                    break  # what runs will free some, or be preempted
                self._preempt(max(self.table.requests.values()))
                continue
            chunks.append(chunk)
            if piggybacks:
                self.meter.add("piggybacked_tokens_total", chunk.count)
                if self.piggyback.is_full(num_decoding + tokens + chunk.count):
                    self._load_next()
                    break
            if self.running.prefilling and self.running.prefilling[0] is request:
                break  # a request has one chunk a step
            tokens += chunk.count
            if (setup := setup + _setup_cost(request)) >= MAX_SETUP_COST:
                break
            if num_decoding and tokens >= AMPLE_TOKENS and len(self.waiting) <= FEW_PROMPTS:
                break
        for request in deferred:
            self.waiting.push(request)
        return chunks

    def _schedule_short_prompts(self, budget: int, now: float) -> list[Chunk]:
        running, under_way = self.running, self.running.prefilling[0]
        assert under_way.row is not None
        if len(under_way.token_ids) - self.cache.num_computed(under_way.row) <= SHORT_PROMPT:
            return []
        chunks, setup = [], 0
        passed: list[Request] = []
        while (
            len(passed) < MAX_PASSED
            and setup < MAX_SETUP_COST
            and (request := self.waiting.first())
            and request.sequence.priority == under_way.sequence.priority
        ):
            prefix = None if request is running.blocked_head else running.find_room(request)
            count = len(request.token_ids) - prefix.length if prefix else 0
            setup += prefix.shared_length if prefix else 0
            is_short = prefix and not prefix.is_pending and count <= min(SHORT_PROMPT, budget)
            if prefix and is_short and prefix.must_load:
                self.cache.load(prefix)
                break
            if prefix and is_short:
                self._admit(request, prefix, now)
                if chunk := self._schedule_chunk(request, count):
                    chunks.append(chunk)
                budget, setup = budget - count, setup + _setup_cost(request)
            else:
                self.waiting.pop()
                passed.append(request)
        for request in passed:
            self.waiting.push(request)
        return chunks

    def _load_next(self) -> None:
        """Start to bring the next request's hit from host memory, so that it is back in time."""
        request = self.waiting.first()
        if self.cache.host and request and request is not self.running.blocked_head:
            prefix = self.running.find_room(request)
            if prefix and prefix.must_load:
                self.cache.load(prefix)

    def _longest_chunk(self, request: Request, other_tokens: int) -> int:
        assert request.row is not None
        context = self.cache.num_computed(request.row) + _CHUNK_UNIT
        flops = self._spec.flops_per_token + self._spec.flops_per_pair * context
        units = max(round(MAX_CHUNK_FLOPS / max(flops, 1) / _CHUNK_UNIT), 2)
        left = len(request.token_ids) - self.cache.num_computed(request.row)
        # A prompt that one step could hold is left whole: cutting it would only cost throughput.
        is_long = len(request.token_ids) > self._token_budget and left > units * _CHUNK_UNIT
        return units * _CHUNK_UNIT - other_tokens % _CHUNK_UNIT if is_long else left

    def _next_to_prefill(self, now: float, deferred: list[Request]) -> Request | None:
        """A request whose hit is pending joins `deferred`, and later ones may pass it."""
        running, prefilling = self.running, self.running.prefilling
        while (
            (request := self.waiting.first())
            and request is not running.blocked_head
            and not (prefilling and prefilling[0] < request)
            and (not deferred or self._can_pass(deferred))
            and (prefix := running.find_room(request))
        ):
            if prefix.must_load:
                self.cache.load(prefix)
                break
            if not prefix.is_pending:
                self._admit(request, prefix, now)
                break
            self.waiting.pop()
            deferred.append(request)
        return prefilling[0] if prefilling else None

    def _can_pass(self, deferred: list[Request]) -> bool:
        has_row = len(deferred) + len(self.table.requests) < len(self.table.length)
        return has_row and len(deferred) * _setup_cost(deferred[-1]) < MAX_SETUP_COST

    def _admit(self, request: Request, prefix: Prefix, now: float) -> None:
        self.waiting.pop()
        self.running.add(request, prefix)
        if not request.opened:
            hits = min(prefix.length, request.prompt_len)
            self.outbox.open(request, hits)
            self.meter.observe("queue_wait_seconds", now - request.queued_at)
            self.meter.add("prefix_cache_queried_tokens_total", request.prompt_len)
            self.meter.add("prefix_cache_hit_tokens_total", hits)
            if (missed := min(prefix.shared_length, request.prompt_len) - hits) > 0:
                lacking = "state" if self.cache.states else "window"
                self.meter.add(f"prefix_cache_{lacking}_missed_tokens_total", missed)
            if request.sequence.sampling.routed_experts_start is not None:
                self.meter.add("routed_experts_requests_total")
            if request.sequence.sampling.returns_mask:
                self.meter.add("sampling_mask_requests_total")

    def _schedule_chunk(self, request: Request, budget: int) -> Chunk | None:
        row = request.row
        assert row is not None
        start = self.cache.num_computed(row)
        end = self.cache.extend_for_chunk(row, min(start + budget, len(request.token_ids)))
        bidirectional: tuple[tuple[int, int], ...] = ()
        if self._encoder and request.sequence.images and end > start:
            end = self._encoder.schedule(request, start, end)
            bidirectional = self._encoder.whole_images(request, start, end)
        if end == start:
            return None
        self.cache.mark_computed(row, end)
        if self.cache.states:
            self.cache.states.checkpoint_chunk(row, start, end)
        complete = end == len(request.token_ids)
        samples = complete and request.sequence.sampling.max_tokens > 0
        if complete:
            self.running.prefilling.remove(request)
        if samples:
            self.table.start_decoding(row)
        first, stop = max(request.unscored, start + 1), min(request.prompt_len, end + 1)
        scored = (first, stop) if first < stop else None
        return Chunk(
            row, start, end - start, samples, scored, complete and self._pools, bidirectional
        )


def _setup_cost(request: Request) -> int:
    """The host's work to give it a row, in tokens. Two entries of a logit bias count as one."""
    sampling = request.sequence.sampling
    lists = (sampling.logit_bias, sampling.allowed_token_ids, sampling.bad_words)
    per_token = 1 if sampling.routed_experts_start is None else _ROUTED_EXPERTS_COST
    return per_token * len(request.token_ids) + sum(map(len, lists)) // 16
