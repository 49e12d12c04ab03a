"""The sequences that the front submits for valid requests."""

import json

import pytest
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, http
from msgspec.structs import replace

from stretto.protocol.options import Constraint, Sampling
from stretto.protocol.sequences import Delta, Deltas, Finish, Submit
from stretto.tokenizer_proc.front.api.openai_chat import ChatRequest

SCHEMA = {"type": "object", "properties": {"b": {"const": None}, "a": {}}}
SCHEMA_TEXT = json.dumps(SCHEMA, separators=(",", ":"))
TAG = {"type": "structural_tag", "structures": [{"begin": "<", "end": ">"}], "triggers": ["<"]}
TAG_TEXT = json.dumps(TAG, separators=(",", ":"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}}, None),
        (
            {"response_format": {"type": "json_object"}},
            Constraint("json_schema", '{"type":"object"}'),
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            Constraint("json_schema", SCHEMA_TEXT),
        ),
        ({"response_format": TAG}, Constraint("structural_tag", TAG_TEXT)),
        (
            {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": True}},
            Constraint("json_schema", SCHEMA_TEXT, compact=True),
        ),
        ({"structured_outputs": {"choice": ["é"]}}, Constraint("choice", '["é"]')),
        ({"structured_outputs": {"grammar": "g"}}, Constraint("ebnf", "g")),
        ({"guided_json": SCHEMA_TEXT}, Constraint("json_schema", SCHEMA_TEXT)),
        ({"guided_regex": "a+"}, Constraint("regex", "a+")),
        ({"json_schema": {}}, Constraint("json_schema", "{}")),
        ({"json_schema": False}, Constraint("json_schema", "false")),
        ({"ebnf": "g", "unenforceable": "validate"}, Constraint("ebnf", "g", lenient=True)),
        ({"structural_tag": TAG_TEXT}, Constraint("structural_tag", TAG_TEXT)),
    ],
)
def test_every_way_to_give_a_constraint(front, fields, expected):
    assert front.submitted(COMPLETIONS, prompt="a", **fields)[0].constraint == expected
    assert front.submitted(CHAT, messages=HELLO, **fields)[0].constraint == expected
    assert front.submitted(GENERATE, text="a", sampling_params=fields)[0].constraint == expected


def test_null_means_not_given(front):
    nulls = dict.fromkeys([*ChatRequest.__struct_fields__, "best_of", "temprature"])
    (sequence,) = front.submitted(CHAT, **nulls | {"messages": HELLO})
    room = 8192 - len(sequence.prompt_ids)
    assert replace(sequence.sampling, seed=0) == Sampling(max_tokens=room, temperature=1)


def test_the_models_defaults_fill_only_what_is_not_given(start_front):
    front = start_front(
        defaults={"temperature": 0.6, "top_k": 20.0, "top_p": 0.9, "max_tokens": 50}
    )
    sampling = front.submitted(CHAT, messages=HELLO, top_p=1)[0].sampling
    assert replace(sampling, seed=0) == Sampling(max_tokens=50, temperature=0.6, top_k=20)
    assert front.submitted(COMPLETIONS, prompt="a")[0].sampling.max_tokens == 16
    assert front.submitted(COMPLETIONS, prompt=[1] * 8190)[0].sampling.max_tokens == 2


def test_extreme_numbers_become_what_float32_can_hold(front):
    def sampling(**fields):
        return front.submitted(COMPLETIONS, prompt="a", **fields)[0].sampling

    assert sampling(temperature=1e-40, top_k=5).temperature == 0
    assert sampling(top_k=10**30).top_k == sampling(top_k=-1).top_k == 0
    assert sampling(top_p=1e-300).top_p == sampling(min_p=1e-300).min_p == 1e-30


def test_seeds(start_front):
    def seeds(front, **fields):
        return [each.sampling.seed for each in front.submitted(COMPLETIONS, n=3, **fields)]

    one, other = start_front(seed=5), start_front(seed=5)
    drawn = seeds(one, prompt=["a", "a"])
    assert drawn == seeds(other, prompt=["a", "a"])
    assert len({*drawn, *seeds(one, prompt="a", seed=-1), *seeds(one, prompt="a", seed=-1)}) == 12

    given = seeds(one, prompt="a", seed=1)
    assert seeds(one, prompt=["b", "a"], seed=1) == given * 2
    assert len({*given, *seeds(one, prompt="a", seed=2), *seeds(one, prompt="a", seed=-2)}) == 9


def test_a_batch_of_generate_takes_a_value_for_each_prompt(front):
    first, second, third = front.submitted(
        GENERATE,
        input_ids=[[1, 2], [3]],
        sampling_params=[{"max_new_tokens": 0}, {"n": 2, "min_new_tokens": 3, "temperature": 5}],
        rid=["x", "y"],
        return_logprob=[True, False],
        token_ids_logprob=[[7], None],
    )
    assert [each.request_id for each in (first, second, third)] == ["x", "y", "y"]
    assert (first.logprobs.token_ids, first.logprobs.mode, third.logprobs) == (
        (7,),
        "tempered",
        None,
    )
    assert replace(third.sampling, seed=0) == Sampling(max_tokens=128, min_tokens=3, temperature=5)


def test_truncation(front):
    def kept(**fields):
        return front.submitted(COMPLETIONS, **fields)[0].prompt_ids.tolist()

    assert kept(prompt=[1, 2, 3], truncate_prompt_tokens=2) == [2, 3]
    assert kept(prompt=[1, 2, 3], truncate_prompt_tokens=2, truncation_side="right") == [1, 2]
    assert len(kept(prompt=[1] * 9000, truncate_prompt_tokens=-1, max_tokens=92)) == 8100


def test_a_huge_text_is_cut_as_if_all_of_it_were_tokenized(encoder):
    text = " ".join(f"wörd{i}" for i in range(25_000))
    whole = encoder.encode(text, "prompt")
    assert len(encoder.encode_up_to(100, text, "prompt", False)) < len(whole) / 2
    assert encoder.prompt_ids(text, "prompt", 100, truncate_from="left").tolist() == whole[-100:]
    assert encoder.prompt_ids(text, "prompt", 100, truncate_from="right").tolist() == whole[:100]
    sparse = "a" + " " * 150_000 + "b"  # few tokens for its length
    assert encoder.prompt_ids(sparse, "prompt", 8192).tolist() == encoder.encode(sparse, "prompt")


def test_ignored_fields_and_request_ids_are_safe_in_headers(front):
    body = {"prompt": "a", "user": "u", "x\r\nSet-Cookie: é": 1, "best_of": 1, "suffix": ""}
    headers = {"X-Request-Id": "trace 7"}
    response = front.call(http.post, front.url + COMPLETIONS, json=body, headers=headers)
    (sequence,) = front.expect(Submit).sequences
    front.send(Deltas([Delta(sequence.id, finish=Finish("length"))]))
    response = response.result(20)
    assert response.headers["X-Stretto-Ignored"] == "user, x%0D%0ASet-Cookie%3A%20%C3%A9"
    assert response.headers["X-Request-Id"] == sequence.request_id == "trace%207"
    assert response.json()["id"] == "cmpl-trace%207"
