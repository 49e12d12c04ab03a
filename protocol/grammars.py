"""Messages of grammar admission: front → scheduler → compiler → workers."""

from typing import Literal

import msgspec

from .options import Constraint
from .sequences import Answer, Call


class Recipe(msgspec.Struct, frozen=True):
    """A constraint translated for one engine, so that every rank compiles the same thing."""

    engine: Literal["xgrammar", "llguidance"]
    source: str  # in whatever form that engine's adapter takes
    exact: bool = True  # False only for a lenient constraint


class CheckGrammar(Call, frozen=True):
    """Compile on every rank, and feed each sample to a real matcher."""

    constraint: Constraint
    samples: tuple[str, ...] = ()


class GrammarChecked(Answer, frozen=True, kw_only=True):
    engine: str
    cached: bool
    compile_seconds: float
    accepted: list[bool]


class ValidateText(Call, frozen=True):
    """Check a lenient constraint's finished text. The `Answer` has a failure if it is invalid."""

    constraint: Constraint
    text: str
