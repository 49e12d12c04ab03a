"""The layers that models are made of. Each knows its weights' names, its sharding and its kernels.

They are imported at first use, so that a model's file can be imported without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attention import Attention as Attention
    from .builder import Builder as Builder
    from .decoder_layer import DecoderLayer as DecoderLayer
    from .decoder_layer import FeedForward as FeedForward
    from .decoder_layer import PostNormLayer as PostNormLayer
    from .draft_heads import DraftHead as DraftHead
    from .draft_heads import MtpHead as MtpHead
    from .draft_heads import MtpNames as MtpNames
    from .embedding import Embedding as Embedding
    from .embedding import LMHead as LMHead
    from .gated_delta import GatedDeltaNet as GatedDeltaNet
    from .gemma4 import Gemma4Layer as Gemma4Layer
    from .gemma4 import PerLayerEmbedding as PerLayerEmbedding
    from .mlp import GatedMLP as GatedMLP
    from .moe import ClampedMoE as ClampedMoE
    from .moe import MoE as MoE
    from .moe import Router as Router
    from .moe import SharedExpertMoE as SharedExpertMoE
    from .norm import RMSNorm as RMSNorm
    from .ops import Residual as Residual

_MODULES = {
    "Attention": "attention",
    "Builder": "builder",
    "ClampedMoE": "moe",
    "DecoderLayer": "decoder_layer",
    "DraftHead": "draft_heads",
    "Embedding": "embedding",
    "FeedForward": "decoder_layer",
    "GatedDeltaNet": "gated_delta",
    "GatedMLP": "mlp",
    "Gemma4Layer": "gemma4",
    "LMHead": "embedding",
    "MoE": "moe",
    "MtpHead": "draft_heads",
    "MtpNames": "draft_heads",
    "PerLayerEmbedding": "gemma4",
    "PostNormLayer": "decoder_layer",
    "RMSNorm": "norm",
    "Residual": "ops",
    "Router": "moe",
    "SharedExpertMoE": "moe",
}

if not TYPE_CHECKING:  # or mypy would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(name)
        globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]
