"""The parts that only Gemma 4 has: experts beside the MLP, and per-layer embeddings."""

import torch
from torch.nn import functional

from ..forward_batch import ForwardBatch
from ..loading.loader import DUMMY_ONES
from .attention import Attention
from .builder import Axis, Builder
from .decoder_layer import PostNormLayer
from .embedding import Embedding
from .linear import Linear
from .mlp import GatedMLP
from .moe import MoE
from .norm import RMSNorm
from .ops import Residual


class PerLayerEmbedding:
    """A small extra input for each layer, from the token's id and from its main embedding."""

    def __init__(self, build: Builder, size: int) -> None:
        self._size, width = size, size * build.config.num_hidden_layers
        self._embedding = Embedding(build.at("embed_tokens_per_layer"), size**0.5, width)
        outputs = [("per_layer_model_projection", Axis.whole(width))]
        self._projection = Linear(build, outputs, build.hidden)
        self._projection_scale = build.hidden.size**-0.5
        self._norm = RMSNorm(build.at("per_layer_projection_norm"), size=size)

    def __call__(
        self, embedded: torch.Tensor, token_ids: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        """[tokens, layers, size]"""
        projected = self._projection(embedded, batch).mul_(self._projection_scale)
        own = Residual(self._embedding(token_ids).view(-1, self._size))
        summed = self._norm.add_to(own, Residual(projected.view(-1, self._size))).stream
        return summed.mul_(0.5**0.5).view(len(embedded), -1, self._size)


class Gemma4Layer(PostNormLayer):
    def __init__(
        self, build: Builder, attention: Attention, mlp: GatedMLP, moe: MoE | None, input_size: int
    ) -> None:
        """`input_size` is that of the per-layer embeddings, and 0 without them."""
        super().__init__(build, attention, mlp)
        self._moe, self._parallel, self._index = moe, build.parallel, build.layer_index
        self._has_input = input_size > 0
        self._scalar = build.weight([("layer_scalar", Axis.whole(1))], dummy=DUMMY_ONES)
        if moe:
            self._router_norm = RMSNorm(build.at("router"), build.hidden.size**-0.5, name="scale")
            self._before_moe = RMSNorm(build.at("pre_feedforward_layernorm_2"))
            self._after_dense = RMSNorm(build.at("post_feedforward_layernorm_1"))
            self._after_moe = RMSNorm(build.at("post_feedforward_layernorm_2"))
        if input_size:
            inputs = Axis.whole(input_size)
            self._input_gate = Linear(build, [("per_layer_input_gate", inputs)], build.hidden)
            self._input_proj = Linear(build, [("per_layer_projection", build.hidden)], inputs)
            self._after_input = RMSNorm(build.at("post_per_layer_input_norm"))

    def feed_forward(self, x: Residual, batch: ForwardBatch) -> Residual:
        dense, x = self.mlp(x, self._mlp_norm, batch)
        update = Residual(dense)
        if self._moe:
            routed = self._moe.partial_sum(self._before_moe(x), self._router_norm(x), batch)
            routed = self._after_moe(Residual(self._parallel.all_reduce(routed)))
            update = self._after_dense.add_to(Residual(routed), update)
        if not self._has_input:
            return self._after_mlp.add_to(x, update, self._scalar)
        x = self._after_mlp.add_to(x, update)
        assert batch.layer_inputs is not None
        gate = functional.gelu(self._input_gate(x.stream, batch), approximate="tanh")
        update = Residual(self._input_proj(gate * batch.layer_inputs[:, self._index], batch))
        return self._after_input.add_to(x, update, self._scalar)
