"""Sampling: one facade, several providers. The names exported here are public."""

from .provider import NO_LEGAL_TOKEN, NOT_FINITE, Batch, Provider, Scores
from .registry import register_backend
from .tables import Needs, Tables

__all__ = [
    "NOT_FINITE",
    "NO_LEGAL_TOKEN",
    "Batch",
    "Needs",
    "Provider",
    "Scores",
    "Tables",
    "register_backend",
]
