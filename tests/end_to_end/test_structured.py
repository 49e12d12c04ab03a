"""A reply that finishes with `stop` satisfies its constraint, though the model is random."""

import datetime
import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, events, http, post, refusal
from pydantic import Field
from tiny_models import EOS
from tokenizers import Tokenizer

COMPILE = "/grammar/compile"
K = {
    "type": "object",
    "properties": {"k": {"type": "boolean"}},
    "required": ["k"],
    "additionalProperties": False,
}
K_TEXT = r'\{\s*"k": ?(true|false)\s*\}'
TAG = {"begin": "<f>", "end": "</f>"}
NEW_TAG = {"format": {"type": "tag", "content": {"type": "json_schema", "json_schema": K}, **TAG}}
OLD_TAG = {"structures": [{"schema": K, **TAG}], "triggers": ["<f"], "at_least_one": True}
UNIQUE = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0},
    "minItems": 2,
    "uniqueItems": True,
}


@pytest.fixture(scope="module")
def token(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def only_id(text):
        (token_id,) = tokenizer.encode(text).ids
        return token_id

    return only_id


@pytest.fixture(scope="module")
def complete(tiny_url):
    def first_choice(**options):
        body = {"prompt": "List five numbers", "temperature": 0, "max_tokens": 200} | options
        return post(tiny_url, COMPLETIONS, **body)["choices"][0]

    return first_choice


def stopped(choice):
    assert choice["finish_reason"] == "stop", choice
    return choice["text"]


def ways():
    tag, gbnf, lark = {"type": "structural_tag"}, 'root ::= "a" [bc]', 'start: "a" /[bc]/'
    for schema in (K, json.dumps(K)):
        for fields in ({"structured_outputs": {"json": schema}}, {"guided_json": schema}):
            yield fields, K_TEXT
        yield {"json_schema": schema}, K_TEXT
    yield {"response_format": {"type": "json_schema", "json_schema": {"schema": K}}}, K_TEXT
    yield {"json_schema": K, "disable_any_whitespace": True}, r'\{"k":(true|false)\}'
    yield {"response_format": {"type": "json_object"}}, r"\{\}"
    yield {"structured_outputs": {"json_object": True}}, r"\{\}"
    kinds = [("regex", "a[bc]"), ("choice", ["ab", "ac"]), ("grammar", gbnf), ("grammar", lark)]
    for name, value in kinds:
        yield {"structured_outputs": {name: value}}, "a[bc]"
        yield {f"guided_{name}": value}, "a[bc]"
        yield {name.replace("grammar", "ebnf"): value}, "a[bc]"
    tagged = f"<f>{K_TEXT}</f>"
    for form, pattern in ((tag | NEW_TAG, tagged), (tag | OLD_TAG, tagged + "(?s:.*)")):
        yield {"response_format": form}, pattern
        yield {"structured_outputs": {"structural_tag": json.dumps(form)}}, pattern
        yield {"structural_tag": form}, pattern


@pytest.mark.parametrize(("fields", "pattern"), list(ways()))
def test_every_spelling_of_a_constraint_in_every_api(tiny_url, tiny_server, token, fields, pattern):
    fields = fields | {"logit_bias": {EOS: 100, token("{}"): 90}, "temperature": 1}
    chat = post(tiny_url, CHAT, messages=HELLO, max_tokens=99, **fields)
    params = fields | {"max_new_tokens": 99}
    texts = [
        chat["choices"][0]["message"]["content"],
        stopped(post(tiny_url, COMPLETIONS, prompt="a", max_tokens=99, **fields)["choices"][0]),
        post(tiny_url, GENERATE, text="a", sampling_params=params)["text"],
        tiny_server.generate("a", max_tokens=99, **fields).text,
    ]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("schema", "favoured"),
    [
        ({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}, ","),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}, "]"),
        ({"allOf": [{"type": "integer", "minimum": 70}, {"maximum": 72}]}, "9"),
        ({"type": "string", "pattern": "^z+$", "maxLength": 3}, "z"),
        (K, "\n"),
        (K, " "),
    ],
)
def test_a_bias_cannot_push_a_reply_past_its_schema(complete, token, schema, favoured):
    bias = {token(","): 50, token("]"): 50} | {token(favoured): 100}
    jsonschema.validate(json.loads(stopped(complete(json_schema=schema, logit_bias=bias))), schema)


@pytest.mark.parametrize(
    "options", [{"min_tokens": 12}, {"ignore_eos": True}, {"min_tokens": 12, "ignore_eos": True}]
)
def test_a_finished_grammar_ends_the_reply(complete, options):
    assert stopped(complete(regex="ok", **options)) == "ok"


def test_min_tokens_holds_while_the_grammar_can_go_on(complete):
    options = {"regex": r"\d+", "logit_bias": {EOS: 100}}  # a digit is a token
    assert [len(stopped(complete(**options, min_tokens=n))) for n in (0, 6)] == [1, 6]


def test_several_choices_have_a_matcher_each(tiny_url):
    options = {"n": 4, "temperature": 1, "seed": 2, "max_tokens": 99}
    choices = post(tiny_url, COMPLETIONS, prompt="a", json_schema=K, **options)["choices"]
    assert [bool(re.fullmatch(K_TEXT, stopped(choice))) for choice in choices] == [True] * 4


def test_stops_are_inert_until_the_grammar_accepts(complete, token):
    options = {"regex": "1212(12)*", "logit_bias": {EOS: -100}}
    for stop, reason in (({"stop": "1"}, "1"), ({"stop_token_ids": [token("1")]}, token("1"))):
        choice = complete(**options, **stop)
        assert (stopped(choice), choice["stop_reason"]) == ("1212", reason)
    assert complete(**options, stop="2", max_tokens=9)["finish_reason"] == "length"


def test_a_kept_stop_would_break_the_constraint(tiny_url, complete, token):
    options = {"regex": "ab(12)?", "include_stop_str_in_output": True}
    for stop in ({"stop": "1"}, {"stop_token_ids": [token("1")]}):
        error = refusal(tiny_url, COMPLETIONS, prompt="a", **options, **stop)
        assert error["param"] == "include_stop_str_in_output"
    assert stopped(complete(**options, stop_token_ids=[EOS])) in ("ab", "ab12")


def test_a_grammar_that_other_options_leave_no_token_is_an_error(tiny_url, token):
    for options in ({"allowed_token_ids": [token("2")]}, {"bad_words": ["1"]}):
        assert (
            "token" in refusal(tiny_url, COMPLETIONS, prompt="a", regex="1", **options)["message"]
        )


def test_characters_that_span_tokens(tiny_url):
    chunks = events(tiny_url, COMPLETIONS, prompt="a", regex="🦉雪🦉", max_tokens=20)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "🦉雪🦉"
    (choice,) = post(tiny_url, CHAT, messages=HELLO, regex="a 🦉 b", logprobs=True)["choices"]
    *records, _eos = choice["logprobs"]["content"]
    spelled = b"".join(bytes(record["bytes"]) for record in records)
    assert spelled.decode() == choice["message"]["content"] == "a 🦉 b"
    assert "Ġ" not in str(records)


def test_masked_mass_shows_where_the_grammar_forced_the_model(complete):
    choice = complete(regex="7[^!]*", max_tokens=2, observers=["masked_mass"])
    forced, free = choice["observations"]["masked_mass"]
    assert forced > 0.99 and free < 0.1


def test_what_cannot_be_enforced_is_refused_or_validated(tiny_url, complete, token):
    message = refusal(tiny_url, COMPLETIONS, prompt="a", json_schema=UNIQUE)["message"]
    assert "'uniqueItems' at #/uniqueItems" in message

    bias = {token("]"): 900, token(","): 800, token("1"): 700, token("2"): 600}
    options = {"json_schema": UNIQUE, "unenforceable": "validate", "logit_bias": bias}
    assert json.loads(stopped(complete(**options, repetition_penalty=2))) == [1, 2]
    options |= {"prompt": "a", "temperature": 0}
    assert "fails the keyword 'uniqueItems'" in refusal(tiny_url, COMPLETIONS, **options)["message"]
    *chunks, last = events(tiny_url, COMPLETIONS, **options)
    assert last["error"]["code"] == 400
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_an_error_in_a_tools_schema_names_the_tool(tiny_url):
    parameters = {"type": "object", "properties": {"ids": UNIQUE}}
    strict = {"name": "g", "parameters": parameters, "strict": True}
    tools = [{"function": {"name": "f"}}, {"function": strict}]
    error = refusal(
        tiny_url, CHAT, messages=HELLO, tools=tools, tool_choice="required", max_tokens=1
    )
    assert 'at tools["g"].parameters#/properties/ids/uniqueItems' in error["message"]


def test_compiling_ahead(tiny_url):
    schema = K | {"title": "ahead"}
    samples = ['{"k":true}', '{"k": false}', '{"k":7}', '{"k":true', "", '{"k":true}<|im_end|>']
    first = post(tiny_url, COMPILE, json_schema=schema, samples=samples)
    assert (first["cached"], first["accepted"]) == (False, [True, True] + [False] * 4)
    assert first["engine"] in ("xgrammar", "llguidance") and first["compile_seconds"] > 0
    assert post(tiny_url, COMPILE, json_schema=schema) == first | {"cached": True, "accepted": []}
    post(tiny_url, "/grammar/flush")
    assert not post(tiny_url, COMPILE, json_schema=schema)["cached"]

    post(tiny_url, CHAT, messages=HELLO, regex="warm", max_tokens=1)
    assert post(tiny_url, COMPILE, regex="warm")["cached"]


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "[a-"},
        {"json_schema": UNIQUE},
        {"json_schema": "{"},
        {"json_schema": {"type": "frog"}},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"ebnf": "root ::= other"},
        {"structural_tag": {"type": "structural_tag"}},
        {"regex": "a", "json_schema": K},
        {"regex": "a" * (4 * 2**20 + 1)},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_compiling_gives_the_400_that_a_request_would_get(tiny_url, fields):
    error = refusal(tiny_url, COMPILE, **fields)
    assert error == refusal(tiny_url, CHAT, messages=HELLO, stream=True, **fields)
    assert http.get(tiny_url + "/health_generate").status_code == 200


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(pydantic.BaseModel):
    leaf: bool
    branches: Annotated[list["Tree"], Field(max_length=2)]


class Parcel(pydantic.BaseModel):
    kind: Literal["parcel"]
    colour: Colour
    postcode: Annotated[str, Field(pattern=r"^\d{5}$")]
    label: Annotated[str, Field(min_length=2, max_length=6)] | None
    sizes: Annotated[list[Annotated[int, Field(ge=-3, le=40)]], Field(min_length=1, max_length=3)]
    weight: Annotated[float, Field(gt=0.5, le=2.25)]
    count: Annotated[int, Field(multiple_of=7, ge=10, le=5000)]
    sent: datetime.date
    tree: Tree


def test_openai_parses_what_pydantic_asks_for(tiny_url, token):
    bias = {token(text): 4 for text in (",", "]", "}")}
    with openai.OpenAI(base_url=tiny_url + "/v1", api_key="none", max_retries=0) as api:
        reply = api.chat.completions.parse(
            model="tiny", messages=HELLO, response_format=Parcel, n=8, seed=0, logit_bias=bias
        )
    parcels = [choice.message.parsed for choice in reply.choices]
    assert len({parcel.postcode for parcel in parcels}) == 8
