"""OpenAI's /v1/completions, with vLLM's extensions."""

from aiohttp import web

from ....protocol.sequences import Delta
from ..bodies import BodyReader, RawBody
from ..engine.generation import Choice
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import FieldNames, GenerationRequest
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from ..transport.validation import generation_options
from .fields import Count, split_prompts
from .openai_common import (
    Json,
    OpenAIReply,
    OpenAIRequest,
    ReplyOptions,
    check_stream_options,
    logprob_request,
    reply_options,
    shared_request,
)
from .replies import logprob_column

DEFAULT_MAX_TOKENS = 16

_FIELD_NAMES = FieldNames(top_logprobs="logprobs")
_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@generation_options
class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True


async def completions(call: HttpCall) -> web.StreamResponse:
    return await answer(call, *await call.read(_read))


async def answer(
    call: HttpCall, prepared: PreparedRequest, options: ReplyOptions
) -> web.StreamResponse:
    with await call.service.start(prepared) as generation:
        return await _CompletionReply(call.service, options, generation).send(call)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[PreparedRequest, ReplyOptions]:
    return prepare(validation.read(raw, CompletionRequest), raw.request_id, preparer)


def prepare(
    body: CompletionRequest, request_id: str, preparer: RequestPreparer
) -> tuple[PreparedRequest, ReplyOptions]:
    check_stream_options(body)
    preparer.check_model(body.model)
    return preparer.prepare([to_request(body, request_id)]), reply_options(body)


def to_request(body: CompletionRequest, request_id: str) -> GenerationRequest:
    logprobs = logprob_request(body, "completions", body.logprobs, body.echo)
    prompts = split_prompts(body.prompt, "prompt")
    request = shared_request(body, request_id, prompts, logprobs, _FIELD_NAMES)
    request.add_special_tokens = body.add_special_tokens
    request.default_max_tokens = DEFAULT_MAX_TOKENS
    request.echo = body.echo
    return request


class _CompletionReply(OpenAIReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        return {"choices": (self._choice(choice, delta, True) for choice, delta in results)}

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        return [{"choices": [self._choice(choice, delta, first)]}]

    def _choice(self, choice: Choice, delta: Delta, first: bool) -> Json:
        content: Json = {"text": delta.text, "logprobs": None}
        if "completions" in choice.sequence.text.dialects:
            content["logprobs"] = {name: logprob_column(delta, name) for name in _LOGPROB_COLUMNS}
        if first or delta.logprobs:
            content |= self.prompt_fields(choice, delta, first)
        return self.entry(choice, delta, content)


ROUTES = [Route("POST", "/v1/completions", completions, "Continue prompts", CompletionRequest)]
