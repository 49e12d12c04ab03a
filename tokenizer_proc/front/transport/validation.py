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
MAX_TOOLS = 16_384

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
    "spaces_between_special_tokens": (False,),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    **dict.fromkeys(
        """
        audio audio_data chat_template custom_logit_processor custom_params
        disable_additional_properties dry_multiplier dynatemp_range early_stopping echo functions
        grammar guided_whitespace_pattern image_data input_embeds logits_processors lora_path
        lora_request max_output_tokens mirostat mm_processor_kwargs n_predict no_repeat_ngram_size
        prompt_embeds repeat_penalty repetition_detection return_hidden_states return_routed_experts
        session_params stop_regex stop_sequences suffix top_a top_n_sigma
        use_beam_search video_data vllm_xargs web_search_options whitespace_pattern xtc_probability
        """.split(),  # noqa: SIM905
        (False, "", [], {}),
    ),
}

# With any other value, these are only named as ignored. The peers' default for this one is true,
# and their tokenizers from tokenizer.json add no spaces either.
WITHOUT_EFFECT = {"spaces_between_special_tokens"}

_Kinds = dict[str | int | None, type[msgspec.Struct]]  # by their tag in `type`; None if untagged


class Tolerance(NamedTuple):
    """What a dialect ignores and names where the others refuse, and what it alone refuses."""

    any_field: bool = False  # every unknown field, even a likely typo
    left_out: dict[str, str] = {}  # by a list's path, such as "tools.": a regex of item types
    limits_tools: bool = False  # to `MAX_TOOLS`, summed over all lists named `tools`


STRICT = Tolerance()

_generation_structs: set[type[msgspec.Struct]] = set()
_generation_fields: set[str] = set()


def generation_options(kind: type[Body]) -> type[Body]:
    """Mark a struct of generation options. Marked structs refuse each other's fields.

    A caller who sends `max_new_tokens` to /v1/completions expects it to count, so ignoring it
    would give a wrong answer.
    """
    _generation_fields.update(kind.__struct_encode_fields__)
    return refuses_generation_options(kind)


def refuses_generation_options(kind: type[Body]) -> type[Body]:
    """Like `generation_options`, but the other structs go on ignoring this one's own fields."""
    _generation_structs.add(kind)
    return kind


def read(raw: RawBody, kind: type[Body], tolerance: Tolerance = STRICT) -> Body:
    body, raw.ignored = parse(decode(raw), kind, tolerance)
    return body


def read_optional(raw: RawBody, kind: type[Body]) -> Body:
    """For a route that clients also call without a body."""
    return read(raw, kind) if raw.data else kind()


def decode(raw: RawBody) -> dict[str, Any]:
    """Return the fields. A valid request id is taken first, so that refusals carry it too."""
    fields = json_body.decode(raw.data)
    if not raw.has_request_id and (named := fields.get("request_id") or fields.get("rid")):
        with suppress(msgspec.ValidationError):
            raw.request_id = msgspec.convert(named, RequestId)
    return fields


def parse(
    fields: dict[str, Any], kind: type[Body], tolerance: Tolerance = STRICT
) -> tuple[Body, list[str]]:
    """Return the struct, and the names of the fields that were ignored."""
    sorter = _Sorter(tolerance)
    known = sorter.known(fields, {None: kind}, "")
    try:
        return msgspec.convert(known, kind, str_keys=True), sorted(sorter.ignored)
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


class _Sorter:
    """Sorts a body's fields, at every level, into those that its struct has and the others."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._tools = 0
        self.ignored: set[str] = set()

    def known(self, value: Any, kinds: _Kinds, path: str) -> Any:
        """Return `value` without its nulls, its unknown fields and its left-out items."""
        if isinstance(value, list):
            if self._tolerance.limits_tools and path.endswith("tools."):
                self._count_tools(len(value))
            kept = (item for item in value if not self._leaves_out(item, kinds, path))
            return [self.known(item, kinds, path) for item in kept]
        if not isinstance(value, dict):
            return value
        kind = _kind_of(value, kinds, path)
        fields, known = _struct_fields(kind).fields, {}
        for name, given in value.items():
            if given is None:
                continue
            if name in fields:
                inner = fields[name]
                known[name] = self.known(given, inner, f"{path}{name}.") if inner else given
            elif given not in UNSUPPORTED.get(name, ()):
                field = path + name[:64]
                if field not in self.ignored and not self._tolerance.any_field:
                    _refuse_unless_harmless(name[:64], field, kind)
                self._ignore(field)
        if None not in kinds:
            known["type"] = kind.__struct_config__.tag
        return known

    def _count_tools(self, more: int) -> None:
        self._tools += more
        if self._tools > MAX_TOOLS:
            raise RequestError(f"The body has more than {MAX_TOOLS} tools.", "tools")

    def _leaves_out(self, item: Any, kinds: _Kinds, path: str) -> bool:
        pattern = self._tolerance.left_out.get(path)
        if not (pattern and isinstance(item, dict) and isinstance(tag := item.get("type"), str)):
            return False
        if left_out := tag not in kinds and len(tag) <= 64 and bool(re.fullmatch(pattern, tag)):
            self._ignore(path + tag)
        return left_out

    def _ignore(self, field: str) -> None:
        if len(self.ignored) < MAX_IGNORED:
            self.ignored.add(field)
        elif field not in self.ignored and not self._tolerance.any_field:
            raise RequestError(f"The body has more than {MAX_IGNORED} unknown fields.", field)


def _kind_of(value: dict[str, Any], kinds: _Kinds, path: str) -> type[msgspec.Struct]:
    """Pick a union's struct by `type`. An object without one is of the union's first."""
    if None in kinds or (tag := value.get("type")) is None:
        return next(iter(kinds.values()))
    if not (isinstance(tag, str) and tag in kinds):
        choices, field = ", ".join(map(repr, kinds)), f"{path}type"
        raise RequestError(f"Invalid `{field}`: expected one of {choices}, not {tag!r:.80}.", field)
    return kinds[tag]


def _refuse_unless_harmless(name: str, field: str, kind: type[msgspec.Struct]) -> None:
    if name in WITHOUT_EFFECT:
        return
    if name in UNSUPPORTED:
        raise RequestError(f"`{field}` is not supported, and would change the output.", field)
    if meant := _intended_field(name, kind):
        raise RequestError(f"Unknown field `{field}`. Did you mean `{meant}`?", field)
    if kind.__struct_config__.forbid_unknown_fields:
        raise RequestError(f"Unknown field `{field}`.", field)
    if kind in _generation_structs and name in _generation_fields:
        raise RequestError(f"`{field}` is an option of another route, or another level.", field)


class _StructFields(NamedTuple):
    fields: dict[str, _Kinds]  # the structs that each field may hold
    typo_keys: dict[str, str]  # from each of a field's `_typo_keys` to the field


@functools.cache
def _struct_fields(kind: type[msgspec.Struct]) -> _StructFields:
    info = msgspec.inspect.type_info(kind)
    assert isinstance(info, msgspec.inspect.StructType)
    fields: dict[str, _Kinds] = {info.tag_field: {}} if info.tag_field else {}
    held = {field.encode_name: _structs_in(field.type) for field in info.fields}
    return _StructFields(
        fields | held,
        {key: name for name in held for key in _typo_keys(name)}
        | {_normalized(name): name for name in held},
    )


def _structs_in(info: msgspec.inspect.Type) -> _Kinds:
    match info:
        case msgspec.inspect.StructType():
            return {info.tag: info.cls}
        case msgspec.inspect.ListType():
            return _structs_in(info.item_type)
        case msgspec.inspect.UnionType():
            return {tag: kind for each in info.types for tag, kind in _structs_in(each).items()}
    return {}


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
