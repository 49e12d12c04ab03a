"""Grammars of schemas, against jsonschema."""

import ipaddress
import json
import os
import random
import uuid
from datetime import datetime
from decimal import Decimal

import pytest
import regex
from grammar_walks import schema_errors

from stretto.grammar.schema.document import ASSERTIONS
from stretto.grammar.validation import validate
from stretto.protocol.errors import RequestError
from stretto.protocol.options import Constraint

ROUNDS = int(os.environ.get("STRETTO_TEST_SCHEMAS", "120"))
DRAFT4 = "http://json-schema.org/draft-04/schema#"
KEYS = ["a", "b", "ab", "é"]
SCALARS = [None, True, False, -3, 0, 1, 2, 6, 0.5, -2.25, "", "a", "ab", "b\n", 'é"', "abab"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PATTERNS = ["^a", "b$", "^(ab)*$", "[^a]", "^.{2}$"]


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def some(choices, most):
        return rng.sample(choices, rng.randint(1, most))

    plain = {
        "type": lambda: some(TYPES, 3),
        "enum": lambda: some([*SCALARS, [1], {"a": 1}], 6),
        "required": lambda: some(KEYS, 2),
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([1, 3, 0.25]),
        **dict.fromkeys(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
            lambda: rng.choice([-2.25, 0, 0.5, 2]),
        ),
        **dict.fromkeys(
            [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")],
            lambda: rng.randint(0, 2),
        ),
    }
    nesting = {
        "properties": lambda: {key: inner() for key in some(KEYS, 3)},
        "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS, 2)},
        "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS, 2)},
        "dependentSchemas": lambda: {rng.choice(KEYS): inner()},
        **dict.fromkeys(
            ["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner() for _ in some(KEYS, 3)]
        ),
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains", "propertyNames"], inner),
        "additionalProperties": inner,
    }
    if depth < 3 and rng.random() < 0.15:
        return rng.random() < 0.5
    makers = plain | nesting if depth else plain
    return {name: makers[name]() for name in some(list(makers), 2 + depth)}


def random_value(rng, depth=2):
    kind = rng.randrange(3 if depth else 1)
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:  # one key at most, since the order of keys is not free
        keys = rng.sample([*KEYS, "z"], rng.randrange(2))
        return {key: random_value(rng, depth - 1) for key in keys}
    return rng.choice(SCALARS)


def test_random_schemas_agree_with_jsonschema(each):
    compiled = finished = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        schema = random_schema(rng)
        texts = [json.dumps(random_value(rng), ensure_ascii=False) for _ in range(25)]
        valid = [text for text in texts if not schema_errors(schema, text)]
        try:
            grammar = each.grammar("json_schema", schema)
        except RequestError as error:
            assert "can't" in str(error) or ("no text" in str(error) and not valid), schema
            continue
        compiled += 1
        assert each.accepted(grammar, texts) == valid, schema
        for walk in (each.walker.walk(grammar, seed * 10 + n, steps=120) for n in range(4)):
            assert not walk.error, (schema, walk.text)
            assert not (walk.finished and schema_errors(schema, walk.text)), (schema, walk.text)
            finished += walk.finished
    assert compiled > ROUNDS * (0.4 if each.backend == "xgrammar" else 0.7)
    assert finished > 2 * compiled


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


INTEGER = {"type": "integer"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
CASES = [  # a schema, texts that it takes, and texts that it doesn't
    (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2},
        ["[1,2]"],
        ["[1]", "[1,2,3]"],
    ),
    ({"allOf": [{"type": "integer", "minimum": 70}, {"maximum": 72}]}, ["70", "72"], ["69", "73"]),
    (
        {"type": "string", "maxLength": 2},
        [r'"\n\ud83e\udd89"', '"é雪"'],
        ['"\t"', r'"\n\n\n"', r'"\ud83e"'],
    ),
    ({"type": "string", "pattern": r"^\d{2}$"}, ['"12"'], ['"١٢"', r'"12\n"']),
    ({"type": "string", "pattern": '^a|"$'}, ['"ax"', r'"x\""'], ['"xa"', '"x""']),
    ({"properties": {"a": INTEGER}}, ['{"a":1,"b":""}'], [r'{"\u0061":""}', '{"a":1,"a":""}']),
    ({"exclusiveMaximum": 1, "type": "number"}, ["0.999", "-1e5"], ["1.0", "0." + "9" * 20, "1e0"]),
    ({"$schema": DRAFT4, "minimum": 1, "exclusiveMinimum": True}, ["2", "1.5"], ["1"]),
    ({"items": [INTEGER], "additionalItems": False}, ["[1]", "[]"], ["[1,2]", '["a"]']),
    ({"dependencies": {"a": ["b"]}}, ['{"a":1,"b":1}', '{"b":1}'], ['{"a":1}']),
    ({"multipleOf": 0.25}, ["0.5", "-1.75", "2.0"], ["0.3", "0.255"]),
    ({"maxItems": 2**63, "minLength": 1, "maxLength": 0}, ["[1]"], ['""', '"a"']),
    ({"properties": {"a": {}}, "minProperties": 2}, ['{"a":1,"b":1}'], ['{"b":1,"b":1}']),
    ({"format": "date"}, ['"2024-02-29"', "1"], ['"2023-02-29"', '"2024-04-31"']),
    ({"format": "semver", "$defs": {"unused": {"uniqueItems": True}}}, ['"x"'], ["x"]),
    (TREE, ['{"kids":[{"kids":[]}]}'], ['{"kids":[{"kids":[1]}]}']),
    ({"items": {"$ref": "#x"}, "$defs": {"d": {"$anchor": "x", "const": 1}}}, ["[1]"], ["[2]"]),
    (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        ['{"a":1}'],
        ['{"b":1}'],
    ),
    ({"properties": {"a": closed(x={"$ref": "#/properties/a"})}}, ["{}"], ['{"a":{"x":{}}}']),
]
LLGUIDANCE_CASES = [
    ({"type": "string", "pattern": "^z+$", "maxLength": 3}, ['"zzz"'], ['"zzzz"', '""']),
    ({"pattern": r"^(?=.*\d)(?!x)\w+$"}, ['"a1"'], ['"ab"', '"x1"']),
    ({"items": {"enum": ["a", 1]}, "uniqueItems": True}, ['[1,"a"]', "[]"], ["[1,1]", "[1,1.0]"]),
    ({"multipleOf": 0.01, "minimum": 0}, ["0.07", "3"], ["0.075", "-1"]),
    ({"not": {"additionalProperties": INTEGER}}, ['{"a":1,"b":""}'], ['{"a":"","a":1}']),
]


def check_case(bench, schema, good, bad):
    assert bench.accepted(bench.grammar("json_schema", schema), good + bad) == good


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_enforced_by_both(each, schema, good, bad):
    check_case(each, schema, good, bad)


@pytest.mark.parametrize(("schema", "good", "bad"), LLGUIDANCE_CASES)
def test_what_xgrammar_refuses_goes_to_llguidance(bench_of, schema, good, bad):
    check_case(bench_of("auto"), schema, good, bad)
    if "not" not in schema:
        with pytest.raises(RequestError, match=r"XGrammar can't enforce .* \(at #"):
            bench_of("xgrammar").grammar("json_schema", schema)


def test_number_bounds(each):
    rng = random.Random(0)

    def number():
        return Decimal(rng.randint(-1200, 1200)).scaleb(-rng.randrange(4))

    for _ in range(60):
        low, high = sorted([number(), number()])
        schema = {"type": "number", "minimum": float(low), "exclusiveMaximum": float(high)}
        near = [edge + Decimal(n).scaleb(-4) for edge in (low, high) for n in (-1, 0, 1)]
        values = [low, high, *near, *(number() for _ in range(30))]
        inside = [f"{value:f}" for value in values if low <= value < high]
        assert (
            each.accepted(each.grammar("json_schema", schema), map("{:f}".format, values)) == inside
        )


@pytest.mark.parametrize(
    ("name", "good", "parse"),
    [
        ("date-time", "2024-02-29T23:59:59.5+01:00", lambda s: datetime.fromisoformat(s.upper())),
        ("ipv4", "10.0.0.255", ipaddress.IPv4Address),
        ("ipv6", "::ffff:1.2.3.4", ipaddress.IPv6Address),
        ("uuid", "2eb8aa08-aa98-11ea-b4aa-73b441d16380", uuid.UUID),
        ("regex", r"^(?:[a-z0-9_-]{2,8}|\d+)\.json$", regex.compile),
    ],
)
def test_formats_give_what_a_parser_reads(auto, name, good, parse):
    grammar = auto.grammar("json_schema", {"type": "string", "format": name})
    assert auto.engines.accepts(grammar, json.dumps(good))
    walks = [walk for seed in range(60) if (walk := auto.walker.walk(grammar, seed)).finished]
    assert len(walks) > 30
    for walk in walks:
        parse(json.loads(walk.text))


def test_required_keys_keep_their_order_and_optional_ones_are_free(auto):
    schema = {"properties": {"why": {}, "note": {}, "answer": {}}, "required": ["why", "answer"]}
    orders = ["why answer", "note why answer", "why answer note other"]
    refused = ["answer why", "other why answer", "why note note answer", "why"]
    good, bad = (
        ["{" + ",".join(f'"{k}":0' for k in o.split()) + "}" for o in x] for x in (orders, refused)
    )
    check_case(auto, schema, good, bad)


def test_whitespace_is_bounded(each):
    schema, value = closed(k={"items": INTEGER}), {"k": [1, 2]}
    tight = json.dumps(value, separators=(",", ":"))
    spaced = [json.dumps(value), json.dumps(value, indent=4)]
    runs = ['{\n\n"k":1}', '{  "k":1}', " " + tight, tight + "\n", json.dumps(value, indent=30)]
    texts = [tight, *spaced, *runs]
    assert each.accepted(each.grammar("json_schema", schema), texts) == [tight, *spaced]
    assert each.accepted(each.grammar("json_schema", schema, compact=True), texts) == [tight]


UNIQUE = {"type": "array", "items": INTEGER, "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(**{"a/b": UNIQUE}), "'uniqueItems' at #/properties/a~1b/uniqueItems"),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"pattern": r"(a)\1"}}}, "at #/$defs/x/pattern"),
        ({"not": {"multipleOf": 2}}, "'multipleOf' at #/not/multipleOf"),
        ({"minProperties": 2}, "'minProperties' at #/minProperties"),
        ({"contains": INTEGER, "maxContains": 1}, "'maxContains' at #/maxContains"),
        ({"items": {"$ref": "other.json"}}, "'$ref' at #/items/$ref names nothing"),
        ({"$ref": "#"}, "leads back to it"),
        ({"items": {"minLength": "3"}}, "invalid schema at #/items"),
        ({"type": "text"}, "unknown type 'text'"),
        ({"pattern": "[a-"}, "invalid schema at #/pattern"),
        ([], "expected an object"),
        (closed(a={"$ref": "#"}), "no text can satisfy"),
        ({"type": "string", "pattern": "^a{3}$", "maxLength": 2}, "no text can satisfy"),
    ],
)
def test_refusals_name_the_cause(auto, schema, message):
    with pytest.raises(RequestError) as caught:
        auto.grammar("json_schema", schema)
    assert message in str(caught.value)
    assert caught.value.failure.status == 400


def test_lenient_enforces_the_rest_and_validation_catches_the_remainder(auto):
    assert not auto.choose("json_schema", INTEGER, lenient=True)[0].unenforced
    schema = closed(ids=UNIQUE, n={"type": "integer", "not": {"multipleOf": 2}})
    grammar_source, grammar = auto.choose("json_schema", schema, lenient=True)
    good, repeated, wrong = (f'{{"ids":{ids},"n":1}}' for ids in ("[1,2]", "[1,1]", '["a"]'))
    assert set(grammar_source.unenforced) == {
        "#/properties/ids/uniqueItems",
        "#/properties/n/not/multipleOf",
    }
    assert auto.accepted(grammar, [good, repeated, wrong]) == [good, repeated]
    constraint = Constraint("json_schema", json.dumps(schema), lenient=True)
    validate(constraint, good)
    with pytest.raises(RequestError, match=r"#/ids fails .* at #/properties/ids/uniqueItems"):
        validate(constraint, repeated)
    with pytest.raises(RequestError, match="not JSON"):
        validate(constraint, "NaN")


def test_validation_reads_no_other_document(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    schema = {"$ref": (tmp_path / "any.json").as_uri()}
    with pytest.raises(RequestError, match="can't be checked"):
        validate(Constraint("json_schema", json.dumps(schema), lenient=True), "1")


def test_a_null_keyword_is_absent_unless_null_is_its_value(auto):
    nulls = dict.fromkeys(ASSERTIONS - {"const"})
    properties = {"const": nulls | {"type": "integer", "minimum": 3}, "maximum": {"const": None}}
    schema = nulls | {"type": "object", "properties": properties}
    good = ['{"const":99,"maximum":null}', "{}"]
    bad = ['{"const":2}', '{"maximum":1}']
    assert auto.accepted(auto.grammar("json_schema", schema), good + bad) == good
    constraint = Constraint("json_schema", json.dumps(schema), lenient=True)
    for text in good:
        validate(constraint, text)
    for text in bad:
        with pytest.raises(RequestError, match="fails the keyword"):
            validate(constraint, text)
