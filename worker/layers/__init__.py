"""The layers that models are made of. Each knows its weights' names, its sharding and its kernels.

They are imported at first use, so that a model's file can be imported without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attention import Attention as Attention
    from .builder import Builder as Builder
    from .decoder_layer import DecoderLayer as DecoderLayer
    from .embedding import Embedding as Embedding
    from .embedding import LMHead as LMHead
    from .mlp import GatedMLP as GatedMLP
    from .norm import RMSNorm as RMSNorm
    from .ops import Residual as Residual

_MODULES = {
    "Attention": "attention",
    "Builder": "builder",
    "DecoderLayer": "decoder_layer",
    "Embedding": "embedding",
    "GatedMLP": "mlp",
    "LMHead": "embedding",
    "RMSNorm": "norm",
    "Residual": "ops",
}

if not TYPE_CHECKING:  # or mypy would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(name)
        globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]
