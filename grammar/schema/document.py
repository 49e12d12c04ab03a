"""A user's schema: its subschemas, their keywords under every draft's names, and its references."""

import functools
import re
from typing import Annotated, Any
from urllib.parse import unquote, urldefrag, urljoin

import msgspec

from ...protocol.errors import RequestError
from ..syntax import Unenforceable

Count = Annotated[int, msgspec.Meta(ge=0)]
Schema = dict[str, Any] | bool


class Keywords(msgspec.Struct, rename="camel"):
    """Every keyword that can make an instance invalid. All others only annotate."""

    ref: str | None = msgspec.field(default=None, name="$ref")
    dynamic_ref: str | None = msgspec.field(default=None, name="$dynamicRef")
    recursive_ref: str | None = msgspec.field(default=None, name="$recursiveRef")
    type: str | list[str] | None = None
    enum: list[Any] | None = None
    const: Any = msgspec.UNSET
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: bool | int | float = False  # a flag in draft 4
    exclusive_maximum: bool | int | float = False
    multiple_of: int | float | None = None
    min_length: Count = 0
    max_length: Count | None = None
    pattern: str | None = None
    format: str | None = None
    items: Schema | list[Schema] = True  # a list before 2020-12
    prefix_items: list[Schema] = []
    additional_items: Schema = True
    min_items: Count = 0
    max_items: Count | None = None
    unique_items: bool = False
    contains: Schema | None = None
    min_contains: Count = 1
    max_contains: Count | None = None
    unevaluated_items: Schema = True
    properties: dict[str, Schema] = {}
    pattern_properties: dict[str, Schema] = {}
    additional_properties: Schema = True
    property_names: Schema = True
    required: list[str] = []
    min_properties: Count = 0
    max_properties: Count | None = None
    dependencies: dict[str, Schema | list[str]] = {}
    dependent_required: dict[str, list[str]] = {}
    dependent_schemas: dict[str, Schema] = {}
    unevaluated_properties: Schema = True
    all_of: list[Schema] = []
    any_of: list[Schema] | None = None
    one_of: list[Schema] | None = None
    not_: Schema | None = msgspec.field(default=None, name="not")
    if_: Schema | None = msgspec.field(default=None, name="if")
    then: Schema = True
    else_: Schema = msgspec.field(default=True, name="else")


ASSERTIONS = frozenset(Keywords.__struct_encode_fields__)
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependencies"}
SIZES = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
MAX_SIZE = 10**8  # larger than any reply, and small enough for the engines' counters
DATA = {"enum", "const", "default", "examples"}


def refusal(pointer: str, why: str) -> Unenforceable:
    """The error for a keyword that can't be enforced. `pointer` ends with that keyword."""
    keyword = pointer.rpartition("/")[2]
    error = Unenforceable(f"the keyword {keyword!r} at {pointer} can't be enforced: {why}")
    error.pointer = pointer
    return error


def pointer_to(base: str, *path: str | int) -> str:
    return base + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _is_absent(keyword: str, value: Any) -> bool:
    """A null keyword counts as not given, like a null option, unless null is its value."""
    return value is None and keyword != "const"


def without_nulls(schema: Any) -> Any:
    """The same schema for a validator that takes a null keyword for a malformed one."""
    if isinstance(schema, list):
        return list(map(without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if not _is_absent(key, value)}
    for key in kept.keys() - DATA:
        if key in NAMED_SCHEMAS and isinstance(kept[key], dict):
            kept[key] = {name: without_nulls(inner) for name, inner in kept[key].items()}
        else:
            kept[key] = without_nulls(kept[key])
    return kept


class Node:
    """One subschema. Nodes compare by identity, and a document has one for each JSON pointer."""

    def __init__(self, document: "Document", value: Any, pointer: str) -> None:
        self.document = document
        self.value = value
        self.pointer = pointer

    def child(self, *path: str | int) -> "Node":
        value = self.value
        for step in path:
            value = value[step]
        return self.document.node(value, pointer_to(self.pointer, *path))

    @functools.cached_property
    def asserted(self) -> dict[str, Any]:
        if not isinstance(self.value, dict | bool):
            raise RequestError(f"invalid schema at {self.pointer}: expected an object or a boolean")
        if isinstance(self.value, bool):
            return {} if self.value else {"enum": []}
        return {k: v for k, v in self.value.items() if k in ASSERTIONS and not _is_absent(k, v)}

    @functools.cached_property
    def keywords(self) -> Keywords:
        whole = {k: int(v) for k, v in self.asserted.items() if type(v) is float and v.is_integer()}
        given = self.asserted | whole
        given |= {k: min(given[k], MAX_SIZE) for k in SIZES & given.keys() if type(given[k]) is int}
        try:
            return msgspec.convert(given, Keywords)
        except msgspec.ValidationError as error:
            raise RequestError(f"invalid schema at {self.pointer}: {error}") from None

    def target(self) -> "Node":
        return self.document.resolve(self)


class Document:
    def __init__(self, schema: Any, pointer: str = "#") -> None:
        draft = str(schema.get("$schema")) if isinstance(schema, dict) else ""
        if re.search("draft-0[0-3]", draft):
            raise RequestError(f"the '$schema' at {pointer}/$schema is older than draft 4")
        self._ref_hides_id = bool(re.search("draft-0[4-7]", draft))
        self._id = "id" if "draft-04" in draft else "$id"
        self._nodes: dict[str, Node] = {}
        self._bases: dict[str, str] = {}  # the base URL of each subschema with a $ref, by pointer
        self.root = self.node(schema, pointer)

    def node(self, value: Any, pointer: str) -> Node:
        if pointer not in self._nodes:
            self._nodes[pointer] = Node(self, value, pointer)
        return self._nodes[pointer]

    def resolve(self, node: Node) -> Node:
        ref, named = node.keywords.ref or "", self._named
        url, fragment = urldefrag(_join(self._bases.get(node.pointer, ""), ref))
        if fragment and not fragment.startswith("/"):
            found = named.get(f"{url}#{fragment}")
        else:
            found = named.get(url)
            for step in unquote(fragment).split("/")[1:]:
                found = found and _step(found, step.replace("~1", "/").replace("~0", "~"))
        if found is None:
            where = f"the '$ref' at {node.pointer}/$ref"
            raise RequestError(f"{where} names nothing in this schema, and nothing is fetched")
        return found

    @functools.cached_property
    def _named(self) -> dict[str, Node]:
        """Subschemas by the URLs that their ids and anchors give them."""
        named: dict[str, Node] = {}
        stack = [(self.root.value, self.root.pointer, "https://schema.invalid/", False)]
        for value, pointer, base, is_map in stack:
            if isinstance(value, dict) and not is_map:
                own = value.get(self._id)
                ignored = self._ref_hides_id and "$ref" in value and pointer != self.root.pointer
                url = _join(base, own) if isinstance(own, str) and not ignored else base
                base = urldefrag(url).url
                anchors = [
                    f"{base}#{value[k]}" for k in ("$anchor", "$dynamicAnchor") if k in value
                ]
                for name in (base, url, *anchors):
                    if name not in named:
                        named[name] = self.node(value, pointer)
                if "$ref" in value:
                    self._bases[pointer] = base
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(inner, dict | list) and (is_map or key not in DATA):
                    holds_schemas = not is_map and key in NAMED_SCHEMAS
                    stack.append((inner, pointer_to(pointer, key), base, holds_schemas))
        return named


def _join(base: str, ref: str) -> str:
    try:
        return base + ref if ref.startswith("#") else urljoin(base, ref)  # urljoin drops a urn:
    except ValueError:
        return ""


def _step(node: Node, step: str) -> Node | None:
    if isinstance(node.value, list) and step.isdecimal() and int(step) < len(node.value):
        return node.child(int(step))
    return node.child(step) if isinstance(node.value, dict) and step in node.value else None
