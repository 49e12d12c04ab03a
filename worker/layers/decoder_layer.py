"""Decoder blocks: attention, then an MLP or experts."""

from typing import Any, Protocol

import torch

from ..forward_batch import ForwardBatch
from .attention import Attention
from .builder import Builder
from .norm import RMSNorm
from .ops import Residual


class Mixer(Protocol):
    """Attention, or a recurrent layer."""

    def cache_kv(self, x: Residual, norm: RMSNorm, batch: ForwardBatch) -> tuple[Any, Residual]:
        """Do all that later tokens depend on. The result has a `select`, as `QKV` has."""

    def attend(self, cached: Any, batch: ForwardBatch, /) -> torch.Tensor: ...


class FeedForward(Protocol):
    def __call__(
        self, x: Residual, norm: RMSNorm, batch: ForwardBatch
    ) -> tuple[torch.Tensor, Residual]:
        """The output for the norm of `x`, and `x` with its pending update added."""


class DecoderLayer:
    """The pre-norm block, in two halves: most of a prompt needs only the last layer's first."""

    mlp_norm_name = "post_attention_layernorm"

    def __init__(
        self, build: Builder, attention: Mixer, mlp: FeedForward, residual_scale: float = 1.0
    ) -> None:
        self.attention, self.mlp = attention, mlp
        self._residual_scale = residual_scale  # of each sublayer's output
        self._attention_norm = RMSNorm(build.at("input_layernorm"))
        self._mlp_norm = RMSNorm(build.at(self.mlp_norm_name))

    def cache_kv(self, x: Residual, batch: ForwardBatch) -> tuple[Any, Residual]:
        return self.attention.cache_kv(x, self._attention_norm, batch)

    def finish(self, qkv: Any, x: Residual, batch: ForwardBatch) -> Residual:
        x = x.add(self.attention.attend(qkv, batch), self._residual_scale)
        update, x = self.mlp(x, self._mlp_norm, batch)
        return x.add(update, self._residual_scale)


class PostNormLayer(DecoderLayer):
    """Gemma's block, with a norm after each sublayer as well as before it."""

    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(self, build: Builder, attention: Attention, mlp: FeedForward) -> None:
        super().__init__(build, attention, mlp)
        self._after_attention = RMSNorm(build.at("post_attention_layernorm"))
        self._after_mlp = RMSNorm(build.at("post_feedforward_layernorm"))

    def finish(self, qkv: Any, x: Residual, batch: ForwardBatch) -> Residual:
        x = self._after_attention.add_to(x, Residual(self.attention.attend(qkv, batch)))
        return self.feed_forward(x, batch)

    def feed_forward(self, x: Residual, batch: ForwardBatch) -> Residual:
        update, x = self.mlp(x, self._mlp_norm, batch)
        return self._after_mlp.add_to(x, Residual(update))
