"""The SDK's wire protocol.

It is public (docs/sdk.md): fields may be added, but never changed or removed. A DEALER socket sends
two JSON frames, a `Header` and a body, and gets each `Reply` as one JSON frame.
"""

from typing import Any, Literal

import msgspec

from .errors import Failure

MAX_BODY_BYTES = 32 * 2**20  # the limit for HTTP too
API_KEY_VARIABLE = "STRETTO_API_KEY"


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int  # chosen by the client, and unique among its open calls
    # generate, chat, abort, server_info, update_weights_from_disk, or cancel (with its target's id)
    # For trainers: pause, resume, sleep, wake_up, and those that docs/sdk.md lists for transfers.
    # For a model that pools: embed, classify, pool (whichever of those it does), score and rerank.
    method: str
    api_key: str = ""


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reply with neither an id nor an error only probes the connection."""

    id: int | None = None
    data: Any = None  # for generate and chat, a list of `Result`; or of `PoolingResult`
    more: bool = False  # further replies to this call follow
    error: Failure | None = None


class ToolCall(msgspec.Struct, frozen=True):
    index: int
    id: str | None  # in a stream, only a call's first piece has the id and the name
    name: str | None
    arguments: str  # JSON, or a piece of it


class VersionSpan(msgspec.Struct, frozen=True):
    """The weights of this version drew the output tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


class Logprob(msgspec.Struct, frozen=True):
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Triple = tuple[float | None, int, str | None]  # logprob, token id, text


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One choice of a reply or, in a stream, its latest delta."""

    request_id: str
    index: int  # prompt number * n + choice number
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "abort", "tool_calls"] | None
    stop_reason: str | int | None  # a stop string, a stop id or "budget"; None for the main EOS
    prompt_tokens: int
    cached_tokens: int
    weight_version: str | None = None  # None if it never ran
    weight_versions: list[VersionSpan] = []  # with `finish_reason`, for the whole output
    prompt_token_ids: list[int] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    observations: dict[str, list[Any]] = {}
    routed_experts: bytes | None = None  # with `return_routed_experts`: a file for `numpy.load`
    sampling_mask: list[list[int]] | None = None  # with `return_sampling_mask`: ids for each token

    # logprob_format "sglang"
    input_token_logprobs: list[Triple] | None = None
    input_top_logprobs: list[list[Triple] | None] | None = None
    input_token_ids_logprobs: list[list[Triple] | None] | None = None
    output_token_logprobs: list[Triple] | None = None
    output_top_logprobs: list[list[Triple] | None] | None = None
    output_token_ids_logprobs: list[list[Triple] | None] | None = None

    # logprob_format "vllm"
    logprobs: list[dict[int, Logprob]] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    cumulative_logprob: float | None = None


class PoolingResult(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The embedding, the classes or the score of one input."""

    index: int  # of the input, or of the document
    prompt_tokens: int
    cached_tokens: int
    weight_version: str | None = None
    embedding: list[float] | None = None
    probs: list[float] | None = None  # by label; logits with `use_activation=False`
    label: str | None = None  # the likeliest
    score: float | None = None
