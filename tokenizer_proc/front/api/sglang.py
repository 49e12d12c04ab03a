"""SGLang's native /generate and /abort_request."""

import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.model import RoutingSpec
from ....protocol.options import (
    MAX_LOGPROB_TOKEN_IDS,
    LogprobOptions,
    LogprobsMode,
    LogprobsModeName,
    TextOptions,
)
from ....protocol.sequences import Delta
from ..bodies import BodyReader, RawBody
from ..engine.generation import Choice, Generation, extend
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import FieldNames, GenerationRequest, LogprobRequest, naming_prompt
from ..transport import validation
from ..transport.http_server import HttpCall, Route, sse_events
from ..transport.validation import RequestId, generation_options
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
    Seed,
    sampling_options,
    split_prompts,
)
from .images import ImageData, from_image_data
from .replies import BUDGET, logprob_column

DEFAULT_MAX_TOKENS = 128
LOGPROB_FIELD_NAMES = {
    "top_logprobs": "top_logprobs_num",
    "prompt_logprobs": "top_logprobs_num",
    "logprob_token_ids": "token_ids_logprob",
}

_TEXT_NAMES = FieldNames(
    input="text", max_tokens="max_new_tokens", min_tokens="min_new_tokens", **LOGPROB_FIELD_NAMES
)
_TOKEN_ID_NAMES = replace(_TEXT_NAMES, input="input_ids")

LogprobFormat = Literal["sglang", "vllm", "both"]
StartLen = Annotated[int, Meta(ge=-1, le=2**31 - 1)]


class CustomParams(Struct, forbid_unknown_fields=True):
    return_top_p_token_ids: bool = False  # slime's name for sampling masks


@generation_options
class SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    """The sampling options, under SGLang's names."""

    max_tokens: Count | None = msgspec.field(default=None, name="max_new_tokens")
    min_tokens: Count = msgspec.field(default=0, name="min_new_tokens")
    seed: Seed | None = msgspec.field(default=None, name="sampling_seed")
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    custom_params: CustomParams | None = None

    @property
    def wants_slime_masks(self) -> bool:
        return bool(self.custom_params and self.custom_params.return_top_p_token_ids)


class SglangLogprobFields(Struct, kw_only=True):
    """The logprob fields for one prompt. The SDK takes them too."""

    return_logprob: bool = False
    logprob_start_len: StartLen = -1
    top_logprobs_num: Count = 0
    token_ids_logprob: LogprobTokenIds = []
    return_text_in_logprobs: bool = False
    logprob_format: LogprobFormat = "sglang"


@generation_options
class GenerateRequest(Struct, kw_only=True):
    """SGLang's /generate. In a batch, a list gives one value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: ImageData | list[ImageData | list[ImageData] | None] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = msgspec.field(
        default_factory=SamplingParams
    )
    rid: RequestId | list[RequestId] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: StartLen | list[StartLen] = -1
    top_logprobs_num: Count | list[Count] = 0
    token_ids_logprob: list[int | LogprobTokenIds | None] = []
    return_text_in_logprobs: bool = False
    logprob_format: LogprobFormat = "sglang"
    logprobs_mode: LogprobsModeName | None = None
    stream: bool = False
    incremental_streaming_output: bool = False
    model: str | None = None
    lora_path: LoraPath = None  # or a list, with one for each prompt
    priority: Priority = 0
    cache_salt: Salt = ""
    observers: Observers = []
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    return_sampling_mask: bool = False


class AbortRequest(Struct, kw_only=True):
    rid: str = ""
    abort_all: bool = False


class _GenerateOptions(Struct):
    stream: bool
    incremental: bool
    is_batch: bool
    slime_masks: bool


async def generate(call: HttpCall) -> web.StreamResponse:
    started, routing = time.monotonic(), call.service.routing
    prepared, options = await call.read(_read_generate)
    item = functools.partial(_item, started=started, routing=routing, slime=options.slime_masks)
    with await call.service.start(prepared) as generation:
        as_list = options.is_batch or len(generation.choices) > 1
        if options.stream:
            return await call.stream(_events(generation, item, as_list, options.incremental))
        items = (item(choice, delta) for choice, delta in await generation.results())
        return await call.send_json(items if as_list else next(items))


@BodyReader
def _read_generate(
    raw: RawBody, preparer: RequestPreparer
) -> tuple[PreparedRequest, _GenerateOptions]:
    body = validation.read(raw, GenerateRequest)
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("Give exactly one of `text` and `input_ids`.", "text")
    preparer.check_model(body.model)
    params = body.sampling_params
    slime = any(
        each.wants_slime_masks for each in (params if isinstance(params, list) else [params])
    )
    if slime and body.return_sampling_mask:
        message = "Set `return_sampling_mask` or `return_top_p_token_ids`, not both."
        raise RequestError(message, "return_sampling_mask")
    incremental = body.incremental_streaming_output
    options = _GenerateOptions(body.stream, incremental, _is_batch(body), slime)
    return preparer.prepare(_to_requests(body, raw.request_id)), options


@BodyReader
def _read_abort(raw: RawBody, _: RequestPreparer) -> str:
    body = validation.read(raw, AbortRequest)
    if not body.rid and not body.abort_all:
        raise RequestError("Give `rid`, or set `abort_all`.", "rid")
    return "" if body.abort_all else body.rid


async def abort_request(call: HttpCall) -> web.Response:
    rid = await call.read(_read_abort)
    # The caller may give the id of a /v1 reply, which is the request id with a prefix.
    for prefix in {rid, rid.removeprefix("chatcmpl-").removeprefix("cmpl-") or rid}:
        call.service.engine.abort_requests(prefix)
    return call.reply()


def _is_batch(body: GenerateRequest) -> bool:
    """A list of texts or of token id lists is a batch, even if it holds only one."""
    if body.input_ids:
        return isinstance(body.input_ids[0], list)
    return isinstance(body.text, list)


def _to_requests(body: GenerateRequest, request_id: str) -> Iterator[GenerationRequest]:
    """Yield a request for each prompt, since each may have its own options."""
    names = _TOKEN_ID_NAMES if body.text is None else _TEXT_NAMES
    given: Any = body.input_ids if body.text is None else body.text
    prompts = split_prompts(given, names.input)

    def per_prompt(field: str) -> list[Any]:
        value = getattr(body, field)
        if not isinstance(value, list) or (field == "token_ids_logprob" and _is_flat(value)):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise RequestError(f"`{field}` needs one value, or one for each prompt.", field)
        return value

    ids = [f"{request_id}_{i}" for i in range(len(prompts))] if _is_batch(body) else [request_id]
    if isinstance(body.rid, list):
        ids = per_prompt("rid")
    fields = ("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob")
    rows = zip(prompts, ids, *map(per_prompt, fields), per_prompt("sampling_params"), strict=True)
    check_return_logprob(body)
    routed = routed_experts.asked_for(body.return_routed_experts, body.routed_experts_start_len)
    adapters = per_prompt("lora_path") if body.lora_path else [None] * len(prompts)
    images = per_prompt("image_data") if _is_batch(body) and body.image_data else None
    last_params = None
    for i, (prompt, own_id, return_logprob, start, top, token_ids, params) in enumerate(rows):
        index = i if len(prompts) > 1 else None
        if params is not last_params:  # translate shared options once, since they may be large
            sampling = sampling_options(params, params.max_tokens)
            with naming_prompt(index):
                constraint = constraint_of(params)
            last_params = params
        logprobs = SglangLogprobFields(
            return_logprob=return_logprob,
            logprob_start_len=start,
            top_logprobs_num=top,
            token_ids_logprob=token_ids or [],
            return_text_in_logprobs=body.return_text_in_logprobs,
            logprob_format=body.logprob_format,
        )
        mask_field = "return_sampling_mask" if body.return_sampling_mask else ""
        # slime's trainer normalises over the same ids.
        mode: LogprobsMode = "sampled" if params.wants_slime_masks else "tempered"
        yield GenerationRequest(
            request_id=own_id,
            model=body.model,
            lora_path=adapters[i],
            input=[prompt],
            image_data=from_image_data(images[i] if images else _flat(body.image_data)),
            field_names=names,
            prompt_index=index,
            add_special_tokens=True,
            sampling=sampling,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            constraint=constraint,
            stream=body.stream,
            logprobs=logprob_request(logprobs, body.logprobs_mode, mode),
            observers=body.observers,
            routed_experts=routed,
            sampling_mask_field="custom_params" if params.wants_slime_masks else mask_field,
            priority=body.priority,
            cache_salt=body.cache_salt,
        )


def _flat(image_data: Any) -> Any:
    """One prompt's images, which some clients send as if for a batch of one."""
    if not isinstance(image_data, list):
        return image_data
    return [
        each for item in image_data for each in (item if isinstance(item, list) else [item]) if each
    ]


def _is_flat(values: list[Any]) -> bool:
    """Tell whether `token_ids_logprob` is one list of ids, rather than a list for each prompt."""
    count = sum(isinstance(value, int) for value in values)
    if count and not len(values) == count <= MAX_LOGPROB_TOKEN_IDS:
        raise RequestError(
            f"`token_ids_logprob` takes up to {MAX_LOGPROB_TOKEN_IDS} ids, or such a list for each "
            "prompt.",
            "token_ids_logprob",
        )
    return count == len(values)


def check_return_logprob(body: SglangLogprobFields | GenerateRequest) -> None:
    for field in ("top_logprobs_num", "token_ids_logprob"):
        if getattr(body, field) and not body.return_logprob:
            raise RequestError(f"`{field}` needs `return_logprob` to be true.", field)


def logprob_request(
    fields: SglangLogprobFields,
    mode: LogprobsModeName | None,
    default_mode: LogprobsMode = "masked",
    prompt_top: int | None = None,
) -> LogprobRequest:
    """Translate the logprob fields. `prompt_top` overrides `top_logprobs_num` for the prompt."""
    if prompt_top is None:
        prompt_top = fields.top_logprobs_num
    if not fields.return_logprob:
        return LogprobRequest(LogprobOptions(prompt_top=prompt_top), mode=mode)
    start = fields.logprob_start_len if fields.logprob_start_len >= 0 else None
    dialects: list[Any] = [] if fields.logprob_format == "vllm" else ["sglang"]
    if fields.logprob_format != "sglang":
        dialects += ["vllm"] if start is None else ["vllm", "vllm_prompt"]
    options = LogprobOptions(
        mode=default_mode,
        top=fields.top_logprobs_num,
        # SGLang lists the token at `logprob_start_len`, but gives logprobs only after it.
        prompt_start=None if start is None else start + 1,
        prompt_top=prompt_top,
        token_ids=tuple(fields.token_ids_logprob),
    )
    rendering = TextOptions(
        dialects=tuple(dialects),
        shown_prompt_start=start,
        text_in_logprobs=fields.return_text_in_logprobs,
    )
    return LogprobRequest(options, rendering, mode)


async def _events(
    generation: Generation,
    item: Callable[[Choice, Delta], dict[str, Any]],
    as_list: bool,
    incremental: bool,
) -> AsyncIterator[Iterable[bytes]]:
    """Unless `incremental`, each event repeats its choice's whole output so far."""
    so_far: dict[Choice, Delta] = {}
    async for updates in generation.updates(kept=not incremental):
        events = []
        for choice, delta in updates:
            if not incremental and (earlier := so_far.setdefault(choice, delta)) is not delta:
                extend(earlier, delta)
                delta = earlier
            index = {"index": choice.index} if as_list else {}
            events.append(item(choice, delta) | index)
        yield sse_events(events)
    yield sse_events([], done=True)


def _item(
    choice: Choice, delta: Delta, started: float, routing: RoutingSpec | None, slime: bool
) -> dict[str, Any]:
    sequence = choice.sequence
    meta = {
        "id": sequence.request_id,
        "finish_reason": _finish_reason(choice, delta),
        "prompt_tokens": len(sequence.prompt_ids),
        "completion_tokens": len(choice.token_ids),
        "cached_tokens": choice.cached_tokens,
        "weight_version": choice.weight_version,
        **logprob_fields(choice, delta),
    }
    if "sglang" in sequence.text.dialects:
        meta["output_token_logprobs_length"] = len(choice.token_ids)
    if sequence.sampling.returns_mask and slime:
        meta |= sampling_masks.as_slime_fields(delta)
    elif sequence.sampling.returns_mask:
        meta["output_token_sampling_mask"] = sampling_masks.as_lists(delta)
        meta["output_token_sampling_mask_length"] = len(choice.token_ids)
    if sequence.observers:
        meta["observations"] = choice.observations(delta)
    if delta.finish:
        meta["e2e_latency"] = time.monotonic() - started
        meta["weight_versions"] = choice.weight_versions
        if choice.returns_routed_experts:
            meta["routed_experts"] = routed_experts.as_int32(choice, routing)
    return {"text": delta.text, "output_ids": delta.token_ids, "meta_info": meta}


def _finish_reason(choice: Choice, delta: Delta) -> dict[str, Any] | None:
    if delta.finish is None:
        return None
    if delta.finish.reason == "stop":
        return {"type": "stop", "matched": BUDGET if delta.finish.steered else delta.finish.matched}
    if delta.finish.reason == "length":
        return {"type": "length", "length": len(choice.token_ids)}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


def logprob_fields(choice: Choice, delta: Delta) -> dict[str, Any]:
    """Return the logprob fields of `meta_info`, which an SDK result has too."""
    options, dialects = choice.sequence.logprobs, choice.sequence.text.dialects
    if options is None:
        return {}
    wanted = {"logprobs": "vllm" in dialects, "prompt_logprobs": "vllm_prompt" in dialects}
    if "sglang" in dialects:
        for side, top in (("input", options.prompt_top), ("output", options.top)):
            wanted[f"{side}_token_logprobs"] = True
            wanted[f"{side}_top_logprobs"] = bool(top)
            wanted[f"{side}_token_ids_logprobs"] = bool(options.token_ids)
    total = {"cumulative_logprob": choice.cumulative_logprob} if "vllm" in dialects else {}
    return {**{name: logprob_column(delta, name) for name in wanted if wanted[name]}, **total}


ROUTES = [
    Route("POST PUT", "/generate", generate, "Generate as SGLang does", GenerateRequest),
    Route("POST", "/abort_request", abort_request, "End requests early", AbortRequest),
]
