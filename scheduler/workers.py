"""The scheduler's side of its workers: steps, the watchdog, checksums and weight loads."""

import time
from collections import deque
from typing import Any

from ..protocol.control import Directory, Message, Weights
from ..protocol.errors import Fault
from ..protocol.mailbox import ProcessMailbox
from ..protocol.metrics import Poll
from ..protocol.steps import Step
from ..protocol.weights import LoadWeights, WeightsLoaded

# FLOP/s that even a slow, shared device reaches.
_SLOWEST = {"cpu": 2e9, "cuda": 2e12}
_LEAST_TOKENS = 16  # below this, a step costs as much as reading the weights
_LOAD_SECONDS = 1800


class Workers:
    """Raises `Fault`, which ends the replica, if the workers hang or disagree."""

    def __init__(self, mailbox: ProcessMailbox[Any], directory: Directory) -> None:
        process_config, settings = mailbox.process_config, directory.engine.settings
        assert process_config.weights
        self.peers = directory.find("worker", process_config.replica)
        self.weights = process_config.weights  # those that they hold
        self._mailbox = mailbox
        self._timeout = settings.watchdog_timeout
        # The ranks may share one device, so the work of all of them is counted.
        spec, flops = directory.engine.spec, _SLOWEST[settings.device] / len(self.peers)
        self._token_seconds = spec.flops_per_token / flops
        self._pair_seconds = spec.flops_per_pair / flops
        has_draft_model = "draft" in settings.proposers
        self._draft_prefill_tokens = settings.max_num_batched_tokens if has_draft_model else 0
        self._allowances: deque[float] = deque()  # extra seconds for each unanswered step or load
        self._busy_since = 0.0
        self._checksums: list[deque[int]] = [deque() for _ in self.peers]
        self._loading: Weights | None = None
        self._ranks_loading = 0
        self._ranks_probed = 0  # that have yet to answer
        self._probed_at = 0.0

    def run(self, step: Step, decode_context: int) -> None:
        self._tell(step)
        if step.runs:
            pairs = decode_context + sum(c.count * (c.start + c.count) for c in step.chunks)
            tokens = max(step.num_scheduled_tokens, _LEAST_TOKENS)
            if step.draft_limits is not None:
                tokens += self._draft_prefill_tokens
            self._expect(tokens * self._token_seconds + pairs * self._pair_seconds)

    def note_report(self, now: float) -> float:
        """Returns how long the step took."""
        self._allowances.popleft()
        took, self._busy_since = now - self._busy_since, now
        return took

    def note_checksum(self, rank: int, checksum: int) -> None:
        self._checksums[rank].append(checksum)
        if all(self._checksums) and len({each.popleft() for each in self._checksums}) > 1:
            raise Fault("the tensor-parallel ranks have sampled different tokens")

    def load(self, weights: Weights) -> None:
        """Call it only when no step is in flight."""
        if self._loading is None:
            self._loading, self._ranks_loading = weights, len(self.peers)
            self._tell(LoadWeights(weights))
            self._expect(_LOAD_SECONDS)

    def note_loaded(self) -> None:
        self._ranks_loading -= 1
        if self._loading and not self._ranks_loading:
            self.weights, self._loading = self._loading, None
            self._allowances.clear()
            self.tell_supervisor_of_weights()

    def tell_supervisor_of_weights(self) -> None:
        self._mailbox.tell_supervisor(
            WeightsLoaded(self._mailbox.process_config.id, self.weights.serial)
        )

    def probe(self) -> None:
        """Check that idle workers are alive, or admission and updates could wait for ever."""
        if not self._allowances and not self._ranks_probed:
            self._ranks_probed, self._probed_at = len(self.peers), time.monotonic()
            self._tell(Poll(0))

    def note_awake(self) -> None:
        self._ranks_probed -= 1

    def next_deadline(self) -> float | None:
        if self._ranks_probed:
            return self._probed_at + self._timeout
        # A report can be held back until the next step is launched, so it has both allowances.
        allowance = self._timeout + sum(self._allowances)
        return self._busy_since + allowance if self._allowances else None

    def check_deadline(self) -> None:
        if (deadline := self.next_deadline()) is not None and deadline < time.monotonic():
            raise Fault("the workers have not answered in time (--watchdog-timeout)")

    def _expect(self, allowance: float) -> None:
        if not self._allowances:
            self._busy_since = time.monotonic()
        self._allowances.append(allowance)

    def _tell(self, message: Message) -> None:
        for peer in self.peers:
            self._mailbox.send(peer.address, message)
