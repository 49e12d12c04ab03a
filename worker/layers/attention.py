"""Grouped-query attention over the paged KV cache, with its projections."""

from typing import Literal

import torch

from ..forward_batch import QKV, ForwardBatch
from ..kv_cache import AttentionSpec, LayerCache
from ..loading.loader import DUMMY_BIAS, DummyValues
from ..models.rope_config import RopeConfig
from ..quantization.kv_scales import stored_kv_scales
from .builder import Axis, Builder
from .linear import Linear, RowParallelLinear
from .norm import AllHeadsNorm, RMSNorm
from .ops import HeadNorms, Residual


class Attention:
    """Its sizes and its sliding window are the config's, for the layer that `build` is in."""

    def __init__(
        self,
        build: Builder,
        rope: RopeConfig | None,
        *,
        bias: bool = False,
        output_bias: bool | None = None,  # by default, as `bias`
        qk_norm: Literal["each_head", "all_heads"] | None = None,  # RMS norms on queries and keys
        v_norm: bool = False,  # with "each_head": one on values too, without a weight
        scale: float | None = None,  # of the scores; by default 1 / sqrt(head_dim)
        soft_cap: float | None = None,  # of the scores
        sinks: bool = False,  # a learned score for each head, which has no value
        gated: bool = False,  # in q_proj, each head's queries are followed by gates for its output
        fused_as: str | None = None,  # the module that holds Q, K and V, if one does
        value_proj: str = "v_proj",
        kv_from: "Attention | None" = None,  # an earlier layer, whose keys and values it reads
        inputs: Axis | None = None,  # by default, the hidden size
    ) -> None:
        config, self._ops, layer = build.config, build.ops, build.layer_index
        dim = self._head_dim = config.head_size(layer)
        heads = build.shard(config.num_attention_heads)
        kv_heads = build.shard(config.num_kv_heads(layer))
        q, kv = heads.times(dim), kv_heads.times(dim)
        self._gated = gated
        outputs = [
            ("q_proj", q.times(1 + gated)),
            *([] if kv_from else [("k_proj", kv), (value_proj, kv)]),
        ]
        self._qkv = Linear(build, outputs, inputs or build.hidden, bias, fused_as)
        self._output = RowParallelLinear(
            build, "o_proj", q, bias if output_bias is None else output_bias
        )
        self._all_heads_norm = AllHeadsNorm(build, q, kv) if qk_norm == "all_heads" else None
        self._head_norms = None
        if qk_norm == "each_head":
            names = [
                (f"{part}_norm.weight", Axis.whole(dim)) for part in ("q" if kv_from else "qk")
            ]
            weight = build.weight(names, dummy=DummyValues(mean=1 - config.norm_offset))
            self._head_norms = HeadNorms(
                weight.view(-1, dim), config.rms_norm_eps, config.norm_offset, v_norm
            )
        self._sinks = build.weight([("sinks", heads)], dummy=DUMMY_BIAS) if sinks else None
        self._rotary = build.rotary(rope, dim) if rope else None

        window = config.window(layer)
        spec = AttentionSpec(
            len(heads.part),
            len(kv_heads.part),
            dim,
            scale or dim**-0.5,
            window if window and window < build.tables.max_len else None,
            soft_cap,
            sinks,
            shares_kv=kv_from is not None,
            bidirectional=build.has_images and config.is_bidirectional_in_images(layer),
        )
        self._cache: LayerCache = build.parts.kv_cache.add_layer(
            spec, kv_from._cache if kv_from else None
        )
        build.note_kernel_options(spec, rope)
        if self._cache.scales is not None and not kv_from:
            build.parts.weights.add_computed(stored_kv_scales(build.prefix, self._cache.scales))

    def cache_kv(self, x: Residual, norm: RMSNorm, batch: ForwardBatch) -> tuple[QKV, Residual]:
        """Project the norm of `x`, and write its keys and values to the cache."""
        qkv, x = self._qkv.after_norm(x, norm, batch)
        return self._cache_projected(qkv, batch), x

    def cache_kv_of_normed(self, normed: torch.Tensor, batch: ForwardBatch) -> QKV:
        return self._cache_projected(self._qkv(normed, batch), batch)

    def _cache_projected(self, qkv: torch.Tensor, batch: ForwardBatch) -> QKV:
        if self._all_heads_norm:
            self._all_heads_norm(qkv)
        cache, heads = self._cache, qkv.view(qkv.shape[0], -1, self._head_dim)
        rotations = batch.rotations[self._rotary] if self._rotary else None
        kv = cache.tensor[:, :, :0] if cache.spec.shares_kv else cache.tensor
        slots = batch.slots[cache.page_table]
        return self._ops.rope_and_cache(
            heads, self._head_norms, rotations, slots, kv, cache.scales, self._gated
        )

    def attend(self, qkv: QKV, batch: ForwardBatch) -> torch.Tensor:
        plan = batch.attention[self._cache.backend_index]
        out = plan.run(qkv, self._cache, self._sinks)
        if qkv.gates is not None:
            out = self._ops.gate_heads(out, qkv.gates)
        return self._output(out.flatten(1), batch)
