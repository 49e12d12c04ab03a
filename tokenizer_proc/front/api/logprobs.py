"""What each dialect's logprob fields ask of the engine, and the columns that come back."""

from typing import Any, NamedTuple

from msgspec import Raw

from ....protocol.errors import RequestError
from ....protocol.options import LogprobOptions, LogprobsMode, TextOptions
from ....protocol.sequences import Delta
from ..engine.generation import Choice
from .fields import ChatRequest, CompletionRequest, GenerateRequest, NativeLogprobs


class Scoring(NamedTuple):
    options: LogprobOptions | None
    text: TextOptions  # only the fields that concern logprobs


def check_counts(request: Any, limit: int) -> None:
    for field in ("logprobs", "top_logprobs", "prompt_logprobs", "top_logprobs_num"):
        count = getattr(request, field, None)
        if type(count) is int and count > limit:
            raise RequestError(f"`{field}` must be at most {limit} (--max-logprobs).", field)


def check_switched_on(asked: NativeLogprobs | GenerateRequest) -> None:
    for field in ("top_logprobs_num", "token_ids_logprob"):
        if getattr(asked, field) and not asked.return_logprob:
            raise RequestError(f"`{field}` needs `return_logprob` to be true.", field)


def openai_scoring(request: CompletionRequest | ChatRequest) -> Scoring:
    top, prompt_top = _alternatives(request), request.prompt_logprobs
    chat = isinstance(request, ChatRequest)
    echoed = top is not None and isinstance(request, CompletionRequest) and request.echo
    dialects: list[Any] = [] if top is None else ["chat" if chat else "completions"]
    if prompt_top is not None:
        dialects.append("vllm_prompt")
    if not dialects:
        return Scoring(None, TextOptions())
    shown_top = (top or 0) if echoed else 0
    options = LogprobOptions(
        mode=request.logprobs_mode,
        top=top,
        prompt_start=1 if echoed or prompt_top is not None else None,
        prompt_top=max(shown_top, prompt_top or 0),
        token_ids=tuple(request.logprob_token_ids),
    )
    text = TextOptions(
        dialects=tuple(dialects),
        shown_top=shown_top,
        shown_prompt_top=prompt_top,
        tokens_as_ids=request.return_tokens_as_token_ids,
    )
    return Scoring(options, text)


def native_scoring(
    asked: NativeLogprobs, mode: LogprobsMode, prompt_top: int | None = None
) -> Scoring:
    if not asked.return_logprob:
        return Scoring(None, TextOptions())
    start = asked.logprob_start_len if asked.logprob_start_len >= 0 else None
    dialects: list[Any] = [] if asked.logprob_format == "vllm" else ["sglang"]
    if asked.logprob_format != "sglang":
        dialects += ["vllm"] if start is None else ["vllm", "vllm_prompt"]
    options = LogprobOptions(
        mode=mode,
        top=asked.top_logprobs_num,
        prompt_start=None if start is None else start + 1,  # the first one shown has no logprob
        prompt_top=asked.top_logprobs_num if prompt_top is None else prompt_top,
        token_ids=tuple(asked.token_ids_logprob),
    )
    text = TextOptions(
        dialects=tuple(dialects),
        shown_prompt_start=start,
        text_in_logprobs=asked.return_text_in_logprobs,
    )
    return Scoring(options, text)


def sdk_scoring(request: CompletionRequest | ChatRequest, native: NativeLogprobs) -> Scoring:
    """The SDK takes either route's names, and answers as /generate does."""
    top, prompt_top = _alternatives(request), request.prompt_logprobs
    echoed = top is not None and isinstance(request, CompletionRequest) and request.echo
    if top is not None or prompt_top is not None:
        if native.top_logprobs_num or native.token_ids_logprob or native.logprob_start_len >= 0:
            raise RequestError(
                "Ask for logprobs with the names of /v1 or those of /generate, not both.",
                "logprobs",
            )
        native = NativeLogprobs(
            return_logprob=True,
            logprob_start_len=0 if echoed or prompt_top is not None else -1,
            top_logprobs_num=top or 0,
            token_ids_logprob=request.logprob_token_ids,
            return_text_in_logprobs=native.return_text_in_logprobs,
            logprob_format=native.logprob_format,
        )
    check_switched_on(native)
    return native_scoring(native, request.logprobs_mode, prompt_top)


def _alternatives(request: CompletionRequest | ChatRequest) -> int | None:
    """How many alternatives each output token shows; None if the output is not scored."""
    if isinstance(request, CompletionRequest):
        top = request.logprobs
    elif request.top_logprobs and not request.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    else:
        top = (request.top_logprobs or 0) if request.logprobs else None
    return 0 if top is None and request.logprob_token_ids else top


def column(delta: Delta, name: str) -> Raw:
    """A column as a JSON list. The detokenizer has rendered its values."""
    return Raw(b"[%b]" % delta.logprobs.get(name, b""))


def native_columns(choice: Choice, delta: Delta) -> dict[str, Any]:
    """The logprob fields of /generate's `meta_info` and of an SDK result."""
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
    return {**{name: column(delta, name) for name in wanted if wanted[name]}, **total}
