"""Steered random walks end within their budgets, and jsonschema and `re` judge what they spell."""

import itertools
import re

import numpy as np
import pytest
from grammar_walks import schema_errors

from stretto.grammar.completion.costs import CompletionCosts, run
from stretto.grammar.completion.steering import Steering
from stretto.protocol.errors import RequestError


def strings(**keywords):
    return {"type": "array", "items": {"type": "string", **keywords}, "minItems": 2}


TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#"}}, "id": {"const": "leaf"}},
    "required": ["children", "id"],
    "additionalProperties": False,
}
FOR_BOTH_ENGINES = [
    {},
    TREE,
    strings(minLength=3, maxLength=9),
    strings(format="date-time"),
    strings(pattern="^[é雪🦉]{2,}x$"),
    {"type": "array", "items": {"type": "number", "minimum": 1000.5, "maximum": 1e6}},
    {"type": "array", "contains": {"const": "needle"}, "prefixItems": [{"type": "boolean"}]},
    {"type": "object", "properties": {"a": {"const": "x" * 60}, "b": {}}, "required": ["b"]},
    {
        "anyOf": [
            {"type": "array", "prefixItems": [{}, {"const": c * 9}], "minItems": 2} for c in "pq"
        ]
    },
]
FOR_LLGUIDANCE = [
    strings(pattern="^(?=.*[A-Z])(?=.*\\d).+$", minLength=8, maxLength=12),
    strings(format="email", maxLength=12),
    {"type": "array", "items": {"type": "integer", "multipleOf": 997, "minimum": 1}},
    {
        "type": "array",
        "items": {"type": "number", "multipleOf": 0.37, "minimum": -50, "maximum": 1e8},
        "minItems": 2,
    },
    {
        "type": "array",
        "items": {"enum": [1, 10, "a", "long one"]},
        "uniqueItems": True,
        "minItems": 3,
    },
    {"type": "object", "properties": {k: {"type": "null"} for k in "abc"}, "required": ["c", "a"]},
    {"type": "object", "properties": {k: {"type": "null"} for k in "abc"}, "minProperties": 2},
]


def assert_walks_end(bench, schema, **options):
    source, grammar = bench.choose("json_schema", schema, completes=True, **options)
    for seed, spare in enumerate((0, 1, 2, 5, 12, 30, 70)):
        walk = bench.walker.steered(source, grammar, seed, spare)
        text = options.get("prefill", "") + walk.text
        assert (walk.finished, schema_errors(schema, text)) == (True, []), text


@pytest.mark.parametrize("schema", FOR_BOTH_ENGINES)
def test_every_walk_ends_with_a_valid_value(each, schema):
    assert_walks_end(each, schema)


@pytest.mark.parametrize("schema", FOR_LLGUIDANCE)
def test_so_it_does_under_several_conditions(auto, schema):
    assert_walks_end(auto, schema)


def test_with_a_real_vocabulary_and_a_prefill(bench_of):
    assert_walks_end(bench_of("auto", byte_level=True), TREE, prefill='{"children": [{"child')


def test_after_an_escape_that_only_xgrammar_allows(bench_of):
    schema = {"type": "object", "properties": {"ab": {}}}
    assert_walks_end(bench_of("xgrammar"), schema, prefill='{"ax\\/\\u00e')


def test_a_walk_may_nest_to_any_depth(auto):
    schema = {"type": "array", "items": {"$ref": "#"}}
    source, grammar = auto.choose("json_schema", schema, completes=True, prefill="[" * 1100)
    walk = auto.walker.steered(source, grammar, 0, 9)
    assert (walk.finished, walk.text.count("]") - walk.text.count("[")) == (True, 1100)


@pytest.mark.parametrize(
    "pattern",
    [
        "(d|bb)+c{2}",
        "d*b(cd|c{3})?",
        "(d?b?)*ccc|b{4}",
        "(db)*dc",
        "(|b|bc|bcd|c+d)(dc|d|ccb)+",
    ],
)
def test_a_token_stays_exactly_if_some_text_after_it_fits(each, pattern):
    """Against all texts. Each token is one letter."""
    source, grammar = each.choose("regex", pattern, completes=True)
    texts = ("".join(t) for n in range(7) for t in itertools.product("dbc", repeat=n))
    valid = [text for text in texts if re.fullmatch(pattern, text)]
    assert source.completion.fewest_tokens == len(valid[0]) + 1
    for start in {text[:n] for text in valid for n in range(7)}:
        matcher, output = grammar.matcher(), np.array(each.ids(*start), int)
        assert matcher.advance(output.tolist())
        each.walker.allowed(matcher)
        mask = each.walker.mask
        if narrowed := run(
            Steering(source.completion, 7, each.walker.costs).narrow(output, mask[0])
        ):
            mask[0] = narrowed.bits
        allowed = {each.engines.vocabulary.tokens[i].decode() for i in each.walker.ids_in_mask()}
        assert allowed == {text[len(start) :][:1] for text in valid if text.startswith(start)}


def test_far_from_the_limit_no_grammar_is_followed(auto):
    source, _ = auto.choose("json_schema", {"type": "object"}, completes=True)
    steering = Steering(source.completion, 4096, auto.walker.costs)
    assert steering.free_tokens(np.array(auto.ids('{"a":'))) > 100
    assert not steering.free_tokens(np.array(auto.ids('{"a":' + "[" * 2044)))


def test_one_byte_does_not_visit_all_of_a_large_enum(auto):
    """A state is built within one step of the worker, while all other requests wait."""
    words = [f"w{i}" for i in range(2000)]
    source, _ = auto.choose("json_schema", {"enum": words}, completes=True)
    costs = CompletionCosts(source.completion.nodes, auto.engines.vocabulary)
    state = costs.automaton.follow(costs.start, b'"w19')
    assert costs.automaton.completion(state) == b'"' and costs.automaton.size < 50_000


def test_what_cannot_be_steered_is_refused_by_name(auto):
    tag = {"type": "structural_tag", "format": {"type": "grammar", "grammar": 'root ::= "a"'}}
    for kind, body in [
        ("ebnf", 'root ::= "a"'),
        ("structural_tag", tag),
        ("json_schema", {"type": "string", "minLength": 70_000}),
    ]:
        with pytest.raises(RequestError, match="complete_within_budget"):
            auto.choose(kind, body, completes=True)
        assert auto.choose(kind, body)[0].completion is None
