"""The JSON types of a tool's parameters, for formats that write `1` and `"1"` alike."""

import functools
import json
import re
from typing import Any

import msgspec

Types = tuple[str, ...]

ANY_TYPE: Types = ("string", "number", "boolean", "null", "object", "array")
OTHER_KEYS = ""  # in a table of types, the entry for the keys that it doesn't list
MAX_DEPTH = 16

_EVERY_TYPE = frozenset([*ANY_TYPE, "integer"])
_TYPE_OF = {
    str: {"string"},
    int: {"integer"},
    float: {"integer", "number"},
    bool: {"boolean"},
    type(None): {"null"},
    dict: {"object"},
    list: {"array"},
}
# Templates print values with Jinja, so models learn Python's words too.
_WORDS = {
    **dict.fromkeys(("true", "True"), ("boolean", "true")),
    **dict.fromkeys(("false", "False"), ("boolean", "false")),
    **dict.fromkeys(("null", "None"), ("null", "null")),
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)((?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")


def scalar_json(word: str, types: Types) -> str | None:
    """Return the JSON of a number, a boolean or a null, if the word is one of the `types`."""
    if number := _NUMBER.fullmatch(word):
        return word if "number" in types or ("integer" in types and not number[1]) else None
    kind, source = _WORDS.get(word, ("", None))
    return source if kind in types else None


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pack_types(by_tool: dict[str, dict[str, Types]]) -> bytes:
    return msgspec.msgpack.encode(by_tool) if by_tool else b""


@functools.lru_cache(maxsize=64)
def unpack_types(packed: bytes) -> dict[str, dict[str, Types]]:
    return msgspec.msgpack.decode(packed, type=dict[str, dict[str, Types]]) if packed else {}


def parameter_types(schema: dict[str, Any]) -> dict[str, Types]:
    """Return the types that a tool's schema allows for each parameter.

    This reads only the usual keywords. A grammar is given the same table, and allows no value that
    a parser would then misread.
    """
    reader, table = _TypeReader(schema), dict[str, frozenset[str]]()
    parts, seen = [schema], {id(schema)}
    for part in parts:
        listed = _member(part, "properties", dict)
        if "additionalProperties" in part and "patternProperties" not in part and part is schema:
            table[OTHER_KEYS] = reader.types(part["additionalProperties"])
        for key, value in listed.items():
            if part is schema or key not in _member(schema, "properties", dict):
                table[key] = table.get(key, frozenset()) | reader.types(value)
        branches = (b for word in ("allOf", "anyOf", "oneOf") for b in _member(part, word, list))
        for inner in (reader.target(part), *branches):
            if isinstance(inner, dict) and id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)
    return {
        key: tuple(sorted(types - {"integer"} if "number" in types else types))
        for key, types in table.items()
    }


class _TypeReader:
    """Malformed parts of a schema allow any type: only a grammar's compiler refuses them."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._known: dict[int, frozenset[str]] = {}

    def types(self, schema: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return _EVERY_TYPE
        if id(schema) not in self._known:
            self._known[id(schema)] = self._read(schema, depth + 1) or _EVERY_TYPE
        return self._known[id(schema)]

    def target(self, schema: dict[str, Any]) -> Any:
        """Return what the schema's `$ref` points to."""
        first, *path = _member(schema, "$ref", str).split("/")
        found = self._root if first == "#" else None
        for step in path:
            step = step.replace("~1", "/").replace("~0", "~")
            found = found.get(step) if isinstance(found, dict) else None
        return found

    def _read(self, schema: dict[str, Any], depth: int) -> frozenset[str]:
        types = self.types(self.target(schema), depth)
        if named := _member(schema, "type", list) or _member(schema, "type", str).split():
            types &= {*map(str, named), *(["integer"] if "number" in named else [])}
        if values := [schema["const"]] if "const" in schema else _member(schema, "enum", list):
            types &= {name for value in values for name in _TYPE_OF[type(value)]}
        for part in _member(schema, "allOf", list):
            types &= self.types(part, depth)
        for word in ("anyOf", "oneOf"):
            if branches := _member(schema, word, list):
                types &= {name for branch in branches for name in self.types(branch, depth)}
        return types


def _member(schema: dict[str, Any], key: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(key), kind) else kind()
