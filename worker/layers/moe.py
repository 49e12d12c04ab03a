"""The mixture-of-experts layer: a router, routed experts, and perhaps a shared expert."""

import torch

from ..forward_batch import ForwardBatch
from ..loading.loader import DUMMY_BIAS, DUMMY_ONES
from .builder import Axis, Builder
from .expert_layouts import ExpertShard, can_join, interleaved_experts, usual_experts
from .experts import MXFP4_BLOCK, Experts, ExpertWeights, Routing
from .linear import Linear
from .mlp import GatedMLP
from .norm import RMSNorm
from .ops import Activation, Residual

_NAMES = "gate_proj", "up_proj", "down_proj"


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
        shared_gate: str | None = None,  # a linear layer that gives a shared expert's logit, last
    ) -> None:
        every = Axis.whole(experts)
        outputs = [(name, every), *([(shared_gate, Axis.whole(1))] if shared_gate else [])]
        self.linear = Linear(build, outputs, build.hidden, bias, is_sensitive=True)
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
        names: tuple[str, str, str] = _NAMES,
        shared: GatedMLP | None = None,  # an expert that every token takes
    ) -> None:
        shard = ExpertShard.of(build, router.experts, size)
        weights = usual_experts(build.at("experts"), shard, names)
        self._set_up(build, router, shard, weights, Activation.named(build.config.activation))
        self._shared = shared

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
            out += self._shared.partial_sum(normed, batch)
        return self._parallel.all_reduce(out), Residual(x.stream)

    def partial_sum(
        self, x: torch.Tensor, router_input: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        """This rank's part of the routed experts' output."""
        logits = self._ops.router_logits(router_input, self._router.linear.weights)
        return self._run_experts(x, logits, batch)

    def _run_experts(
        self, x: torch.Tensor, logits: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        routing = self._router.routing
        out, ids = self._ops.experts(
            x, logits, routing, self._experts, batch.rows, self._padding_row
        )
        if batch.routed_experts is not None:
            batch.routed_experts[self._layer_index] = ids[:, : routing.top_k]
        return out


class SharedExpertMoE(MoE):
    """Qwen's routed experts, and a shared one that a sigmoid gate weights.

    If it can, that one runs as a further choice of every token, and so needs no kernels of its own.
    """

    def __init__(self, build: Builder, router: Router, size: int, shared_size: int) -> None:
        """`router` must have the `shared_gate`."""
        shard = ExpertShard.of(build, router.experts, size)
        routed, shared = build.at("experts"), build.at("shared_expert")
        joins = shared_size == size and can_join(routed, shard, _NAMES, shared)
        weights = usual_experts(routed, shard, _NAMES, shared if joins else None)
        self._set_up(build, router, shard, weights, Activation.named(build.config.activation))
        self._shared = None if joins else GatedMLP(shared, shared_size)
        if joins:
            router.routing = router.routing._replace(has_shared=True)
            self._experts = self._experts._replace(
                local=range(count := router.experts + 1), total=count
            )
            build.parts.layer_weights += 3 * len(shard.inner.part) * build.hidden.size

    def __call__(
        self, x: Residual, norm: RMSNorm, batch: ForwardBatch
    ) -> tuple[torch.Tensor, Residual]:
        normed = norm(x)
        logits = self._ops.router_logits(normed, self._router.linear.weights)
        out = self._run_experts(normed, logits[:, :-1] if self._shared else logits, batch)
        if self._shared:
            self._ops.add_gated(out, self._shared.partial_sum(normed, batch), logits[:, -1:])
        return self._parallel.all_reduce(out), Residual(x.stream)


class ClampedMoE(MoE):
    """gpt-oss's experts: a clamped SwiGLU with biases, in 16 bits or kept in MXFP4."""

    def __init__(
        self, build: Builder, router: Router, size: int, limit: float, is_mxfp4: bool
    ) -> None:
        shard = ExpertShard.of(build, router.experts, size, MXFP4_BLOCK if is_mxfp4 else 1)
        weights = interleaved_experts(build.at("experts"), shard, is_mxfp4)
        self._set_up(build, router, shard, weights, Activation("clamped", limit))
        self._shared = None
