"""From a body's bytes to a request struct: limits, nulls, and fields that we don't know."""

import difflib
import functools
import re
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from ....protocol.errors import RequestError
from ..api.fields import (
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    RequestId,
    ResponseFormat,
    SamplingParams,
)

MAX_NESTING = 128
MAX_CONTAINERS = 500_000  # with the next, bounds what the decoded objects take in memory
MAX_VALUES = 8_000_000
MAX_IGNORED = 64
CHEAPER_THAN_TOKENIZING = 32  # roughly, for a byte parsed

# Other engines' options that would change the output, each with the values that would not.
UNBUILT: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "beam_width": (1,),
    "num_beams": (1,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none",),
    **dict.fromkeys(
        ("spaces_between_special_tokens", "separate_reasoning", "stream_reasoning"), (True,)
    ),
    **dict.fromkeys(
        """
        audio audio_data chat_template custom_logit_processor custom_params
        disable_additional_properties dry_multiplier dynatemp_range early_stopping echo functions
        grammar guided_whitespace_pattern image_data input_embeds logits_processors lora_path
        lora_request max_output_tokens mirostat mm_processor_kwargs n_predict no_repeat_ngram_size
        prompt_embeds repeat_penalty repetition_detection return_hidden_states return_routed_experts
        session_params stop_regex stop_sequences suffix thinking_token_budget top_a top_n_sigma
        use_beam_search video_data vllm_xargs web_search_options whitespace_pattern xtc_probability
        """.split(),  # noqa: SIM905
        (False, "", [], {}),
    ),
}
# One route's option sent to another, such as max_new_tokens to /v1, is a mistake too.
_GENERATING = (CompletionRequest, ChatRequest, GenerateRequest)
_OPTIONS = {
    name for kind in (*_GENERATING, SamplingParams) for name in kind.__struct_encode_fields__
}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING_STEP = np.zeros(256, np.int8)
_NESTING_STEP[list(b"[{")], _NESTING_STEP[list(b"]}")] = 1, -1

Request = TypeVar("Request", bound=msgspec.Struct)


def decode(body: bytes) -> dict[str, Any]:
    _check_structure(body)
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        halved = re.search(rb"\\u[dD][89a-fA-F]", body)
        hint = " Does a string hold half of a surrogate pair?" if halved else ""
        raise RequestError(f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return fields


def request_id(fields: dict[str, Any]) -> str | None:
    """Read apart from the rest, so that a refusal has the id too."""
    try:
        named: str = msgspec.convert(fields.get("request_id") or fields.get("rid"), RequestId)
    except msgspec.ValidationError:
        return None
    return named


def parse(fields: dict[str, Any], kind: type[Request]) -> tuple[Request, list[str]]:
    """Return the request, and the names of the fields that were ignored."""
    ignored: set[str] = set()
    known = _screen(fields, kind, "", ignored)
    try:
        return msgspec.convert(known, kind, str_keys=True), sorted(ignored)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        found = re.search(r"\$\.([\w.\[\]]+)", place) or re.search(r"field `(\w+)`", problem)
        param = found[1].removesuffix("[...]") if found else None
        if param and problem.startswith("Invalid enum value"):
            path = re.findall(r"[a-z_]+", param)
            choices = dict.fromkeys(_choices(msgspec.inspect.type_info(kind), path))
            if choices:
                given = problem.removeprefix("Invalid enum value ")[:80]
                problem = f"expected one of {', '.join(map(repr, choices))}, not {given}"
        raise RequestError(f"Invalid `{param}`: {problem[:300]}.", param) from None


def _choices(info: msgspec.inspect.Type, path: list[str]) -> list[Any]:
    """The values that the field at this path may have."""
    match info:
        case msgspec.inspect.LiteralType() if not path:
            return list(info.values)
        case msgspec.inspect.StructType() if path:
            named = (field.type for field in info.fields if field.encode_name == path[0])
            return [value for inner in named for value in _choices(inner, path[1:])]
        case msgspec.inspect.ListType():
            return _choices(info.item_type, path)
        case msgspec.inspect.UnionType():
            return [value for member in info.types for value in _choices(member, path)]
    return []


def _check_structure(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING and len(body) <= MAX_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    if np.count_nonzero(marks == ord(",")) >= MAX_VALUES:
        raise RequestError(f"The body has more than {MAX_VALUES} JSON values.")
    steps = _NESTING_STEP[marks]
    steps = steps[steps != 0]
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The body has more than {MAX_CONTAINERS} JSON arrays and objects.")
    if steps.cumsum().max(initial=0) > MAX_NESTING:
        raise RequestError(f"The body's JSON is nested more than {MAX_NESTING} levels deep.")


def _screen(value: Any, kind: type[msgspec.Struct], path: str, ignored: set[str]) -> Any:
    """Leave only the fields that `kind` has and that are not null, at every level."""
    if isinstance(value, list):
        return [_screen(item, kind, path, ignored) for item in value]
    if not isinstance(value, dict):
        return value
    layout = _layout(kind)
    known = {}
    for name, given in value.items():
        if given is None:
            continue
        if name in layout.fields:
            inner = layout.fields[name]
            known[name] = _screen(given, inner, f"{path}{name}.", ignored) if inner else given
        elif given not in UNBUILT.get(name, ()) and (field := path + name[:64]) not in ignored:
            _refuse_unless_harmless(name[:64], field, kind)
            ignored.add(field)
            if len(ignored) > MAX_IGNORED:
                raise RequestError(f"The body has more than {MAX_IGNORED} unknown fields.", field)
    return known


def _refuse_unless_harmless(name: str, field: str, kind: type[msgspec.Struct]) -> None:
    if name in UNBUILT:
        raise RequestError(f"`{field}` is not supported, and would change the output.", field)
    if meant := _misspelt(name, kind):
        raise RequestError(f"Unknown field `{field}`. Did you mean `{meant}`?", field)
    if kind in _GENERATING and name in _OPTIONS:
        raise RequestError(f"`{field}` is an option of another route, or another level.", field)
    if kind.__struct_config__.forbid_unknown_fields or kind is ResponseFormat:
        raise RequestError(f"Unknown field `{field}`.", field)


class _StructFields(NamedTuple):
    fields: dict[str, type[msgspec.Struct] | None]  # with the struct that each holds, if any
    spellings: dict[str, str]  # from a field's letters, or those less one, to the field


@functools.cache
def _layout(kind: type[msgspec.Struct]) -> _StructFields:
    info = msgspec.inspect.type_info(kind)
    assert isinstance(info, msgspec.inspect.StructType)
    fields = {info.tag_field: None} if info.tag_field else {}
    held = {field.encode_name: _structs_in(field.type) for field in info.fields}
    return _StructFields(
        fields | {name: kinds.pop() if len(kinds) == 1 else None for name, kinds in held.items()},
        {slip: name for name in held for slip in _slips(name)}
        | {_letters(name): name for name in held},
    )


def _structs_in(info: msgspec.inspect.Type) -> set[type[msgspec.Struct]]:
    match info:
        case msgspec.inspect.StructType():
            return {info.cls}
        case msgspec.inspect.ListType():
            return _structs_in(info.item_type)
        case msgspec.inspect.UnionType():
            return {kind for member in info.types for kind in _structs_in(member)}
    return set()


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _slips(name: str) -> list[str]:
    """Two names share one of these if a letter is added, lost, changed or moved."""
    word = _letters(name)
    return [word, *(word[:i] + word[i + 1 :] for i in range(len(word)) if len(word) > 3)]


@functools.lru_cache(1024)
def _misspelt(name: str, kind: type[msgspec.Struct]) -> str | None:
    layout = _layout(kind)
    near = [layout.spellings[slip] for slip in _slips(name) if slip in layout.spellings]
    return next(iter(near or difflib.get_close_matches(name, layout.fields, 1, 0.87)), None)
