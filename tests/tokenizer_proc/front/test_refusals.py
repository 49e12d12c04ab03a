"""Bad input gets a 4xx that names the field, and nothing reaches the scheduler."""

import gzip
import json

import pytest
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, http, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import EOS, VOCAB

from stretto.client import BadRequestError, Client
from stretto.protocol.errors import Failure, RequestError
from stretto.protocol.sequences import Delta, Deltas, Finish
from stretto.tokenizer_proc.front.transport import json_body

RESPONSES = "/v1/responses"
BASE = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HELLO}, GENERATE: {"text": "Hi"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (COMPLETIONS, {"prompt": [5, VOCAB]}, "prompt 49151"),
        (COMPLETIONS, {"prompt": [[5], [10**30]]}, "prompt 49151"),
        (COMPLETIONS, {"prompt": ""}, "prompt empty"),
        (COMPLETIONS, {"prompt": [""]}, "prompt empty"),
        (COMPLETIONS, {"prompt": []}, "prompt empty"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt empty"),
        (COMPLETIONS, {"prompt": None}, "prompt missing"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt mixes"),
        (COMPLETIONS, {"prompt": [1] * 8193}, "prompt 8192"),
        (COMPLETIONS, {"prompt": "word " * 500_000}, "prompt 8192"),
        (COMPLETIONS, {"prompt": [1] * 8192}, "max_tokens 8192"),
        (COMPLETIONS, {"prompt": ["a"] * 8193}, "prompt 8192"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 1024}, "`n` 16384"),
        (COMPLETIONS, {"regex": "a" * 2**20, "n": 1024}, "`n` bytes"),
        (COMPLETIONS, {"max_tokens": 8192}, "max_tokens 8191"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens >="),
        (COMPLETIONS, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        (COMPLETIONS, {"n": 0}, "`n` >="),
        (COMPLETIONS, {"n": 1025}, "`n` 1024"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"temperature": 1e39}, "temperature"),
        (COMPLETIONS, {"top_k": 0.5}, "top_k int"),
        (COMPLETIONS, {"top_p": 0}, "top_p"),
        (COMPLETIONS, {"repetition_penalty": 1e-46}, "repetition_penalty"),
        (COMPLETIONS, {"seed": 10**20}, "seed"),
        (COMPLETIONS, {"priority": 2**64}, "priority"),
        (COMPLETIONS, {"logit_bias": {"49152": 1}}, "logit_bias 49151"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": 1e39}}, "logit_bias"),
        (COMPLETIONS, {"stop": [""]}, "stop"),
        (COMPLETIONS, {"stop": ["a"] * 129}, "stop 128"),
        (COMPLETIONS, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (COMPLETIONS, {"allowed_token_ids": []}, "allowed_token_ids"),
        (COMPLETIONS, {"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids"),
        (COMPLETIONS, {"bad_words": [f"w{i}" for i in range(900)]}, "bad_words 1024"),
        (COMPLETIONS, {"logprobs": 65}, "logprobs 64"),
        (COMPLETIONS, {"prompt_logprobs": 65}, "prompt_logprobs 64"),
        (COMPLETIONS, {"logprob_token_ids": [VOCAB]}, "logprob_token_ids"),
        (COMPLETIONS, {"logprobs_mode": "raw"}, "logprobs_mode"),
        (COMPLETIONS, {"observers": ["nobody"]}, "nobody entropy"),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"request_id": "a\n"}, "request_id"),
        (COMPLETIONS, {"stream_options": {"include_usage": True}}, "stream_options"),
        (COMPLETIONS, {"temprature": 0}, "temprature `temperature`"),
        (COMPLETIONS, {"topP": 0.5}, "`top_p`"),
        (COMPLETIONS, {"stpo": "a"}, "`stop`"),
        (COMPLETIONS, {"repitition_penality": 2}, "`repetition_penalty`"),
        (COMPLETIONS, {"stream_options": {"include_useage": True}}, "`include_usage`"),
        (COMPLETIONS, {"max_new_tokens": 3}, "max_new_tokens"),
        (COMPLETIONS, {"best_of": 2}, "best_of supported"),
        (COMPLETIONS, {"num_beams": 2}, "num_beams supported"),
        (COMPLETIONS, {"regex": "a", "guided_choice": ["a"]}, "regex guided_choice"),
        (COMPLETIONS, {"regex": "a" * (2**22 + 1)}, "grammar 4194304"),
        (COMPLETIONS, {"guided_choice": []}, "guided_choice empty"),
        (COMPLETIONS, {"response_format": {"type": "json_schema"}}, "json_schema missing"),
        (COMPLETIONS, {"response_format": {"type": "json_object", "schema": {}}}, "schema"),
        (COMPLETIONS, {"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "text"),
        (COMPLETIONS, {"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        (COMPLETIONS, {"structured_outputs": {"lark": "x"}}, "structured_outputs.lark"),
        (COMPLETIONS, {"regex": "a", "stop": "b", "no_stop_trim": True}, "include_stop"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "a king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, {"logprobs": True, "top_logprobs": 50000}, "top_logprobs 64"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 9000}, "max_completion_tokens 8192"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template supported"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "exclude"),
        (GENERATE, {"text": None, "input_ids": [-1]}, "input_ids 49151"),
        (GENERATE, {"input_ids": [1]}, "text input_ids"),
        (GENERATE, {"top_logprobs_num": 2}, "top_logprobs_num return_logprob"),
        (GENERATE, {"temperature": 0}, "temperature"),
        (GENERATE, {"sampling_params": {"colour": 1}}, "sampling_params.colour"),
        (GENERATE, {"sampling_params": {"max_new_tokens": 9000}}, "max_new_tokens"),
        (GENERATE, {"sampling_params": {"stop_regex": "a"}}, "stop_regex"),
        (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params each"),
        (GENERATE, {"return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        (GENERATE, {"return_logprob": True, "token_ids_logprob": [1, [2]]}, "token_ids_logprob"),
        (GENERATE, {"return_logprob": True, "token_ids_logprob": [1] * 257}, "256"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_option(front, path, fields, words):
    message = refusal(front.url, path, **BASE[path] | fields)["message"]
    assert all(word in message for word in words.split()), message


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": ["a", "b", "", "c"]}, "prompt"),
        (COMPLETIONS, {"prompt": [[5], [5], [5] * 8190], "max_tokens": 3}, "max_tokens"),
        (GENERATE, {"input_ids": [[5], [5], [VOCAB]]}, "input_ids"),
        (GENERATE, {"text": [*"abc"], "sampling_params": [{}, {}, {"choice": []}]}, "choice"),
        (
            GENERATE,
            {"text": [*"abc"], "sampling_params": [{}, {}, {"stop_token_ids": [VOCAB]}]},
            "stop_token_ids",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_prompt(front, path, fields, param):
    error = refusal(front.url, path, **fields)
    assert (error["message"].count("index"), error["param"]) == (1, param)
    assert error["message"].startswith("The prompt at index 2: ")


@pytest.mark.parametrize(
    ("prompts", "message"), [(["a", "b"], "The prompt at index 1: No."), (["a"], "No.")]
)
def test_a_failure_in_the_engine_names_its_prompt(front, prompts, message):
    response, (*others, last) = front.begin(COMPLETIONS, prompt=prompts, n=2)
    front.send(Deltas([Delta(each.id, finish=Finish("length")) for each in others]))
    front.send(Deltas([Delta(last.id, finish=Finish("error", failure=Failure(500, "No.")))]))
    assert response.result(20).json()["error"]["message"] == message


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "out of range"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "128 levels"),
        (b'{"prompt": [' + b"[]," * 600_000 + b"[]]}", 400, "arrays and objects"),
        (b'{"prompt": [' + b"1," * 8_000_000 + b"1]}", 400, "JSON values"),
        (json.dumps({f"x{i}": 1 for i in range(100)}).encode(), 400, "unknown fields"),
        (b" " * (2**25 + 1), 413, "33554432"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_body(front, body, status, words):
    response = http.post(front.url + COMPLETIONS, content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": [VOCAB]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 65}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 65}, "prompt_logprobs"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 9000}]}, "messages"),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 9000}, "max_completion_tokens"),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 65}, "top_logprobs"),
        (GENERATE, {"text": "a " * 9000}, "text"),
        (GENERATE, {"input_ids": [VOCAB]}, "input_ids"),
        (GENERATE, {"text": "a", "sampling_params": {"min_new_tokens": 9000}}, "min_new_tokens"),
        (
            GENERATE,
            {"text": "a", "return_logprob": True, "top_logprobs_num": 65},
            "top_logprobs_num",
        ),
        (RESPONSES, {"input": "a " * 9000}, "input"),
        (RESPONSES, {"input": "a", "max_output_tokens": 9000}, "max_output_tokens"),
        (RESPONSES, {"input": "a", "max_tokens": 9000}, "max_tokens"),
        (
            RESPONSES,
            {"input": "a", "text": {"format": {"type": "json_object"}}, "regex": "a"},
            "text.format",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_error_names_the_field_as_its_api_does(front, path, body, param):
    error = refusal(front.url, path, **body)
    assert error["param"] == param
    assert f"`{param}`" in error["message"]


def test_an_sdk_error_names_the_logprob_field_that_was_given(front):
    with Client(front.endpoint) as client:
        for field in ("token_ids_logprob", "logprob_token_ids"):
            with pytest.raises(BadRequestError, match=f"`{field}`"):
                client.generate("a", return_logprob=True, **{field: [VOCAB]})


def test_a_template_that_fails_names_the_field_with_the_conversation(start_front):
    front = start_front(chat_template="{{ raise_exception('No.') }}")
    assert refusal(front.url, CHAT, messages=HELLO)["param"] == "messages"
    assert refusal(front.url, RESPONSES, input=HELLO)["param"] == "input"


def test_the_size_limit_holds_without_a_length_and_after_decompression(front):
    chunked = http.post(front.url + COMPLETIONS, content=iter([b" " * 2**20] * 33))
    packed = gzip.compress(b" " * 2**26, 1)
    bomb = http.post(front.url + COMPLETIONS, content=packed, headers={"Content-Encoding": "gzip"})
    assert (chunked.status_code, bomb.status_code) == (413, 413)


def test_unknown_model_route_and_method(front):
    error = refusal(front.url, COMPLETIONS, 404, prompt="a", model="other")
    assert (error["type"], error["param"]) == ("NotFoundError", "model")
    assert "/v1/images" in refusal(front.url, "/v1/images", 404)["message"]
    assert "GET" in refusal(front.url, "/v1/models", 405)["message"]
    assert front.sent_nothing()  # this also covers the refusals of the tests above


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(120, 135), st.text('[]{}"\\,a'))
def test_brackets_in_strings_are_not_nesting(depth, text):
    value = text * 50
    for _ in range(depth - 1):
        value = [text, value]
    body = json.dumps({text: value}).encode()
    if depth <= json_body.MAX_NESTING:
        assert json_body.decode(body) == {text: value}
    else:
        with pytest.raises(RequestError, match="nested"):
            json_body.decode(body)


def test_what_the_provider_lacks_is_refused_unless_it_is_only_a_default(start_front):
    front = start_front(
        features=frozenset(), defaults={"temperature": 0.7, "top_k": 20}, sampling_backend="greedy"
    )
    for fields in ({"temperature": 1}, {"logit_bias": {"1": 1}}, {"logprobs": 0}, {"regex": "a"}):
        assert "'greedy'" in refusal(front.url, COMPLETIONS, prompt="a", **fields)["message"]
    for fields in ({}, {"temperature": 0, "top_p": 0.5, "frequency_penalty": 0}):
        (sequence,) = front.submitted(COMPLETIONS, prompt="a", **fields)
        assert (sequence.sampling.temperature, sequence.sampling.top_k) == (0, 0)


def test_constraints_are_refused_without_a_grammar_backend(start_front):
    front = start_front(grammar_backend="none")
    for path, fields in ((COMPLETIONS, {"prompt": "a"}), ("/grammar/compile", {})):
        assert "--grammar-backend" in refusal(front.url, path, regex="a", **fields)["message"]


def test_without_a_tokenizer_only_ids_are_taken(start_front):
    front = start_front(skip_tokenizer_init=True)
    needs_text = [
        {"prompt": "a"},
        {"stop": "a"},
        {"bad_words": ["a"]},
        {"regex": "a"},
        {"echo": True},
    ]
    for path, fields in [
        *((COMPLETIONS, {"prompt": [1]} | fields) for fields in needs_text),
        (CHAT, {"messages": HELLO}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [1]}),
    ]:
        assert "--skip-tokenizer-init" in refusal(front.url, path, **fields)["message"]
    assert front.submitted(COMPLETIONS, prompt=[1, 2])[0].prompt_ids.tolist() == [1, 2]
