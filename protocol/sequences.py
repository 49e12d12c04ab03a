"""The messages on a sequence's path: front → scheduler → detokenizer → front."""

import itertools
from operator import attrgetter
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from .control import Message
from .errors import Failure
from .options import Beam, Constraint, LogprobOptions, Sampling, TextOptions
from .vision import ImageSpan, Pixels

# Routed experts travel beside the observers' values, under a name that no observer can have.
ROUTED_EXPERTS = "<routed experts>"
SAMPLING_MASK = "<sampling mask>"  # likewise


class Resumed(msgspec.Struct, frozen=True):
    """The output that a sequence had delivered before a process died. It isn't delivered again."""

    token_ids: np.ndarray  # int32
    cumulative_logprob: float = 0.0


class Sequence(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One choice for one prompt of a request."""

    id: int  # in [0, 2**63), never reused
    request_id: str  # as the client knows it
    request_number: int = 0  # unique on its front, and the same for all of a request's prompts
    front: int  # its `Peer.id`
    prompt_ids: np.ndarray  # int32, never empty
    images: tuple[ImageSpan, ...] = ()  # in the prompt, in order. Its front has their pixels.
    sampling: Sampling
    text: TextOptions = TextOptions()
    logprobs: LogprobOptions | None = None
    constraint: Constraint | None = None
    beam: Beam | None = None
    observers: tuple[str, ...] = ()
    priority: int = 0  # lowest first
    cache_salt: str = ""
    adapter: str = ""  # the name of its LoRA adapter
    adapter_serial: int = 0  # that adapter's, when the sequence was first submitted
    # Set only if a delta was delivered, and with it any prompt text and logprobs.
    resumed: Resumed | None = None
    repeats: int = 0  # within a message only: the parts that sharing.py has left out


class ReplyAddresses(msgspec.Struct, frozen=True):
    """The inboxes that answers go to. The scheduler's own directory may not have them yet."""

    front: str
    detokenizer: str


class Submit(Message, frozen=True):
    sequences: list[Sequence]  # without repeats: see sharing.py
    route: ReplyAddresses
    replayed: bool = False  # accepted before a crash, so a full queue doesn't refuse them
    continued: bool = False  # a further part of the front's last one: accepted only if that was


class Scheduled(Message, frozen=True):
    """Scheduler to front: these sequences are about to run."""

    sequence_ids: list[int]


class FetchImage(Message, frozen=True):
    """Scheduler to front. There is no answer if the requests with that image have ended."""

    reply_to: str
    digest: bytes


class ImagePixels(Message, frozen=True):
    front: int  # its `Peer.id`
    pixels: Pixels


class Drop(Message, frozen=True):
    """Stop generating these sequences: the client has gone, or a stop string was found.

    Each still gets its `Ending`. Ids that have already ended are ignored.
    """

    sequence_ids: list[int]


class AbortRequests(Message, frozen=True):
    """End every sequence whose request id starts with `prefix`, whichever front holds it."""

    prefix: str


class Call(Message, frozen=True):
    """A request from a front to another process, which sends back one `Answer`."""

    reply_to: str
    call_id: int


class FlushCaches(Call, frozen=True):
    prefixes: bool = True
    grammars: bool = False  # compiled, invalid and timed-out ones


class Ping(Call, frozen=True):
    """Answered with `Load`."""


class Answer(Message, frozen=True, kw_only=True):
    call_id: int
    failure: Failure | None = None


class Load(Answer, frozen=True, kw_only=True):
    running: int
    waiting: int
    waiting_grammar: int
    pages_in_use: int  # held by live sequences
    generated_tokens: int
    preemptions: int


class Logprobs(msgspec.Struct, frozen=True):
    """One record for each token, in arrays as wide as the most that any of them asked for.

    Entries that a token's sequence didn't ask for are undefined. Masked tokens have -inf.
    """

    chosen: np.ndarray  # float32 [tokens]
    ranks: np.ndarray  # int32 [tokens]: 1 + the number of strictly likelier tokens
    top_ids: np.ndarray  # int32 [tokens, k]: likeliest first, the lower id first among ties
    top: np.ndarray  # float32 [tokens, k]
    picked: np.ndarray  # float32 [tokens, p], in the order of `LogprobOptions.token_ids`

    def take(self, index: np.ndarray | slice) -> "Logprobs":
        return Logprobs(*(column[index] for column in msgspec.structs.astuple(self)))

    @staticmethod
    def join(parts: list["Logprobs"]) -> "Logprobs":
        """Concatenate parts of equal widths."""
        return Logprobs(
            *map(np.concatenate, zip(*map(msgspec.structs.astuple, parts), strict=True))
        )


class SamplerOutput(msgspec.Struct, frozen=True):
    """The tokens of one step, and what goes with each. A sequence's tokens are adjacent."""

    token_ids: np.ndarray  # int32 [tokens]
    logprobs: Logprobs | None = None
    # By observer: one value for each token, or None if the token's sequence didn't ask for it.
    observations: dict[str, list[Any]] = {}
    # bool [tokens]: the output before this token already satisfied its constraint, or has none.
    # None when no token is constrained.
    satisfied: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "SamplerOutput":
        return SamplerOutput(
            self.token_ids[index],
            None if self.logprobs is None else self.logprobs.take(index),
            {name: [values[i] for i in index] for name, values in self.observations.items()},
            None if self.satisfied is None else self.satisfied[index],
        )


class Opening(msgspec.Struct, frozen=True):
    """Introduces a sequence to the detokenizer, before any of its tokens."""

    sequence: Sequence  # within a message, without repeats: see sharing.py
    cached_tokens: int
    weight_version: str | None = None  # None if it never ran
    unenforced: tuple[str, ...] = ()  # as in its `GrammarSource`


class PromptScores(msgspec.Struct, frozen=True):
    """The next prompt logprobs of a sequence. All arrive in order, before its first output."""

    sequence_id: int
    logprobs: Logprobs


class Ending(msgspec.Struct, frozen=True):
    sequence_id: int
    reason: Literal["stop", "length", "abort", "error"]  # "stop": the last token is a stop id
    failure: Failure | None = None  # with "error"
    pooled: bytes = b""  # float32: the prompt's vector, from a model that pools


class VersionChange(msgspec.Struct, frozen=True, array_like=True):
    """The weights have changed under a sequence that kept its KV."""

    sequence_id: int
    start: int  # the index in the output of the first token that the new ones draw
    version: str


class Committed(Message, frozen=True):
    """A step's accepted tokens, from the scheduler to a detokenizer.

    Its fields are applied in this order. Every submitted sequence gets exactly one `Opening` and
    one `Ending`.
    """

    openings: list[Opening]
    prompt_scores: list[PromptScores]
    sequence_ids: np.ndarray  # int64 [tokens]
    drawn: SamplerOutput
    endings: list[Ending]
    scheduler: int = 0  # its `Peer.id`
    steered: list[int] = []  # sequence ids, as in `StepReport`
    version_changes: list[VersionChange] = []


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A run of a parsed reply that is all content, all thinking, or all of one call."""

    kind: Literal["text", "reasoning", "tool_call"]
    text: str  # for a call, more of its arguments' JSON
    index: int = 0  # of the call
    name: str | None = None  # in a call's first segment only
    tokens: tuple[int, int] | None = None  # of content, if asked for: a range of the output's


def join_segments(segments: list[Segment]) -> list[Segment]:
    """Merge the neighbours that continue each other."""
    if len(segments) < 2:
        return segments
    runs = (list(run) for _, run in itertools.groupby(segments, attrgetter("kind", "index")))
    return list(map(_joined, runs))


def _joined(run: list[Segment]) -> Segment:
    first, last = run[0].tokens, run[-1].tokens
    tokens = first and last and (first[0], last[1])
    return replace(run[0], text="".join([each.text for each in run]), tokens=tokens)


class Finish(msgspec.Struct, frozen=True):
    reason: Literal["stop", "length", "abort", "error"]
    matched: str | int | None = None  # the stop string or stop id, EOS included
    failure: Failure | None = None
    steered: bool = False  # with "stop": some delta was `steered`. The front sets this.


class Delta(msgspec.Struct, omit_defaults=True):
    """A sequence's new output. Deltas only ever append, so together they are the whole reply."""

    sequence_id: int
    token_ids: list[int] = []  # a final stop id included
    text: str = ""  # with a parser, what is neither thinking nor a tool call
    segments: list[Segment] = []  # `text`, thinking and calls in order; empty if there is only text
    reasoning_tokens: int = 0
    # Rendered columns, in parts. A part is some JSON values joined by commas, without brackets.
    #   completions  tokens, token_logprobs, top_logprobs, text_offset
    #   chat         content
    #   sglang       {input,output}_{token,top,token_ids}_logprobs
    #   vllm         logprobs
    #   vllm_prompt  prompt_logprobs
    #   vllm_tokens  content
    logprobs: dict[str, list[bytes]] = {}
    cumulative_logprob: float | None = None  # of all the output so far, in the vllm dialect
    observations: dict[str, list[Any]] = {}
    routed_experts: bytes = b""  # more of [positions, layers, top_k], in `RoutingSpec.dtype`
    pooled: bytes = b""  # in the last, as in its `Ending`
    sampling_masks: list[bytes] = []  # for each token; see sampling_masks.py
    cached_tokens: int | None = None  # in the first delta
    weight_version: str | None = None  # in the first, and in the first after a resumption
    version_changes: list[VersionChange] = []  # no later than the tokens that they concern
    unenforced: tuple[str, ...] = ()  # in the first, as in its `GrammarSource`
    steered: bool = False  # `complete_within_budget` has ruled out a token
    finish: Finish | None = None  # in the last
    # It has only logprobs: the first ones of the next delta, which has too many for one message.
    # They count as delivered only with that delta.
    ahead: bool = False

    def ordered(self) -> list[Segment]:
        """Return all the new text, thinking and calls, in the order that the model wrote them."""
        return join_segments(self.segments) or ([Segment("text", self.text)] if self.text else [])

    @property
    def reasoning(self) -> str:
        return "".join([each.text for each in self.segments if each.kind == "reasoning"])

    @property
    def tool_calls(self) -> list[Segment]:
        return join_segments([each for each in self.segments if each.kind == "tool_call"])


class Deltas(Message, frozen=True):
    deltas: list[Delta]
