"""Messages of grammar admission: front → scheduler → compiler → workers."""

from typing import Literal

import msgspec

from .control import Message
from .errors import Failure
from .options import Constraint
from .sequences import Answer, Call


class CompletionSource(msgspec.Struct, frozen=True):
    """What the ranks need to steer an output to its end. See grammar/completion/."""

    nodes: bytes  # the grammar over bytes, as msgpack
    prefill: bytes
    fewest_tokens: int  # of a whole output, with its EOS
    # No completion has more bytes than `reserve`, plus so many for each [ or { before it.
    reserve: int
    reserve_per_bracket: int


class GrammarSource(msgspec.Struct, frozen=True):
    """A constraint translated for one engine, so that every rank compiles the same thing."""

    engine: Literal["xgrammar", "llguidance"]
    text: str  # in whatever form that engine's adapter takes
    large: bool = False  # it may take seconds to compile
    prefill: str = ""  # as in `Constraint`
    unenforced: tuple[str, ...] = ()  # the pointers of what a lenient schema had to leave out
    skips_space: bool = False  # a leading space is allowed, and is never part of the text
    completion: CompletionSource | None = None  # for `Constraint.completes`


class CheckGrammar(Call, frozen=True):
    """For /grammar/compile: compile on every rank, and test each sample with a matcher."""

    constraint: Constraint
    samples: tuple[str, ...] = ()


class GrammarChecked(Answer, frozen=True, kw_only=True):
    engine: str
    cached: bool
    compile_seconds: float
    accepted: list[bool]


class ValidateText(Call, frozen=True):
    """Check a lenient constraint's finished text. The `Answer` has a failure if it is invalid.

    Beside tools, `text` is a JSON list of pairs: a tool's name and its call's arguments, or "" and
    the answer.
    """

    constraint: Constraint
    text: str


class TryGrammar(Message, frozen=True):
    """Asks a compiler process for a trial compile. It answers with one `CompilerResult`."""

    constraint: Constraint
    samples: tuple[str, ...] = ()
    reply_to: str = ""


class TryValidation(Message, frozen=True):
    """Asks a compiler process to validate a text. It answers with one `CompilerResult`."""

    constraint: Constraint
    text: str
    reply_to: str = ""


class CompilerResult(Message, frozen=True):
    compiler: str  # its inbox
    failure: Failure | None = None
    grammar_source: GrammarSource | None = None
    accepted: list[bool] = []
    size: int = 0  # roughly how many bytes the compiled grammar holds


class CompilerStarted(Message, frozen=True):
    """A compiler has begun its task."""

    compiler: str
    cpu_seconds: float  # that its process has used so far


class MeasureCompiler(Message, frozen=True):
    """Asks the supervisor about a compiler that is late, which can't answer while it compiles."""

    compiler: str
    reply_to: str


class CompilerUsage(Message, frozen=True):
    compiler: str
    cpu_seconds: float


class CompilerCrashed(Message, frozen=True):
    """From the supervisor, before its next directory: this compiler died by its own fault."""

    compiler: str


class ReplaceCompiler(Message, frozen=True):
    """Tells the supervisor to kill and restart a compiler."""

    address: str
    reason: str


class Compile(Message, frozen=True):
    """Tells a rank's admission thread to start compiling a grammar."""

    grammar_id: int
    grammar_source: GrammarSource


class Round(Message, frozen=True):
    """Tells a rank's admission thread to join the all-gather that decides on these grammars."""

    number: int
    grammar_ids: list[int]


class Verdicts(Message, frozen=True):
    """The results of consensus rounds, from the scheduler's admission thread to its main loop."""

    by_grammar: dict[int, int]  # `consensus.Status` values other than PENDING
    round_seconds: list[float] = []  # the duration of each round since the last `Verdicts`


class MaskFailed(Message, frozen=True):
    """From any rank to its scheduler: this sequence will get no further mask there."""

    sequence_id: int
    failure: Failure
    stuck: bool = False  # a mask has run for longer than the timeout
