"""Messages of grammar admission: front → scheduler → compiler → workers."""

from typing import Literal

import msgspec

from .control import Message
from .errors import Failure
from .options import Constraint
from .sequences import Answer, Call


class GrammarSource(msgspec.Struct, frozen=True):
    """A constraint translated for one engine, so that every rank compiles the same thing."""

    engine: Literal["xgrammar", "llguidance"]
    text: str  # in whatever form that engine's adapter takes
    exact: bool = True  # False only for a lenient constraint
    large: bool = False  # it may take seconds to compile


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


class TryGrammar(Message, frozen=True):
    """For a compiler, which answers this and `TryValidation` with one `CompilerResult`."""

    constraint: Constraint
    samples: tuple[str, ...] = ()
    reply_to: str = ""


class TryValidation(Message, frozen=True):
    constraint: Constraint
    text: str
    reply_to: str = ""


class CompilerResult(Message, frozen=True):
    compiler: str  # its inbox
    failure: Failure | None = None
    grammar_source: GrammarSource | None = None
    accepted: list[bool] = []
    size: int = 0  # roughly how many bytes the compiled grammar keeps


class ReplaceCompiler(Message, frozen=True):
    """To the supervisor: this one is past its deadline."""

    address: str


class Compile(Message, frozen=True):
    """For a rank's admission thread, as is `Round`."""

    grammar_id: int
    grammar_source: GrammarSource


class Round(Message, frozen=True):
    """Wakes a rank for the all-gather that decides on these grammars."""

    number: int
    grammar_ids: list[int]


class Verdicts(Message, frozen=True):
    """From the scheduler's consensus thread to its loop."""

    by_grammar: dict[int, int]  # `consensus.Status` values other than PENDING
    round_seconds: list[float] = []  # of the rounds since the last verdicts
