"""The definition of every metric, and the `Meter` that collects them between two polls."""

import bisect
from collections import defaultdict
from typing import Literal, NamedTuple, get_args

import msgspec
import numpy as np

from .control import Message
from .recoveries import Recovery
from .sequences import Answer, Call

PREFIX = "stretto_"


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: dict[str, tuple[str, ...]] = {}  # besides model_name and replica, with all their values
    buckets: tuple[float, ...] = ()


_SECONDS = (*(m * 10.0**e for e in range(-4, 2) for m in (1, 2.5, 5)), 100, 250, 1000)
_MAX_BUFFERED_ARRAYS = 32
_SIZES = tuple(2**e for e in range(18))
_ENGINES = ("xgrammar", "llguidance")
_KINDS = ("json_schema", "regex", "choice", "ebnf", "structural_tag")


def _timing(text: str, **labels: tuple[str, ...]) -> Metric:
    return Metric("histogram", text, labels, tuple(round(bound, 5) for bound in _SECONDS))


METRICS = {
    "replica_up": Metric("gauge", "1 while the replica serves."),
    "replica_paused": Metric("gauge", "1 while the replica is paused or asleep."),
    "replica_asleep": Metric("gauge", "1 while the replica has released any of its memory."),
    "requests_running": Metric("gauge", "Sequences in the running batch, one row each."),
    "requests_waiting": Metric("gauge", "Sequences that wait for a row, KV pages or a LoRA slot."),
    "requests_waiting_grammar": Metric("gauge", "Sequences whose grammar is compiling."),
    "requests_waiting_adapter": Metric(
        "gauge", "Sequences whose LoRA adapter waits for a slot, or is being copied to one."
    ),
    "kv_cache_usage_ratio": Metric("gauge", "Share of the KV pages that live sequences hold."),
    "prompt_tokens_total": Metric("counter", "Prompt tokens, as in `usage`."),
    "generation_tokens_total": Metric("counter", "Output tokens, as in `usage`."),
    "requests_total": Metric(
        "counter",
        "Finished sequences: one for each choice of a request.",
        {"finish_reason": ("stop", "length", "tool_calls", "abort", "error")},
    ),
    "refusals_total": Metric(
        "counter",
        "Requests answered with an error status. The replica label is empty.",
        {"status": ("400", "401", "404", "413", "429", "503", "other")},
    ),
    "stored_responses_total": Metric(
        "counter",
        "What happened to the responses of `store: true`. The replica label is empty.",
        {"event": ("stored", "read", "deleted", "expired", "evicted")},
    ),
    "tokenizer_cache_hit_tokens_total": Metric(
        "counter",
        "Tokenizer cache hits, in prompts that run or not. The replica label is empty.",
    ),
    "prefix_cache_queried_tokens_total": Metric("counter", "Prompt tokens looked up in the cache."),
    "prefix_cache_hit_tokens_total": Metric("counter", "Prompt tokens found in the cache."),
    "prefix_cache_window_missed_tokens_total": Metric(
        "counter", "Prompt tokens that full layers had cached, but whose sliding window was gone."
    ),
    "prefix_cache_state_missed_tokens_total": Metric(
        "counter", "Prompt tokens whose KV was cached, but which no recurrent checkpoint reached."
    ),
    "host_cache_usage_ratio": Metric("gauge", "Share of --kv-offloading-size that holds pages."),
    "host_cache_stored_pages_total": Metric("counter", "KV pages copied to host memory."),
    "host_cache_loaded_pages_total": Metric("counter", "KV pages brought back for prefix hits."),
    "shared_prefix_tokens_total": Metric(
        "counter", "Tokens of KV that decoding saved reading, since sequences shared them."
    ),
    "state_checkpoints_total": Metric("counter", "Recurrent states saved for prefix hits."),
    "routed_experts_requests_total": Metric(
        "counter", "Sequences that return their routed experts."
    ),
    "pooled_inputs_total": Metric("counter", "Inputs that were embedded, classified or scored."),
    "images_total": Metric(
        "counter",
        "Each request's distinct images, by what its front did. The replica label is empty.",
        {"outcome": ("processed", "cached", "refused")},
    ),
    "encoded_images_total": Metric("counter", "Images that the vision tower ran on."),
    "encoded_image_tokens_total": Metric("counter", "The tokens of those images."),
    "adapter_requests_total": Metric("counter", "Sequences with a LoRA adapter."),
    "adapter_loads_total": Metric("counter", "Times that a LoRA adapter was copied to a slot."),
    "weight_updates_total": Metric(
        "counter",
        "Weight updates that have ended. The replica label is empty.",
        {"source": ("disk", "trainer"), "outcome": ("done", "failed")},
    ),
    "weight_transfer_bytes_total": Metric(
        "counter", "Bytes of tensors taken from trainers. The replica label is empty."
    ),
    "sampling_mask_requests_total": Metric("counter", "Sequences that return sampling masks."),
    "preemptions_total": Metric("counter", "Sequences taken out of the batch, to resume later."),
    "resumed_requests_total": Metric("counter", "Sequences sent again after a process died."),
    "replica_restarts_total": Metric("counter", "Times that the replica died or hung."),
    "recoveries_total": Metric(
        "counter",
        "Faults that the server got over. The replica label is empty.",
        {"kind": get_args(Recovery)},
    ),
    "grammar_compiles_total": Metric(
        "counter",
        "Compiles, however many sequences waited for each.",
        {
            "engine": (*_ENGINES, "none"),
            "outcome": ("ready", "invalid", "timeout", "busy", "error"),
        },
    ),
    "grammar_requests_total": Metric("counter", "Requests for a grammar: one for each sequence."),
    "grammar_cache_hits_total": Metric("counter", "Requests for a grammar that was ready."),
    "steered_requests_total": Metric(
        "counter", "Sequences for which `complete_within_budget` ruled out a token."
    ),
    "closed_thinking_total": Metric("counter", "Sequences whose thinking a budget closed."),
    "drafts_total": Metric("counter", "Drafts verified: one for each row and step."),
    "draft_trees_total": Metric("counter", "Drafts that were trees."),
    "draft_tokens_total": Metric("counter", "Drafted tokens."),
    "accepted_draft_tokens_total": Metric("counter", "Drafted tokens that were accepted."),
    "queue_wait_seconds": _timing("From joining the waiting queue to first being scheduled."),
    "grammar_wait_seconds": _timing("From arrival until the sequence's grammar is ready or fails."),
    "grammar_compile_seconds": _timing(
        "From the start of a compile until every rank has it.", engine=_ENGINES, kind=_KINDS
    ),
    "time_to_first_token_seconds": _timing("From arrival at the scheduler to the first token."),
    "inter_token_latency_seconds": _timing("Between two steps in which a sequence gains tokens."),
    "request_seconds": _timing("From a sequence's submission to its end."),
    "weight_update_seconds": _timing(
        "From a call for new weights until all replicas have them. The replica label is empty."
    ),
    "pause_seconds": _timing(
        "From a call that changes the state to its answer. The replica label is empty.",
        operation=("pause", "resume", "sleep", "wake"),
    ),
    "consensus_round_seconds": _timing("One all-gather of grammar admission."),
    "image_processing_seconds": _timing(
        "Decoding and resizing one image. The replica label is empty."
    ),
    "mask_seconds": _timing("Advancing the matchers and filling the masks of one step."),
    "step_seconds": _timing("From a step's dispatch, or the last step's end if later, to its end."),
    "batch_size": Metric("histogram", "Sequences in a step.", buckets=_SIZES[:12]),
    "step_tokens": Metric("histogram", "Tokens in a step.", buckets=_SIZES),
    "piggybacked_tokens_total": Metric(
        "counter", "Prompt tokens that ran in small chunks, hidden behind decoding."
    ),
}


class Series(msgspec.Struct, frozen=True, array_like=True):
    name: str  # a key of METRICS
    replica: int | None
    labels: tuple[str, ...]  # in the order of `Metric.labels`
    value: float  # a gauge's value, or the increase of a counter or of a histogram's sum
    counts: list[int] = []  # each bucket's increase, not cumulative; the last bucket is +Inf


class Poll(Message, frozen=True):
    """The supervisor's request for metrics. The answer, `Samples`, is also a heartbeat."""

    number: int


class Samples(Message, frozen=True):
    sender: int  # its `Peer.id`
    poll: int
    series: list[Series]


class Scrape(Call, frozen=True):
    """From a front to the supervisor, which keeps the totals."""


class Scraped(Answer, frozen=True, kw_only=True):
    text: bytes


class Meter:
    """Collects a replica's metrics as increases since the last `take`."""

    def __init__(self, replica: int | None) -> None:
        self._replica = replica
        self._values: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self._counts: dict[tuple[str, ...], np.ndarray] = {}
        self._buffered: defaultdict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, name: str, amount: float = 1, *labels: str) -> None:
        """Increase a counter. To set a gauge, call this once, just before `take`."""
        self._values[name, *labels] += amount

    def observe(self, name: str, value: float, *labels: str) -> None:
        self.add(name, value, *labels)
        self._buckets(name, *labels)[bisect.bisect_left(METRICS[name].buckets, value)] += 1

    def observe_all(self, name: str, values: np.ndarray) -> None:
        """Buffer the values, so that those of many steps are put into buckets in one pass."""
        self._buffered[name].append(values)
        if len(self._buffered[name]) >= _MAX_BUFFERED_ARRAYS:
            self._count(name)

    def take(self) -> list[Series]:
        for name in list(self._buffered):
            self._count(name)
        counts = {key: array.tolist() for key, array in self._counts.items()}
        series = [
            Series(key[0], self._replica, key[1:], value, counts.get(key, []))
            for key, value in self._values.items()
        ]
        self._values.clear()
        self._counts.clear()
        return series

    def _count(self, name: str) -> None:
        values, counts = np.concatenate(self._buffered.pop(name)), self._buckets(name)
        self.add(name, float(values.sum()))
        counts += np.bincount(np.searchsorted(METRICS[name].buckets, values), minlength=len(counts))

    def _buckets(self, *key: str) -> np.ndarray:
        if key not in self._counts:
            self._counts[key] = np.zeros(len(METRICS[key[0]].buckets) + 1, np.int64)
        return self._counts[key]
