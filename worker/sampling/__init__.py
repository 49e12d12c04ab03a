"""Sampling: one `Sampler`, with interchangeable providers. The names exported here are public."""

from .provider import NO_LEGAL_TOKEN, NOT_FINITE, Batch, Provider, Scores
from .registry import register_backend
from .tables import Needs, Tables
from .torch_provider import TorchProvider

__all__ = [
    "NOT_FINITE",
    "NO_LEGAL_TOKEN",
    "Batch",
    "Needs",
    "Provider",
    "Scores",
    "Tables",
    "TorchProvider",
    "register_backend",
]
