"""Builds this rank's grammar store and mask maker, and keeps both in step with the scheduler."""

from collections.abc import Callable

import numpy as np
import torch

from ...grammar.engines import Engines
from ...protocol.collectives import join_gloo
from ...protocol.control import ProcessConfig
from ...protocol.grammars import MaskFailed
from ...protocol.settings import EngineConfig
from ...protocol.steps import Step
from ..host_tokens import HostTokenTable
from ..sampling.drafts import Drafts
from .budgets import BudgetEnforcer
from .masks import MaskMaker, StepMasks
from .store import GrammarStore

_engines: list[Engines] = []


def grammar_engines(process_config: ProcessConfig) -> Engines:
    """This process's. A spare builds them before it is needed."""
    if not _engines:
        backend = process_config.settings.grammar_backend
        assert backend != "none"
        _engines.append(Engines(process_config.model, backend))
        _engines[0].warm_up()
    return _engines[0]


class Constraints:
    def __init__(
        self,
        process_config: ProcessConfig,
        settings: EngineConfig,
        host_tokens: HostTokenTable,
        address: str,
        report: Callable[[MaskFailed], None],
    ) -> None:
        engines = grammar_engines(process_config)
        self.vocabulary = engines.vocabulary
        group = join_gloo(
            process_config, "admission", process_config.rank, settings.tensor_parallel_size + 1
        )
        on_gpu = settings.device == "cuda"
        # On a CPU, this is already this worker's share of the cores.
        cores = torch.get_num_threads()
        if on_gpu:
            cores //= settings.tensor_parallel_size * settings.data_parallel_size
        threads = min(max(cores * 3 // 4, 1), 32)
        self.store = GrammarStore(engines.compile, group, address, max(cores // 2, 4))
        model, timeout = process_config.model, settings.grammar_compile_timeout
        self.masks = MaskMaker(engines, model, host_tokens, threads, on_gpu, timeout, report)
        self._budgets = BudgetEnforcer(self.masks, self.vocabulary, host_tokens, report)

    def update_rows(self, step: Step) -> None:
        for grammar_id in step.evicted_grammars:
            self.store.evict(grammar_id)
        new_requests = [
            (s, self.store[s.grammar_id]) for s in step.new_requests if s.grammar_id is not None
        ]
        self.masks.update_rows(step.removed_rows, new_requests)
        self._budgets.remove(step.removed_rows)
        for request in step.new_requests:
            completion = self.store.completions.get(request.grammar_id)
            if completion or request.sampling.thinking:
                self._budgets.add(request, completion)

    def make_masks(self, rows: np.ndarray, drafts: Drafts | None) -> StepMasks | None:
        """Return None if no logit row has a mask. All ranks agree on that."""
        return self._budgets.narrow(rows, drafts, self.masks.make(rows, drafts))
