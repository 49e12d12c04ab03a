"""Python types as schemas, and results that parse their text into such a type."""

import functools
from typing import Any, get_origin

import msgspec

from ..protocol.sdk import Result
from .errors import CutOffError, ParseError

# The places in a request's options where the reply's schema may be.
_SCHEMA_PATHS = (
    ("response_format",),
    ("response_format", "json_schema", "schema"),
    ("structured_outputs", "json"),
    ("json_schema",),
    ("guided_json",),
)


class TypedResult(Result, frozen=True, kw_only=True, dict=True):
    """The result of a request that gave a type. That is no field, so it encodes like a `Result`."""

    @functools.cached_property
    def parsed(self) -> Any:
        """The text as an instance of the type. Raises `ParseError` if it is none."""
        if (kind := vars(self).get("_type")) is None:
            raise ParseError("A copied or unpickled result has lost its type: parse its `text`.")
        if self.finish_reason in ("length", "abort"):  # even if it parses, as half a number does
            cause = "an abort"
            if self.finish_reason == "length":
                cause = "`max_tokens`. Raise that, or set `complete_within_budget`"
            raise CutOffError(f"The reply was cut off at {len(self.token_ids)} tokens by {cause}.")
        if self.finish_reason == "tool_calls":
            raise ParseError("The reply is not an answer: it has `tool_calls`.")
        try:
            if _is_pydantic(kind):
                return kind.model_validate_json(self.text)
            return msgspec.json.decode(self.text, type=kind)
        except (ValueError, msgspec.DecodeError) as error:
            raise ParseError(f"The reply does not fit its type: {error}") from error


def with_type(result: Result, kind: Any) -> TypedResult:
    typed = TypedResult(**msgspec.structs.asdict(result))
    vars(typed)["_type"] = kind
    return typed


def reply_type(options: dict[str, Any]) -> Any:
    """Return the type that stands for the reply's schema, or None."""
    for path in _SCHEMA_PATHS:
        value: Any = options
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if is_type(value):
            return value
    return None


def is_type(value: Any) -> bool:
    """A class, or something like `list[City]`."""
    return isinstance(value, type) or get_origin(value) is not None


def schema_of(kind: Any) -> Any:
    return kind.model_json_schema() if _is_pydantic(kind) else msgspec.json.schema(kind)


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_json_schema")
