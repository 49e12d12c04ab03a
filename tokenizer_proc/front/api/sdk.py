"""The SDK's methods, served over ZeroMQ. `protocol/sdk.py` defines the wire format.

`generate` and `chat` take the bodies of /v1/completions and /v1/chat/completions. They also take
the logprob fields of /generate, and always return logprobs in that route's shapes.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.sdk import PoolingResult
from ....protocol.sequences import Delta
from ..bodies import BodyReader, RawBody, Value
from ..engine.generation import Choice, Generation
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import GenerationRequest
from ..service import Service
from ..transport import json_body, validation
from ..transport.validation import RequestId
from ..transport.zmq_server import ZmqCall
from . import (
    admin,
    embeddings,
    openai_chat,
    openai_completions,
    pauses,
    pooling,
    routed_experts,
    sampling_masks,
    scores,
    sglang,
    transfer_bodies,
    transfers,
)
from .images import ImageData, from_image_data
from .openai_chat import ChatRequest, chat_reply_options
from .openai_common import ReplyOptions, reply_options
from .openai_completions import CompletionRequest
from .replies import stop_reason, tool_call_id
from .sglang import SglangLogprobFields


class _AbortBody(msgspec.Struct):
    request_id: RequestId


class _ImageFields(msgspec.Struct):
    image_data: ImageData | list[ImageData] | None = None


class _GenerationBody(NamedTuple):
    openai: CompletionRequest | ChatRequest
    logprobs: SglangLogprobFields


_Read = tuple[PreparedRequest, ReplyOptions]

# The methods for trainers, each with its reader and what it does with the body.
_TRAINER_METHODS: dict[str, tuple[BodyReader[Any], Callable[[Service, Any], Awaitable[Any]]]] = {
    "pause": (pauses.read_pause, pauses.pause),
    "resume": (pauses.read_tags, lambda service, _: pauses.resume(service)),
    "sleep": (pauses.read_sleep, pauses.sleep),
    "wake_up": (pauses.read_tags, pauses.wake_up),
    "init_weights_update_group": (transfer_bodies.read_init_group, transfers.init_group),
    "start_weight_update": (transfer_bodies.read_start, transfers.start_update),
    "update_weights_from_distributed": (transfer_bodies.read_distributed_update, transfers.receive),
    "finish_weight_update": (transfer_bodies.read_finish, transfers.finish_update),
    "destroy_weights_update_group": (transfer_bodies.read_destroy_group, transfers.destroy_group),
}


class SdkApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._generations: set[Generation] = set()  # only the SDK's, for `abort` to search
        self._starting: dict[ZmqCall, bool] = {}  # those still being read, and whether aborted

    async def handle(self, call: ZmqCall) -> None:
        match call.method:
            case "generate":
                await self._generate(call, _read_generate)
            case "chat":
                await self._generate(call, _read_chat)
            case "embed":
                await self._vectors(call, _read_embed)
            case "classify":
                await self._vectors(call, _read_classify)
            case "pool":  # whichever the model does
                spec = self._service.model.pooling
                classifies = spec and spec.task == "classify"
                await self._vectors(call, _read_classify if classifies else _read_embed)
            case "score":
                await self._scores(call, _read_score)
            case "rerank":
                await self._scores(call, _read_rerank)
            case "abort":
                await self._abort(call)
            case "server_info":
                await call.send(await admin.describe_server(self._service))
            case "update_weights_from_disk":
                body = await call.read(_read_update)
                await call.send(await admin.update_weights(self._service, body))
            case method if method in _TRAINER_METHODS:
                reader, operation = _TRAINER_METHODS[method]
                await call.send(await operation(self._service, await call.read(reader)))
            case _:
                raise RequestError(f"There is no method {call.method[:64]!r}.", status=404)

    async def _abort(self, call: ZmqCall) -> None:
        async with call.client_lock:  # wait until the client's earlier requests have started
            request_id = await call.read(_read_abort)
            for starting in self._starting:
                self._starting[starting] |= starting.body.request_id == request_id
            for generation in self._generations:
                if generation.request_id == request_id:
                    generation.abort()
        await call.send(None)

    @contextlib.asynccontextmanager
    async def _started(
        self, call: ZmqCall, reader: BodyReader[tuple[PreparedRequest, Value]]
    ) -> AsyncIterator[tuple[Generation, Value]]:
        """The client's later requests may pass one with images, so many are decoded at once."""
        self._starting[call] = False
        try:
            async with contextlib.AsyncExitStack() as turn:
                await turn.enter_async_context(call.client_lock)
                prepared, options = await call.read(reader, before_images=turn.aclose)
                generation = await self._service.start(prepared)
        finally:
            aborted = self._starting.pop(call)
        if aborted:
            generation.abort()
        self._generations.add(generation)
        try:
            with generation:
                yield generation, options
        finally:
            self._generations.remove(generation)

    async def _generate(self, call: ZmqCall, reader: BodyReader[_Read]) -> None:
        async with self._started(call, reader) as (generation, options):
            await self._send_results(call, options, generation)

    async def _vectors(self, call: ZmqCall, reader: BodyReader[embeddings.Prepared]) -> None:
        async with self._started(call, reader) as (generation, layout):
            if layout.base64_dtype:
                raise RequestError("The SDK returns floats, and no base64.", "encoding_format")
            pooled, spec = (
                await pooling.collect(self._service, generation),
                self._service.model.pooling,
            )

        def result(index: int, each: pooling.PooledInput) -> pooling.Json:
            assert spec
            found: pooling.Json = {"index": index, "weight_version": pooled.weight_version}
            found |= {"prompt_tokens": each.prompt_tokens, "cached_tokens": each.cached_tokens}
            if spec.task == "classify":
                return found | embeddings.classes(spec, layout, each.vector)
            return found | {"embedding": layout.values(each.vector)}

        await call.send(result(*each) for each in enumerate(pooled.inputs))

    async def _scores(self, call: ZmqCall, reader: BodyReader[scores.Prepared]) -> None:
        async with self._started(call, reader) as (generation, layout):
            pooled = await pooling.collect(self._service, generation)
        await call.send(
            PoolingResult(
                index=each.document,
                score=each.score,
                prompt_tokens=each.prompt_tokens,
                cached_tokens=each.cached_tokens,
                weight_version=pooled.weight_version,
            )
            for each in await scores.scores(pooled, layout)
        )

    async def _send_results(
        self, call: ZmqCall, options: ReplyOptions, generation: Generation
    ) -> None:
        started: set[Choice] = set()

        def results(updates: list[tuple[Choice, Delta]]) -> Any:
            items = [self._result(options, *update, update[0] not in started) for update in updates]
            started.update(choice for choice, _ in updates)
            return items if len(items) == 1 else (item for item in items)  # encoded one by one

        if not options.stream:
            return await call.send(results(await generation.results()))
        async for updates in generation.updates():
            await call.send(results(updates), bool(generation.running or generation.failure))

    def _result(
        self, options: ReplyOptions, choice: Choice, delta: Delta, first: bool
    ) -> dict[str, Any]:
        """Return the fields of a `Result`. It is a dict because its logprobs are JSON already."""
        sequence = choice.sequence
        result = {
            "request_id": sequence.request_id,
            "index": choice.index,
            "text": options.echoed + delta.text if first else delta.text,
            "token_ids": delta.token_ids,
            "finish_reason": choice.finish_reason(delta),
            "stop_reason": stop_reason(delta, self._service.model),
            "prompt_tokens": len(sequence.prompt_ids),
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weight_version,
            **sglang.logprob_fields(choice, delta),
        }
        if first and options.return_token_ids:
            result["prompt_token_ids"] = sequence.prompt_ids
        if delta.segments and delta.reasoning and options.include_reasoning:
            result["reasoning"] = delta.reasoning
        if delta.segments and delta.tool_calls:
            result["tool_calls"] = [
                {
                    "index": call.index,
                    "name": call.name,
                    "arguments": call.text,
                    "id": call.name and tool_call_id(choice, call),
                }
                for call in delta.tool_calls
            ]
        if sequence.observers:
            result["observations"] = choice.observations(delta)
        if sequence.sampling.returns_mask:
            result["sampling_mask"] = sampling_masks.as_lists(delta)
        if delta.finish:
            result["weight_versions"] = choice.weight_versions
        if delta.finish and choice.returns_routed_experts:
            result["routed_experts"] = routed_experts.as_npy(choice, self._service.routing)
        return result


@BodyReader
def _read_generate(raw: RawBody, preparer: RequestPreparer) -> _Read:
    return _read(raw, preparer, CompletionRequest)


@BodyReader
def _read_chat(raw: RawBody, preparer: RequestPreparer) -> _Read:
    return _read(raw, preparer, ChatRequest)


@BodyReader
def _read_embed(raw: RawBody, preparer: RequestPreparer) -> embeddings.Prepared:
    body = _parse_strictly(validation.decode(raw), embeddings.EmbeddingRequest)
    return embeddings.prepare(body, raw.request_id, preparer)


@BodyReader
def _read_classify(raw: RawBody, preparer: RequestPreparer) -> embeddings.Prepared:
    body = _parse_strictly(validation.decode(raw), embeddings.ClassifyRequest)
    return embeddings.prepare(body, raw.request_id, preparer)


@BodyReader
def _read_score(raw: RawBody, preparer: RequestPreparer) -> scores.Prepared:
    body = _parse_strictly(validation.decode(raw), scores.ScoreRequest)
    return scores.prepare(body, raw.request_id, preparer)


@BodyReader
def _read_rerank(raw: RawBody, preparer: RequestPreparer) -> scores.Prepared:
    body = _parse_strictly(validation.decode(raw), scores.RerankRequest)
    return scores.prepare(body, raw.request_id, preparer)


@BodyReader
def _read_abort(raw: RawBody, _: RequestPreparer) -> str:
    return _parse_strictly(json_body.decode(raw.data), _AbortBody).request_id


@BodyReader
def _read_update(raw: RawBody, _: RequestPreparer) -> admin.UpdateWeightsRequest:
    return _parse_strictly(json_body.decode(raw.data), admin.UpdateWeightsRequest)


def _read(
    raw: RawBody, preparer: RequestPreparer, kind: type[CompletionRequest | ChatRequest]
) -> _Read:
    fields = validation.decode(raw)
    names = fields.keys() & SglangLogprobFields.__struct_fields__
    logprobs = {name: fields.pop(name) for name in names}
    given = {"image_data": fields.pop("image_data", None)} if kind is CompletionRequest else {}
    images = (
        from_image_data(_parse_strictly(given, _ImageFields).image_data)
        if given.get("image_data")
        else []
    )
    openai = _parse_strictly(fields, kind)
    body = _GenerationBody(openai, _parse_strictly(logprobs, SglangLogprobFields))
    preparer.check_model(openai.model)
    options = (
        chat_reply_options(openai) if isinstance(openai, ChatRequest) else reply_options(openai)
    )
    request = _to_request(body, raw.request_id)
    if images and isinstance(request.input, list) and len(request.input) > 1:
        raise RequestError(
            "`image_data` goes with one prompt. For more, use `batch`.", "image_data"
        )
    request.image_data = images
    return preparer.prepare([request]), options


def _parse_strictly(fields: dict[str, Any], kind: type[validation.Body]) -> validation.Body:
    """Refuse unknown options. HTTP names them in a header, which the SDK's replies don't have."""
    body, ignored = validation.parse(fields, kind)
    if unknown := [n for n in ignored if "." not in n and n not in validation.WITHOUT_EFFECT]:
        raise RequestError(f"Unknown option `{unknown[0]}`.", unknown[0])
    return body


def _to_request(body: _GenerationBody, request_id: str) -> GenerationRequest:
    if isinstance(body.openai, ChatRequest):
        request = openai_chat.to_request(body.openai, request_id)
    else:
        request = openai_completions.to_request(body.openai, request_id)
    fields, mode = body.logprobs, body.openai.logprobs_mode
    if not request.logprobs.wanted:
        sglang.check_return_logprob(fields)
        request.logprobs = sglang.logprob_request(fields, mode)
        request.field_names = replace(request.field_names, **sglang.LOGPROB_FIELD_NAMES)
        return request

    # The caller used the logprob fields of /v1, so restate them as those of /generate.
    if fields.top_logprobs_num or fields.token_ids_logprob or fields.logprob_start_len >= 0:
        raise RequestError(
            "Ask for logprobs with the names of /v1 or those of /generate, not both.", "logprobs"
        )
    options = request.logprobs.options
    fields = replace(
        fields,
        return_logprob=True,
        logprob_start_len=-1 if options.prompt_start is None else 0,
        top_logprobs_num=options.top or 0,
        token_ids_logprob=body.openai.logprob_token_ids,
    )
    request.logprobs = sglang.logprob_request(fields, mode, prompt_top=body.openai.prompt_logprobs)
    return request
