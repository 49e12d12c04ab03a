"""What /v1/completions and /v1/chat/completions share, in their requests and their replies."""

import time
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.options import LogprobDialect, LogprobOptions, LogprobsModeName, TextOptions
from ....protocol.sequences import Delta
from ..engine.generation import Choice, Generation
from ..request import (
    Conversation,
    FieldNames,
    GenerationRequest,
    LogprobRequest,
    Prompt,
    RoutedExpertsRequest,
)
from ..service import Service
from ..transport.http_server import HttpCall, sse_events
from ..transport.validation import RequestId
from . import routed_experts, sampling_masks
from .constraints import constraint_of
from .fields import (
    Count,
    LogprobTokenIds,
    LoraPath,
    Observers,
    Priority,
    Salt,
    SamplingFields,
    sampling_options,
)
from .replies import logprob_column, stop_reason

Json = dict[str, Any]


class StreamOptions(Struct, kw_only=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SamplingFields, kw_only=True):
    model: str | None = None
    lora_path: LoraPath = None
    request_id: RequestId | None = None
    rid: RequestId | None = None  # SGLang's name for the same
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Count | None = None  # overrides `max_tokens`
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Priority = 0
    cache_salt: Salt = ""
    observers: Observers = []
    logprobs_mode: LogprobsModeName | None = None
    prompt_logprobs: Count | None = None
    logprob_token_ids: LogprobTokenIds = []
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-16, le=16)] = 1.0
    return_routed_experts: bool | None = None
    routed_experts_start_len: Count = 0
    return_sampling_mask: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ReplyOptions(Struct):
    """What the reply needs to know of the body."""

    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool
    include_reasoning: bool
    echoed: str = ""  # chat only: the text that each choice's content starts with


def reply_options(body: OpenAIRequest, include_reasoning: bool = False) -> ReplyOptions:
    stream_options = body.stream_options or StreamOptions()
    return ReplyOptions(body.stream, stream_options, body.return_token_ids, include_reasoning)


def check_stream_options(body: OpenAIRequest) -> None:
    if body.stream_options not in (None, StreamOptions()) and not body.stream:
        raise RequestError("`stream_options` needs `stream` to be true.", "stream_options")


def shared_request(
    body: OpenAIRequest,
    request_id: str,
    input: list[Prompt] | Conversation,
    logprobs: LogprobRequest,
    names: FieldNames,
) -> GenerationRequest:
    """Translate the fields that both routes have."""
    max_tokens = body.max_tokens
    if body.max_completion_tokens is not None:
        max_tokens = body.max_completion_tokens
        names = replace(names, max_tokens="max_completion_tokens")
    if body.length_penalty != 1 and not body.use_beam_search:
        raise RequestError("`length_penalty` needs `use_beam_search`.", "length_penalty")
    if body.use_beam_search and 0 in (body.max_tokens, body.max_completion_tokens):
        raise RequestError("A beam search needs `max_tokens` of at least 1.", "max_tokens")
    routed = routed_experts.asked_for(body.return_routed_experts, body.routed_experts_start_len)
    if body.return_routed_experts is None and not body.stream:  # vLLM's clients send no field
        routed = RoutedExpertsRequest(required=False)
    return GenerationRequest(
        request_id=request_id,
        model=body.model,
        lora_path=body.lora_path,
        input=input,
        field_names=names,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        sampling=sampling_options(body, max_tokens),
        constraint=constraint_of(body),
        use_beam_search=body.use_beam_search,
        length_penalty=body.length_penalty,
        stream=body.stream,
        logprobs=logprobs,
        observers=body.observers,
        routed_experts=routed,
        sampling_mask_field="return_sampling_mask" if body.return_sampling_mask else "",
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def logprob_request(
    body: OpenAIRequest,
    dialect: LogprobDialect,
    top: int | None,
    echo: bool = False,
) -> LogprobRequest:
    """Translate the logprob fields.

    `top` is the number of alternatives for each output token, or None for no output logprobs.
    With `echo`, the prompt's tokens get the same logprobs as the output's.
    """
    if top is None and body.logprob_token_ids:
        top = 0
    prompt_top = body.prompt_logprobs
    dialects: list[Any] = [] if top is None else [dialect]
    if prompt_top is not None:
        dialects.append("vllm_prompt")
    if not dialects:
        return LogprobRequest(mode=body.logprobs_mode)
    echo_top = top if echo else None
    options = LogprobOptions(
        top=top,
        prompt_start=None if echo_top is None and prompt_top is None else 1,
        prompt_top=max(echo_top or 0, prompt_top or 0),
        token_ids=tuple(body.logprob_token_ids),
    )
    rendering = TextOptions(
        dialects=tuple(dialects),
        shown_top=echo_top or 0,
        shown_prompt_top=prompt_top,
        tokens_as_ids=body.return_tokens_as_token_ids,
    )
    return LogprobRequest(options, rendering, body.logprobs_mode)


class OpenAIReply:
    """Writes a generation as one JSON object, or as a stream of chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, options: ReplyOptions, generation: Generation) -> None:
        self.service = service
        self.options = options
        self.generation = generation
        self.with_token_ids = options.return_token_ids or service.settings.skip_tokenizer_init
        usage = options.stream_options
        self.usage_in_every_chunk = usage.include_usage and usage.continuous_usage_stats
        self.head: Json = {
            "id": self.id_prefix + generation.request_id,
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name_of(generation),
        }

    async def send(self, call: HttpCall) -> web.StreamResponse:
        call.unenforced = self.generation.unenforced
        if self.options.stream:
            return await call.stream(self._events())
        whole = self.whole(await self.generation.results())
        tail = {"usage": self.usage(), "weight_version": self.generation.weight_version}
        return await call.send_json(self.head | whole | tail)

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        """Return the route's own fields of an unstreamed reply."""
        raise NotImplementedError

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        """Return the chunks for one delta. `first` says that it is its choice's first."""
        raise NotImplementedError

    def usage(self) -> Json:
        generation = self.generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }

    def entry(self, choice: Choice, delta: Delta, content: Json) -> Json:
        """Return an item of `choices`: the route's `content`, and the fields that both have."""
        entry = {"index": choice.index, **content, "finish_reason": None}
        if delta.finish:
            entry["finish_reason"] = choice.finish_reason(delta)
            entry["stop_reason"] = stop_reason(delta, self.service.model)
            if self.generation.mixes_versions:
                entry["weight_versions"] = choice.weight_versions
            if choice.returns_routed_experts:
                entry["routed_experts"] = routed_experts.as_npy(choice, self.service.routing)
        entry["token_ids"] = delta.token_ids if self.with_token_ids else None
        if choice.sequence.sampling.returns_mask:
            entry["sampling_mask"] = sampling_masks.as_lists(delta)
        if choice.sequence.observers:
            entry["observations"] = choice.observations(delta)
        return entry

    def prompt_fields(self, choice: Choice, delta: Delta, first: bool) -> Json:
        """As in vLLM, what wasn't asked for is null, since clients read it as an attribute."""
        fields: Json = {"prompt_token_ids": None, "prompt_logprobs": None} if first else {}
        if first and self.options.return_token_ids:
            fields["prompt_token_ids"] = choice.sequence.prompt_ids
        if "prompt_logprobs" in delta.logprobs:
            fields["prompt_logprobs"] = logprob_column(delta, "prompt_logprobs")
        return fields

    async def _events(self) -> AsyncIterator[Iterable[bytes]]:
        generation, head = self.generation, self.head
        started: set[Choice] = set()
        async for updates in generation.updates():
            tail = {"usage": self.usage()} if self.usage_in_every_chunk else {}
            head["weight_version"] = generation.weight_version
            events = []
            for choice, delta in updates:
                for chunk in self.chunks(choice, delta, choice not in started):
                    events.append({**head, **tail, **chunk})
                started.add(choice)
            done = not generation.running and not generation.failure
            if done and self.options.stream_options.include_usage:
                events.append(head | {"choices": [], "usage": self.usage()})
            yield sse_events(events, done)
