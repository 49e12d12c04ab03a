"""The mixture-of-experts layer: a router, routed experts, and perhaps a shared expert."""

import torch

from ..forward_batch import ForwardBatch
from ..loading.loader import DUMMY_BIAS, DUMMY_ONES
from .builder import Axis, Builder
from .expert_layouts import ExpertShard, interleaved_experts, usual_experts
from .experts import MXFP4_BLOCK, Experts, ExpertWeights, Routing
from .linear import Linear
from .mlp import GatedMLP
from .norm import RMSNorm
from .ops import Activation, Residual


class Router:
    """Every rank has all of it, and makes the same choices."""

    def __init__(
        self,
        build: Builder,
        name: str,  # of its linear layer
        experts: int,
        top_k: int,
        *,
        bias: bool = False,
        renormalize: bool = True,
        selection_bias: str | None = None,  # that tensor's name; it makes the router a sigmoid one
        groups: int = 1,
        kept_groups: int = 1,
        scale: float = 1.0,
        expert_scales: str | None = None,  # that tensor's name
    ) -> None:
        every = Axis.whole(experts)
        self.linear = Linear(build, [(name, every)], build.hidden, bias, is_sensitive=True)
        self.experts = experts
        biases = scales = None
        if selection_bias:
            biases = build.weight([(selection_bias, every)], dummy=DUMMY_BIAS, dtype=torch.float32)
        if expert_scales:
            scales = build.weight([(expert_scales, every)], dummy=DUMMY_ONES)
        self.routing = Routing(top_k, renormalize, biases, groups, kept_groups, scale, scales)


class MoE:
    def __init__(
        self,
        build: Builder,
        router: Router,
        size: int,  # of each expert's inner layer
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        shared: GatedMLP | None = None,  # an expert that every token takes
        shared_gate: str | None = None,  # a linear layer whose sigmoid weights that expert
    ) -> None:
        shard = ExpertShard.of(build, router.experts, size)
        weights = usual_experts(build.at("experts"), shard, names)
        self._set_up(build, router, shard, weights, Activation.named(build.config.activation))
        self._shared, self._shared_gate = shared, None
        if shared_gate:
            gate = Linear(build, [(shared_gate, Axis.whole(1))], build.hidden, is_sensitive=True)
            self._shared_gate = gate.weights.weight

    def _set_up(
        self,
        build: Builder,
        router: Router,
        shard: ExpertShard,
        weights: tuple[ExpertWeights, ExpertWeights],
        activation: Activation,
    ) -> None:
        self._router, self._ops, self._parallel = router, build.ops, build.parallel
        self._experts = Experts(*weights, activation, shard.experts.part, router.experts)
        self._padding_row, self._layer_index = build.tables.padding_row, build.layer_index
        build.parts.experts_per_token = router.routing.top_k
        held = 3 * len(shard.experts.part) * len(shard.inner.part) * build.hidden.size
        build.parts.layer_weights += held * router.routing.top_k // router.experts

    def __call__(
        self, x: Residual, norm: RMSNorm, batch: ForwardBatch
    ) -> tuple[torch.Tensor, Residual]:
        normed = norm(x)
        out = self.partial_sum(normed, normed, batch)
        if self._shared:
            shared = self._shared.partial_sum(normed, batch)
            if self._shared_gate is None:
                out += shared
            else:
                self._ops.add_gated(out, shared, normed, self._shared_gate)
        return self._parallel.all_reduce(out), Residual(x.stream)

    def partial_sum(
        self, x: torch.Tensor, router_input: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        """This rank's part of the routed experts' output."""
        logits = self._ops.router_logits(router_input, self._router.linear.weights)
        routing = self._router.routing
        out, ids = self._ops.experts(
            x, logits, routing, self._experts, batch.rows, self._padding_row
        )
        if batch.routed_experts is not None:
            batch.routed_experts[self._layer_index] = ids
        return out


class ClampedMoE(MoE):
    """gpt-oss's experts: a clamped SwiGLU with biases, in 16 bits or kept in MXFP4."""

    def __init__(
        self, build: Builder, router: Router, size: int, limit: float, is_mxfp4: bool
    ) -> None:
        shard = ExpertShard.of(build, router.experts, size, MXFP4_BLOCK if is_mxfp4 else 1)
        weights = interleaved_experts(build.at("experts"), shard, is_mxfp4)
        self._set_up(build, router, shard, weights, Activation("clamped", limit))
        self._shared = None
