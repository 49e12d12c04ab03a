"""Chains of drafts from an MTP or EAGLE-3 head."""

import torch

from ...protocol.settings import EngineConfig
from ...protocol.steps import Step
from ..attention.tree import TreeMask
from ..forward_batch import TokenInputs
from ..model_runner import ModelRunner
from ..sampling.sampler import Sampler
from .head_runner import HeadRunner
from .speculator import Speculator


class HeadSpeculator(Speculator):
    def __init__(
        self, config: EngineConfig, target: ModelRunner, sampler: Sampler, head: HeadRunner
    ) -> None:
        super().__init__(config, target, sampler, head.kv_cache)
        self._head, depth, rows = head, self._depth, self._max_chains
        self._features = target.logits.new_zeros(rows, head.kv_cache.feature_size)
        self._tail_slots = head.kv_cache.scratch_slots[: rows * depth].view(rows, depth)
        seen = (2 << torch.arange(depth, device=self._tables.device)) - 1
        self._ancestors = seen[:, None, None].repeat(1, -(-rows // 2) * 2, 1)  # aligned lines

    def before_changes(self, step: Step) -> None:
        self._head.kv_cache.add(step.new_requests)

    def _fill_logits(self, inputs: TokenInputs, depth: int) -> None:
        token_ids, positions, *_ = self._target.builder.ops.prepare_inputs(self._tables, inputs)
        count = len(token_ids)
        tails, features = [self._tail_slots[:count, : depth + 1]], self._features[:count]
        mask = TreeMask(inputs.rows, positions, self._ancestors[depth, :count], tails)
        hidden, own_features = self._head.draft(mask, token_ids, features if depth else None)
        features.copy_(own_features)
        self._head.fill_logits(hidden)
