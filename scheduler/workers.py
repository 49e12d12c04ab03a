"""The scheduler's side of its workers: steps, the watchdog, checksums, weight loads and sleep."""

import time
from collections import deque
from typing import Any

from ..protocol.adapters import WriteAdapter
from ..protocol.control import Directory, MemoryTag, Message, Weights
from ..protocol.errors import Fault
from ..protocol.mailbox import ProcessMailbox
from ..protocol.metrics import Poll
from ..protocol.pauses import MemorySet, SetMemory
from ..protocol.steps import Step
from ..protocol.weights import LoadProgress, LoadWeights, WeightsLoaded

# FLOP/s that even a slow, shared device reaches.
_SLOWEST = {"cpu": 2e9, "cuda": 2e12}
_LEAST_TOKENS = 16  # below this, a step costs as much as reading the weights
_SLOWEST_READ = 10e6  # bytes a second, from a slow network file system


class Workers:
    """Raises `Fault`, which ends the replica, if the workers hang or disagree."""

    def __init__(self, mailbox: ProcessMailbox[Any], directory: Directory) -> None:
        process_config, settings = mailbox.process_config, directory.engine.settings
        assert process_config.weights
        self.peers = directory.find("worker", process_config.replica)
        self.weights: Weights | None = process_config.weights  # None unless all hold the same
        self._mailbox = mailbox
        self._timeout = settings.watchdog_timeout
        # The ranks may share one device, so the work of all of them is counted.
        spec, flops = directory.engine.spec, _SLOWEST[settings.device] / len(self.peers)
        self._token_seconds = spec.flops_per_token / flops
        self._pair_seconds = spec.flops_per_pair / flops
        self._encoder_cost, self._flops = spec.encoder_cost, flops
        has_draft_model = "draft" in settings.proposers
        self._draft_prefill_tokens = settings.max_num_batched_tokens if has_draft_model else 0
        self._allowances: deque[float] = deque()  # extra seconds for each unanswered step
        self._busy_since = 0.0
        self._checksums: list[deque[int]] = [deque() for _ in self.peers]
        self._loading: Weights | None = None
        # Of the ranks that still load weights or move memory, by id.
        self._load_deadlines: dict[int, float] = {}
        self._released: tuple[MemoryTag, ...] = ()
        self.memory_problem: str | None = None  # with the last `set_memory`
        self._load_problem: str | None = None
        self._refused: Weights | None = None  # the last that failed to load
        self._ranks_probed = 0  # that have yet to answer
        self._probed_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._load_deadlines)

    @property
    def holds_weights(self) -> bool:
        return "weights" not in self._released and not self.memory_problem

    def run(self, step: Step, decode_context: int) -> None:
        self._tell(step)
        if step.runs:
            pairs = decode_context + sum(c.count * (c.start + c.count) for c in step.chunks)
            tokens = max(step.num_scheduled_tokens, _LEAST_TOKENS)
            tokens += self._draft_prefill_tokens
            seconds = tokens * self._token_seconds + pairs * self._pair_seconds
            for image in step.encoder.images if step.encoder else ():
                cost = self._encoder_cost
                seconds += (
                    image.tokens * (cost.per_token + image.tokens * cost.per_pair) / self._flops
                )
            self._expect(seconds)

    def write_adapter(self, part: WriteAdapter) -> None:
        self._tell(part)

    def note_report(self, now: float) -> float:
        """Returns how long the step took."""
        self._allowances.popleft()
        took, self._busy_since = now - self._busy_since, now
        return took

    def note_checksum(self, rank: int, checksum: int) -> None:
        self._checksums[rank].append(checksum)
        if all(self._checksums) and len({each.popleft() for each in self._checksums}) > 1:
            raise Fault("the tensor-parallel ranks have sampled different tokens")

    def load(self, directory: Directory) -> None:
        """Have them load what the directory calls for, if need be. No step may be in flight."""
        weights = directory.next_weights if directory.state == "loading" else directory.weights
        if self._loading or not weights or weights == self.weights:
            return
        if weights != self._refused:
            self.weights, self._loading, self._load_problem = None, weights, None
            self._assign(LoadWeights(weights))
        elif weights == directory.weights:
            raise Fault(f"the current weights can't be loaded: {self._load_problem}")

    def set_memory(self, released: tuple[MemoryTag, ...]) -> None:
        if released != self._released or self.memory_problem:
            self._released, self.memory_problem = released, None
            self._assign(SetMemory(released))

    def note_memory_set(self, done: MemorySet) -> None:
        del self._load_deadlines[done.sender]
        self.memory_problem = self.memory_problem or done.problem

    def note_progress(self, progress: LoadProgress) -> None:
        allowance = self._timeout + progress.size / _SLOWEST_READ
        self._load_deadlines[progress.sender] = time.monotonic() + allowance

    def note_loaded(self, loaded: WeightsLoaded) -> None:
        del self._load_deadlines[loaded.sender]
        problem = self._load_problem = self._load_problem or loaded.problem
        if not self._load_deadlines:
            self.weights, self._refused = (
                (None, self._loading) if problem else (self._loading, None)
            )
            self._loading, me = None, self._mailbox.process_config.id
            self._mailbox.tell_supervisor(WeightsLoaded(me, loaded.serial, problem))

    def probe(self) -> None:
        """Check that idle workers are alive, or admission and updates could wait for ever."""
        if not (self._allowances or self._ranks_probed or self.is_busy):
            self._ranks_probed, self._probed_at = len(self.peers), time.monotonic()
            self._tell(Poll(0))

    def note_awake(self) -> None:
        self._ranks_probed -= 1

    def next_deadline(self) -> float | None:
        if self._ranks_probed:
            return self._probed_at + self._timeout
        if self.is_busy:
            return min(self._load_deadlines.values())
        # A report can be held back until the next step is launched, so it has both allowances.
        allowance = self._timeout + sum(self._allowances)
        return self._busy_since + allowance if self._allowances else None

    def check_deadline(self) -> None:
        if (deadline := self.next_deadline()) is not None and deadline < time.monotonic():
            raise Fault("the workers have not answered in time (--watchdog-timeout)")

    def _assign(self, work: LoadWeights | SetMemory) -> None:
        deadline = time.monotonic() + self._timeout
        self._load_deadlines = {peer.id: deadline for peer in self.peers}
        self._tell(work)

    def _expect(self, allowance: float) -> None:
        if not self._allowances:
            self._busy_since = time.monotonic()
        self._allowances.append(allowance)

    def _tell(self, message: Message) -> None:
        for peer in self.peers:
            self._mailbox.send(peer.address, message)
