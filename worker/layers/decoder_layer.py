"""The usual pre-norm block: attention, then an MLP."""

from ..forward_batch import QKV, ForwardBatch
from .attention import Attention
from .builder import Builder
from .mlp import GatedMLP
from .norm import RMSNorm
from .ops import Residual


class DecoderLayer:
    """Runs in two halves, since most tokens of a prompt need only the last layer's first."""

    def __init__(
        self, build: Builder, attention: Attention, mlp: GatedMLP, residual_scale: float = 1.0
    ) -> None:
        self.attention, self.mlp = attention, mlp
        self._residual_scale = residual_scale  # of each sublayer's output
        self._attention_norm = RMSNorm(build.at("input_layernorm"))
        self._mlp_norm = RMSNorm(build.at("post_attention_layernorm"))

    def cache_kv(self, x: Residual, batch: ForwardBatch) -> tuple[QKV, Residual]:
        return self.attention.cache_kv(x, self._attention_norm, batch)

    def finish(self, qkv: QKV, x: Residual, batch: ForwardBatch) -> Residual:
        x = x.add(self.attention.attend(qkv, batch), self._residual_scale)
        update, x = self.mlp(x, self._mlp_norm)
        return x.add(update, self._residual_scale)
