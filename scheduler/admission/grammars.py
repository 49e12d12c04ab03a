"""The grammar cache: the grammars that the ranks hold or are compiling, and who waits for them."""

import functools
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ...protocol.consensus import Status
from ...protocol.errors import Failure, Fault
from ...protocol.grammars import Compile, CompilerResult, TryGrammar, Verdicts
from ...protocol.metrics import Meter
from ...protocol.options import Constraint
from ...protocol.recoveries import recovered
from ...protocol.settings import EngineConfig
from .compilers import CompileError, CompilerPool, Task
from .negative_cache import NegativeCache

UNUSED_CAPACITY = 512  # the most compiled grammars that are kept while no sequence uses them
UNUSED_BYTES = 2 << 30  # the most memory that those may hold on each rank
# The ranks count as hung after this many times a grammar's trial compile, beyond the timeouts.
_RANK_SLOWDOWN = 4


@dataclass(eq=False)
class GrammarEntry:
    id: int  # never reused
    key: bytes
    kind: str
    engine: str = "none"
    size: int = 0
    unenforced: tuple[str, ...] = ()
    skips_space: bool = False
    fewest_tokens: int = 0  # of an output, if it is to be completed within its budget
    ready: bool = False
    compile_started: float = 0.0
    compile_seconds: float = 0.0
    claims: dict["Claim", None] = field(default_factory=dict)  # in order of arrival


@dataclass(eq=False)
class Claim:
    """A reference to a grammar, which protects it from eviction.

    `resolve` is called once, with the grammar or its failure, unless the claim is released first.
    """

    resolve: Callable[[GrammarEntry | Failure], None]
    owed: bool = False  # see `Task.owed`
    grammar: GrammarEntry | None = None


def failure_of(outcome: CompilerResult | CompileError, timeout: float) -> Failure | None:
    if isinstance(outcome, CompilerResult):
        return outcome.failure
    return {
        "no compiler": Failure(503, f"no grammar compiler came free within {timeout:g} s"),
        "timeout": Failure(400, f"the check did not finish within {timeout:g} s"),
        "crash": Failure(400, "the grammar crashes its compiler, or needs too much memory"),
        "lost": Failure(503, "the grammar's compiler was killed or froze, three times"),
    }[outcome]


@functools.lru_cache(1)  # a request's choices come one after another, with the same object
def _key_of(constraint: Constraint) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(constraint)).digest()


class GrammarCache:
    def __init__(
        self,
        settings: EngineConfig,
        compilers: CompilerPool,
        propose: Callable[[Compile, float], None],
        evict: Callable[[int], None],
        meter: Meter,
        clock: Callable[[], float],
    ) -> None:
        self._timeout = settings.grammar_compile_timeout
        self._hang_timeout = self._timeout + settings.watchdog_timeout
        self._compilers = compilers
        self._propose = propose
        self._evict = evict
        self._meter = meter
        self._clock = clock
        self._ids = itertools.count()
        self._by_key: dict[bytes, GrammarEntry] = {}
        self._undecided: dict[int, GrammarEntry] = {}  # compiling on the ranks, by id
        self._unused: OrderedDict[GrammarEntry, None] = OrderedDict()
        self._unused_bytes = 0
        self._negative_cache = NegativeCache(self._timeout, settings.grammar_compile_max_retries)

    @property
    def busy(self) -> bool:
        """Whether any grammar is being compiled."""
        return bool(self._undecided) or self._compilers.busy

    def claim(self, constraint: Constraint, claim: Claim) -> None:
        """Start a compile if needed.

        The claim resolves at once if the outcome is already cached.
        """
        self._meter.add("grammar_requests_total")
        key = _key_of(constraint)
        if failure := self._negative_cache.get(key, self._clock()):
            claim.resolve(failure)
            return
        if (grammar := self._by_key.get(key)) is None:
            grammar = self._by_key[key] = GrammarEntry(next(self._ids), key, constraint.kind)
            claims = grammar.claims
            task = Task(
                TryGrammar(constraint),
                functools.partial(self._on_trial_compile, grammar),
                wanted=lambda: bool(claims),
                owed=lambda: any(each.owed for each in claims),
            )
            self._compilers.submit(task)
        claim.grammar = grammar
        grammar.claims[claim] = None
        self._mark_in_use(grammar)
        if grammar.ready:
            self._meter.add("grammar_cache_hits_total")
            claim.resolve(grammar)

    def release(self, claim: Claim) -> None:
        """Drop a claim. A compile continues without any, since the client may well retry."""
        grammar, claim.grammar = claim.grammar, None
        if grammar is not None:
            del grammar.claims[claim]
            self._mark_evictable_if_unused(grammar)

    def decide(self, verdicts: Verdicts) -> None:
        for seconds in verdicts.round_seconds:
            self._meter.observe("consensus_round_seconds", seconds)
        for grammar_id, verdict in verdicts.by_grammar.items():
            grammar = self._undecided.pop(grammar_id)
            if verdict == Status.READY:
                self._admit(grammar)
            elif verdict == Status.EXPIRED:
                raise Fault("a worker hangs in a grammar that passed its trial compile")
            else:  # it passed its trial compile, so this failure is not cached
                self._fail(grammar, "error", Failure(500, "a worker failed to compile the grammar"))

    def note_stuck_mask(self, grammar: GrammarEntry) -> None:
        """Count it as a timeout, once for all the sequences that run into it together."""
        if not self._negative_cache.get(grammar.key, now := self._clock()):
            recovered("stuck_mask", "A mask does not end, so its grammar is refused")
            self._negative_cache.add_timeout(grammar.key, now, "allow a single token")

    def flush(self) -> None:
        """Forget all cached failures, and every grammar that no sequence is using."""
        self._negative_cache.flush()
        self._trim(0)

    def _on_trial_compile(
        self, grammar: GrammarEntry, task: Task, outcome: CompilerResult | CompileError
    ) -> None:
        if outcome == "timeout":
            failure = self._negative_cache.add_timeout(grammar.key, self._clock(), "compile")
            self._fail(grammar, "timeout", failure)
        elif isinstance(outcome, CompilerResult) and outcome.grammar_source:
            grammar.engine, grammar.size = outcome.grammar_source.engine, outcome.size
            grammar.unenforced = outcome.grammar_source.unenforced
            grammar.skips_space = outcome.grammar_source.skips_space
            if completion := outcome.grammar_source.completion:
                grammar.fewest_tokens = completion.fewest_tokens
                grammar.size += len(completion.nodes)
            grammar.compile_started = task.since
            self._undecided[grammar.id] = grammar
            allowance = self._hang_timeout + _RANK_SLOWDOWN * (self._clock() - task.since)
            self._propose(Compile(grammar.id, outcome.grammar_source), allowance)
        else:
            refusal = failure_of(outcome, self._timeout)
            assert refusal
            if refusal.status < 500:
                self._negative_cache.add_invalid(grammar.key, refusal)
            self._fail(grammar, "invalid" if refusal.status < 500 else "busy", refusal)

    def _admit(self, grammar: GrammarEntry) -> None:
        grammar.ready = True
        grammar.compile_seconds = self._clock() - grammar.compile_started
        self._meter.add("grammar_compiles_total", 1, grammar.engine, "ready")
        self._meter.observe(
            "grammar_compile_seconds", grammar.compile_seconds, grammar.engine, grammar.kind
        )
        self._negative_cache.forget(grammar.key)
        self._mark_evictable_if_unused(grammar)
        for claim in list(grammar.claims):
            claim.resolve(grammar)

    def _fail(self, grammar: GrammarEntry, outcome: str, failure: Failure) -> None:
        self._meter.add("grammar_compiles_total", 1, grammar.engine, outcome)
        del self._by_key[grammar.key]
        for claim in list(grammar.claims):
            self.release(claim)
            claim.resolve(failure)

    def _mark_evictable_if_unused(self, grammar: GrammarEntry) -> None:
        if grammar.ready and not grammar.claims:
            self._unused[grammar] = None
            self._unused_bytes += grammar.size
            self._trim(UNUSED_CAPACITY)

    def _mark_in_use(self, grammar: GrammarEntry) -> None:
        if grammar in self._unused:
            del self._unused[grammar]
            self._unused_bytes -= grammar.size

    def _trim(self, capacity: int) -> None:
        while len(self._unused) > capacity or self._unused_bytes > UNUSED_BYTES:
            grammar = next(iter(self._unused))
            self._mark_in_use(grammar)
            del self._by_key[grammar.key]
            self._evict(grammar.id)
