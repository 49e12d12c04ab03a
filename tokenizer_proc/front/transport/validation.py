"""Converts a decoded body into an API's struct, and decides about the fields that it lacks.

A null is treated as not given. An unknown field is refused if the caller probably expects it to
change the output, and is otherwise ignored and reported by name.
"""

import difflib
import functools
import re
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from ....protocol.errors import RequestError
from ..bodies import RawBody
from . import json_body

MAX_IGNORED = 64

# Only visible ASCII, which is safe in logs and headers.
RequestId = Annotated[str, msgspec.Meta(pattern="^[!-~]+$(?!\n)", max_length=256)]
Body = TypeVar("Body", bound=msgspec.Struct)

# Options of other engines that Stretto lacks. Each is accepted only with the values listed,
# which leave the output unchanged.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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

_generation_structs: set[type[msgspec.Struct]] = set()
_generation_fields: set[str] = set()


def generation_options(kind: type[Body]) -> type[Body]:
    """Mark a struct of generation options. Marked structs refuse each other's fields.

    A caller who sends `max_new_tokens` to /v1/completions expects it to count, so ignoring it
    would give a wrong answer.
    """
    _generation_structs.add(kind)
    _generation_fields.update(kind.__struct_encode_fields__)
    return kind


def read(raw: RawBody, kind: type[Body]) -> Body:
    body, raw.ignored = parse(decode(raw), kind)
    return body


def decode(raw: RawBody) -> dict[str, Any]:
    """Return the fields. A valid request id is taken first, so that refusals carry it too."""
    fields = json_body.decode(raw.data)
    if not raw.has_request_id and (named := fields.get("request_id") or fields.get("rid")):
        with suppress(msgspec.ValidationError):
            raw.request_id = msgspec.convert(named, RequestId)
    return fields


def parse(fields: dict[str, Any], kind: type[Body]) -> tuple[Body, list[str]]:
    """Return the struct, and the names of the fields that were ignored."""
    ignored: set[str] = set()
    known = _known_fields(fields, kind, "", ignored)
    try:
        return msgspec.convert(known, kind, str_keys=True), sorted(ignored)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        found = re.search(r"\$\.([\w.\[\]]+)", place) or re.search(r"field `(\w+)`", problem)
        param = found[1].removesuffix("[...]") if found else None
        if param and problem.startswith("Invalid enum value"):
            path = re.findall(r"[a-z_]+", param)
            choices = dict.fromkeys(_allowed_values(msgspec.inspect.type_info(kind), path))
            if choices:
                given = problem.removeprefix("Invalid enum value ")[:80]
                problem = f"expected one of {', '.join(map(repr, choices))}, not {given}"
        raise RequestError(f"Invalid `{param}`: {problem[:300]}.", param) from None


def _allowed_values(info: msgspec.inspect.Type, path: list[str]) -> list[Any]:
    """Return the literal values that the field at `path` may have."""
    match info:
        case msgspec.inspect.LiteralType() if not path:
            return list(info.values)
        case msgspec.inspect.StructType() if path:
            named = (field.type for field in info.fields if field.encode_name == path[0])
            return [value for inner in named for value in _allowed_values(inner, path[1:])]
        case msgspec.inspect.ListType():
            return _allowed_values(info.item_type, path)
        case msgspec.inspect.UnionType():
            return [value for member in info.types for value in _allowed_values(member, path)]
    return []


def _known_fields(value: Any, kind: type[msgspec.Struct], path: str, ignored: set[str]) -> Any:
    """Keep the non-null fields that `kind` has, at every level. Add the rest to `ignored`."""
    if isinstance(value, list):
        return [_known_fields(item, kind, path, ignored) for item in value]
    if not isinstance(value, dict):
        return value
    layout = _struct_fields(kind)
    known = {}
    for name, given in value.items():
        if given is None:
            continue
        if name in layout.fields:
            inner = layout.fields[name]
            known[name] = _known_fields(given, inner, f"{path}{name}.", ignored) if inner else given
        elif given not in UNSUPPORTED.get(name, ()) and (field := path + name[:64]) not in ignored:
            _refuse_unless_harmless(name[:64], field, kind)
            ignored.add(field)
            if len(ignored) > MAX_IGNORED:
                raise RequestError(f"The body has more than {MAX_IGNORED} unknown fields.", field)
    return known


def _refuse_unless_harmless(name: str, field: str, kind: type[msgspec.Struct]) -> None:
    if name in UNSUPPORTED:
        raise RequestError(f"`{field}` is not supported, and would change the output.", field)
    if meant := _intended_field(name, kind):
        raise RequestError(f"Unknown field `{field}`. Did you mean `{meant}`?", field)
    if kind.__struct_config__.forbid_unknown_fields:
        raise RequestError(f"Unknown field `{field}`.", field)
    if kind in _generation_structs and name in _generation_fields:
        raise RequestError(f"`{field}` is an option of another route, or another level.", field)


class _StructFields(NamedTuple):
    fields: dict[str, type[msgspec.Struct] | None]  # each field's nested struct, if it has one
    typo_keys: dict[str, str]  # from each of a field's `_typo_keys` to the field


@functools.cache
def _struct_fields(kind: type[msgspec.Struct]) -> _StructFields:
    info = msgspec.inspect.type_info(kind)
    assert isinstance(info, msgspec.inspect.StructType)
    fields = {info.tag_field: None} if info.tag_field else {}
    held = {field.encode_name: _structs_in(field.type) for field in info.fields}
    return _StructFields(
        fields | {name: kinds.pop() if len(kinds) == 1 else None for name, kinds in held.items()},
        {key: name for name in held for key in _typo_keys(name)}
        | {_normalized(name): name for name in held},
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


def _normalized(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _typo_keys(name: str) -> list[str]:
    """Return the normalized name, and its variants with one letter deleted.

    Two names share one of these if they differ by one added, lost, changed or moved letter.
    """
    word = _normalized(name)
    return [word, *(word[:i] + word[i + 1 :] for i in range(len(word)) if len(word) > 3)]


@functools.lru_cache(1024)
def _intended_field(name: str, kind: type[msgspec.Struct]) -> str | None:
    """Return the field of which `name` is probably a misspelling."""
    layout = _struct_fields(kind)
    near = [layout.typo_keys[key] for key in _typo_keys(name) if key in layout.typo_keys]
    return next(iter(near or difflib.get_close_matches(name, layout.fields, 1, 0.87)), None)
