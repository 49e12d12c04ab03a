"""The running batch: gives a request its row and its pages together, and takes both back."""

import bisect

from ..protocol.metrics import Meter
from ..protocol.model import ModelInfo, ModelSpec
from ..protocol.settings import EngineConfig
from .cache.manager import CacheManager, Prefix
from .request import Request
from .request_table import RequestTable
from .speculation import SpeculationPolicy
from .step_builder import StepBuilder


class RunningBatch:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelInfo,
        spec: ModelSpec,
        changes: StepBuilder,
        meter: Meter,
    ) -> None:
        self.changes = changes
        self.table = RequestTable(config, model)
        self.cache = CacheManager(config, spec, self.changes, meter)
        self.speculation = SpeculationPolicy(config)
        self.prefilling: list[Request] = []  # by priority
        # The first waiting request, if it didn't fit and nothing has been freed since.
        self.blocked_head: Request | None = None
        self._rope_switch_length = spec.rope_switch_length

    def find_room(self, request: Request) -> Prefix | None:
        """The cache hit that the request would start from, or None if it doesn't fit now."""
        return None if self.table.full else self.cache.find_prefix(request)

    def add(self, request: Request, prefix: Prefix, parent_row: int | None = None) -> None:
        """A beam that is forked from `parent_row` decodes at once. Others are prefilled first."""
        length, switch = len(request.token_ids), self._rope_switch_length
        max_length = length + 1 if request.search else request.max_length
        if switch and length <= switch:
            max_length = min(max_length, switch + 1)
        row = self.table.add(request, max_length)
        self.cache.add(row, request, prefix)
        self.changes.add_request(row, request, parent_row)
        self.speculation.add(row, request)
        if parent_row is None:
            bisect.insort(self.prefilling, request)
        else:
            self.table.start_decoding(row)

    def remove(self, request: Request) -> None:
        row = request.row
        assert row is not None
        if request in self.prefilling:
            self.prefilling.remove(request)
        was_decoding = self.table.decoding[row]
        self.table.remove(row)
        self.cache.remove(row, request.token_ids if was_decoding else None)
        self.changes.remove_row(row)
        self.blocked_head = None
