"""SGLang's native routes."""

import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.options import MAX_LOGPROB_TOKEN_IDS
from ....protocol.sequences import Delta, FlushCaches
from ..engine.generation import Choice, Generation, merge
from ..prepare.prompts import split_prompts
from ..service import NativePrompt
from ..transport.http_server import DONE, HttpCall, error_body, event
from .fields import (
    AbortRequest,
    GenerateRequest,
    NativeLogprobs,
    SamplingParams,
    UpdateWeightsRequest,
)
from .logprobs import native_columns


async def generate(call: HttpCall) -> web.StreamResponse:
    request = await call.read(GenerateRequest)
    started = time.monotonic()
    prompts, batched = _split(request, call.request_id)
    with await call.service.generate(request, prompts) as generation:
        listed = batched or len(generation.choices) > 1
        if request.stream:
            incremental = request.incremental_streaming_output
            return await call.stream(_events(generation, started, listed, incremental))
        items = [_item(choice, delta, started) for choice, delta in await generation.results()]
        return call.json(items if listed else items[0])


async def abort_request(call: HttpCall) -> web.Response:
    request = await call.read(AbortRequest)
    if not request.rid and not request.abort_all:
        raise RequestError("Give `rid`, or set `abort_all`.", "rid")
    rid = "" if request.abort_all else request.rid
    # The id of a /v1 reply is its request id behind a prefix.
    for prefix in {rid, rid.removeprefix("chatcmpl-").removeprefix("cmpl-") or rid}:
        call.service.engine.abort_requests(prefix)
    return call.reply()


async def flush_cache(call: HttpCall) -> web.Response:
    await call.service.engine.ask_each(FlushCaches)
    return call.reply(b"Cache flushed.\n")


async def update_weights_from_disk(call: HttpCall) -> web.Response:
    try:
        version = await call.service.update_weights(await call.read(UpdateWeightsRequest))
    except RequestError as error:
        call.service.note_refusal(call.request_id, error.failure)
        refusal = {"success": False, "message": error.failure.message} | error_body(error.failure)
        return call.json(refusal, error.failure.status)
    return call.json({"success": True, "message": "Updated.", "weight_version": version})


async def health_generate(call: HttpCall) -> web.Response:
    service = call.service
    if not service.engine.schedulers:
        raise RequestError("No replica is up.", status=503)
    options = SamplingParams(max_tokens=1, temperature=0, seed=0)
    probe = NativePrompt([0], options, NativeLogprobs(), call.request_id)
    with await service.generate(GenerateRequest(priority=-(2**31)), [probe]) as generation:
        await service.in_time(20, generation.results())
    return call.reply()


async def model_info(call: HttpCall) -> web.Response:
    service = call.service
    return call.json(
        {
            "model_path": service.settings.model,
            "tokenizer_path": service.settings.model,
            "served_model_name": service.model_name,
            "weight_version": service.engine.directory.weights.version,
            "is_generation": True,
            "preferred_sampling_params": service.model.generation_defaults,
            "model_type": service.model.model_type,
            "architectures": [service.model.architecture],
        }
    )


def _split(request: GenerateRequest, request_id: str) -> tuple[list[NativePrompt], bool]:
    """The request's prompts, and whether they came as a batch."""
    if (request.text is None) == (request.input_ids is None):
        raise RequestError("Give exactly one of `text` and `input_ids`.", "text")
    given: Any = request.input_ids if request.text is None else request.text
    prompts = split_prompts(given, "input_ids" if request.text is None else "text")
    batched = prompts is given

    def spread(field: str) -> list[Any]:
        value = getattr(request, field)
        if not isinstance(value, list) or (field == "token_ids_logprob" and _is_ids(value)):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise RequestError(f"`{field}` needs one value, or one for each prompt.", field)
        return value

    names = [f"{request_id}_{i}" for i in range(len(prompts))] if batched else [request_id]
    if isinstance(request.rid, list):
        names = spread("rid")
    fields = ("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob")
    scorings = [
        NativeLogprobs(
            return_logprob=wanted,
            logprob_start_len=start,
            top_logprobs_num=top,
            token_ids_logprob=token_ids or [],
            return_text_in_logprobs=request.return_text_in_logprobs,
            logprob_format=request.logprob_format,
        )
        for wanted, start, top, token_ids in zip(*map(spread, fields), strict=True)
    ]
    return list(map(NativePrompt, prompts, spread("sampling_params"), scorings, names)), batched


def _is_ids(values: list[Any]) -> bool:
    """Tell one list of token ids from a list of such lists."""
    count = sum(isinstance(value, int) for value in values)
    if count and not len(values) == count <= MAX_LOGPROB_TOKEN_IDS:
        raise RequestError(
            f"`token_ids_logprob` takes up to {MAX_LOGPROB_TOKEN_IDS} ids, or such a list for each "
            "prompt.",
            "token_ids_logprob",
        )
    return count == len(values)


async def _events(
    generation: Generation, started: float, listed: bool, incremental: bool
) -> AsyncIterator[bytes]:
    so_far: dict[Choice, Delta] = {}
    async for updates in generation.updates():
        events = []
        for choice, delta in updates:
            if not incremental:
                delta = so_far[choice] = (
                    merge([so_far[choice], delta]) if choice in so_far else delta
                )
            place = {"index": choice.index} if listed else {}
            events.append(event(_item(choice, delta, started) | place))
        yield b"".join(events)
    yield DONE


def _item(choice: Choice, delta: Delta, started: float) -> dict[str, Any]:
    sequence = choice.sequence
    meta = {
        "id": sequence.request_id,
        "finish_reason": _finish_reason(choice, delta),
        "prompt_tokens": len(sequence.prompt_ids),
        "completion_tokens": len(choice.token_ids),
        "cached_tokens": choice.cached_tokens,
        "weight_version": choice.weight_version,
        **native_columns(choice, delta),
    }
    if "sglang" in sequence.text.dialects:
        meta["output_token_logprobs_length"] = len(choice.token_ids)
    if sequence.observers:
        meta["observations"] = choice.observations(delta)
    if delta.finish:
        meta["e2e_latency"] = time.monotonic() - started
    return {"text": delta.text, "output_ids": delta.token_ids, "meta_info": meta}


def _finish_reason(choice: Choice, delta: Delta) -> dict[str, Any] | None:
    if delta.finish is None:
        return None
    if delta.finish.reason == "stop":
        return {"type": "stop", "matched": delta.finish.matched}
    if delta.finish.reason == "length":
        return {"type": "length", "length": len(choice.token_ids)}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
