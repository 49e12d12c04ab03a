"""vLLM's /inference/v1/generate, which takes and returns token ids. RL trainers use it."""

from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from ....protocol.errors import RequestError
from ....protocol.options import LogprobsModeName
from ....protocol.sequences import Delta
from ..bodies import BodyReader, RawBody
from ..engine.generation import Choice, Generation
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import FieldNames, GenerationRequest, RoutedExpertsRequest
from ..service import Service
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from ..transport.validation import RequestId, refuses_generation_options
from .constraints import constraint_of
from .fields import (
    Count,
    LogprobTokenIds,
    Observers,
    Priority,
    Salt,
    SamplingFields,
    sampling_options,
)
from .openai_common import (
    Json,
    OpenAIReply,
    OpenAIRequest,
    ReplyOptions,
    StreamOptions,
    check_stream_options,
    logprob_request,
    reply_options,
)
from .replies import logprob_column

_FIELD_NAMES = FieldNames(
    input="token_ids", top_logprobs="logprobs", routed_experts_start="routed_experts_prompt_start"
)


@refuses_generation_options
class VllmSamplingParams(SamplingFields, kw_only=True):
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    logprob_token_ids: LogprobTokenIds = []
    logprobs_mode: LogprobsModeName | None = None
    routed_experts_prompt_start: Count = 0
    return_sampling_mask: bool = False
    # Within vLLM, these shape the engine's Python objects. No value of them changes the reply.
    detokenize: bool = True
    flat_logprobs: bool = False
    output_kind: Literal[0, 1, 2] = 0


@refuses_generation_options
class TokensRequest(Struct, kw_only=True):
    token_ids: list[int]
    sampling_params: VllmSamplingParams = msgspec.field(default_factory=VllmSamplingParams)
    model: str | None = None
    request_id: RequestId | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    observers: Observers = []
    # These are refused unless they are empty.
    features: dict[str, Any] = {}
    kv_transfer_params: dict[str, Any] = {}
    ec_transfer_params: dict[str, Any] = {}


async def generate_tokens(call: HttpCall) -> web.StreamResponse:
    prepared, options = await call.read(_read)
    with await call.service.start(prepared) as generation:
        return await _TokensReply(call.service, options, generation).send(call)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[PreparedRequest, ReplyOptions]:
    body = validation.read(raw, TokensRequest)
    for field in ("features", "kv_transfer_params", "ec_transfer_params"):
        if getattr(body, field):
            raise RequestError(f"`{field}` is not supported.", field)
    params = body.sampling_params
    as_on_v1 = OpenAIRequest(  # the fields that mean the same there
        stream=body.stream,
        stream_options=body.stream_options,
        return_token_ids=True,
        logprobs_mode=params.logprobs_mode,
        prompt_logprobs=params.prompt_logprobs,
        logprob_token_ids=params.logprob_token_ids,
    )
    check_stream_options(as_on_v1)
    preparer.check_model(body.model)
    sampling = sampling_options(params, params.max_tokens)
    # As in vLLM. A trainer would not know that the model's own top_k had filtered its rollouts.
    sampling.model_defaults = False
    request = GenerationRequest(
        request_id=raw.request_id,
        model=body.model,
        input=[body.token_ids],
        field_names=_FIELD_NAMES,
        sampling=sampling,
        constraint=constraint_of(params),
        stream=body.stream,
        logprobs=logprob_request(as_on_v1, "vllm_tokens", params.logprobs),
        observers=body.observers,
        routed_experts=RoutedExpertsRequest(params.routed_experts_prompt_start, required=False),
        sampling_mask_field="return_sampling_mask" if params.return_sampling_mask else "",
        sampling_mask_if_filtered=preparer.settings.return_sampling_mask,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
    return preparer.prepare([request]), reply_options(as_on_v1)


class _TokensReply(OpenAIReply):
    id_prefix = whole_object = chunk_object = ""

    def __init__(self, service: Service, options: ReplyOptions, generation: Generation) -> None:
        super().__init__(service, options, generation)
        self.head["request_id"] = self.head.pop("id")
        del self.head["object"]

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        choices = (self._choice(choice, delta) for choice, delta in results)
        return {"choices": choices, "prompt_logprobs": _prompt_logprobs(results[0][1])}

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        chunk: Json = {"choices": [self._choice(choice, delta)]}
        if choice.index == 0 and (scores := _prompt_logprobs(delta)):
            chunk["prompt_logprobs"] = scores
        return [chunk]

    def _choice(self, choice: Choice, delta: Delta) -> Json:
        wanted = "vllm_tokens" in choice.sequence.text.dialects
        logprobs = {"content": logprob_column(delta, "content")} if wanted else None
        content: Json = {"logprobs": logprobs, "routed_experts": None, "sampling_mask": None}
        if delta.finish:
            content["weight_versions"] = choice.weight_versions
        return self.entry(choice, delta, content)


def _prompt_logprobs(delta: Delta) -> Any:
    return logprob_column(delta, "prompt_logprobs") if "prompt_logprobs" in delta.logprobs else None


ROUTES = [
    Route("POST", "/inference/v1/generate", generate_tokens, "Continue token ids", TokensRequest)
]
