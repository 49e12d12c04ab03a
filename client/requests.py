"""Turns a call's options into its JSON body, and its replies into what the call returns."""

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from ..protocol.sdk import PoolingResult, Result
from .errors import BadRequestError
from .images import with_data_urls
from .typed import is_type, reply_type, schema_of, with_type

# The field that holds a method's inputs, of which there may be one or a list.
_INPUTS = {"embed": "input", "classify": "input", "pool": "input", "score": "documents"}
# The method of a batch's request, by the field that it has.
_BATCH_METHODS = {
    "prompt": "generate",
    "messages": "chat",
    "input": "pool",
    "query": "rerank",
    "queries": "score",
}


class EncodedRequest(NamedTuple):
    """An unstreamed call. Later changes to the caller's objects don't affect it."""

    method: str
    body: bytes
    timeout: float | None
    reply_type: Any  # None if the caller gave none
    is_list: bool  # a list of prompts gives a list of results, even if it has only one

    @property
    def answer(self) -> Any:
        return list[Result] if self.method in ("generate", "chat") else list[PoolingResult]

    def outcome(self, results: list[Any]) -> Any:
        if self.reply_type is not None:
            results = [with_type(result, self.reply_type) for result in results]
        return results if self.is_list or len(results) > 1 else results[0]


def encode_request(method: str, options: dict[str, Any], timeout: float | None) -> EncodedRequest:
    """`timeout` is the default, for options that have none."""
    if options.get("stream"):
        raise BadRequestError("For a stream, call `stream` or `stream_chat`.", 400, "stream")
    given = options.get("input")
    if isinstance(given, list) and given and isinstance(given[0], Mapping):  # a conversation
        options["messages"] = options.pop("input")
    own: Any = options.pop("timeout", timeout)
    if own is not None and not isinstance(own, Real):
        raise BadRequestError("`timeout` must be a number of seconds.", 400, "timeout")
    timeout = None if own is None else float(own)
    kind = reply_type(options)
    is_list = method == "rerank" or _is_list(options.get(_INPUTS.get(method, "prompt")))
    return EncodedRequest(method, encode_body(options), timeout, kind, is_list)


def encode_batch_item(request: Any, timeout: float | None) -> EncodedRequest | BadRequestError:
    """The error is returned, since it takes the place of the request's result."""
    if not isinstance(request, Mapping) or not all(isinstance(key, str) for key in request):
        return BadRequestError(f"A request must be a dict of options, not {request!r:.80}.", 400)
    options = {name: value for name, value in request.items() if value is not None}
    methods = [method for field, method in _BATCH_METHODS.items() if field in options]
    if len(methods) != 1:
        message = "Give exactly one of `prompt` and `messages`, or `input`, `query` or `queries`."
        return BadRequestError(message, 400, "prompt")
    try:
        return encode_request(methods[0], options, timeout)
    except BadRequestError as error:
        return error


def encode_body(body: dict[str, Any]) -> bytes:
    if is_type(model := body.get("response_format")):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": model}}
    try:
        # msgspec's encoder would turn NaN into null, which the server reads as "not given".
        text = json.dumps(
            with_data_urls(body),
            allow_nan=False,
            ensure_ascii=False,
            separators=(",", ":"),
            default=_to_json_value,
        )
        return text.encode()
    except (TypeError, ValueError, OSError, RecursionError) as error:
        raise BadRequestError(f"The request can't be written as JSON: {error}", 400) from None


def _is_list(prompt: Any) -> bool:
    try:
        first = next(iter(prompt))
    except (TypeError, StopIteration):  # it is no prompt, which the server will say
        return False
    # A tensor's element has `__len__` too, but no dimension.
    has_items = hasattr(first, "__len__") and getattr(first, "ndim", 1) > 0
    return has_items and not isinstance(prompt, str)


def _to_json_value(value: Any) -> Any:
    """Convert a Pydantic model or msgspec Struct to its JSON Schema, and an array to a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_type(value):
        return schema_of(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
