"""Grouped-query attention over the paged KV cache, with its projections."""

import torch

from ..forward_batch import QKV, ForwardBatch
from ..kv_cache import AttentionSpec
from ..loading.loader import DummyValues
from ..models.rope_config import RopeConfig
from .builder import Axis, Builder
from .linear import Linear, RowParallelLinear
from .norm import RMSNorm
from .ops import NormWeights, Residual


class Attention:
    def __init__(
        self,
        build: Builder,
        rope: RopeConfig | None,
        *,
        bias: bool = False,
        output_bias: bool | None = None,  # by default, as `bias`
        qk_norm: bool = False,  # an RMS norm on each head's queries and keys
        scale: float | None = None,  # of the scores; by default 1 / sqrt(head_dim)
        fused_as: str | None = None,  # the module that holds Q, K and V, if one does
    ) -> None:
        config, self._ops = build.config, build.ops
        dim = self._head_dim = config.head_size
        q, kv = build.shard(config.num_attention_heads, dim), build.shard(config.num_kv_heads, dim)
        outputs = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self._qkv = Linear(build, outputs, build.hidden, bias, fused_as)
        self._output = RowParallelLinear(
            build, "o_proj", q, bias if output_bias is None else output_bias
        )
        self._qk_norm = None
        if qk_norm:
            names = dict.fromkeys(["q_norm.weight", "k_norm.weight"], Axis.whole(dim))
            weight = build.weight(names, dummy=DummyValues(mean=1.0)).view(2, dim)
            self._qk_norm = NormWeights(weight, config.rms_norm_eps)
        self._rotary = build.rotary(rope, dim) if rope else None
        spec = AttentionSpec(len(q.part) // dim, len(kv.part) // dim, dim, scale or dim**-0.5)
        self._cache = build.parts.kv_cache.add_layer(spec)
        build.note_kernel_options(spec, rope)

    def cache_kv(self, x: Residual, norm: RMSNorm, batch: ForwardBatch) -> tuple[QKV, Residual]:
        """Project the norm of `x`, and write its keys and values to the cache."""
        qkv, x = self._qkv.after_norm(x, norm)
        rotations = batch.rotations[self._rotary] if self._rotary else None
        heads = qkv.view(len(qkv), -1, self._head_dim)
        kv = self._cache.tensor
        return self._ops.rope_and_cache(heads, self._qk_norm, rotations, batch.slots, kv), x

    def attend(self, qkv: QKV, batch: ForwardBatch) -> torch.Tensor:
        plan = batch.attention[self._cache.backend_index]
        return self._output(plan.run(qkv, self._cache.tensor).flatten(1))
