"""The `openai` package against a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from http_calls import HELLO
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of completions


@pytest.fixture(scope="module")
def api(tiny_url):
    with openai.OpenAI(base_url=tiny_url + "/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def greedy(tiny_model, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def greedy(ids, count, **options):
        output = model.generate(
            torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options
        )
        return tokenizer.decode(output[0, len(ids) :])

    return greedy


def complete(api, prompt, extra_body=None, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return api.completions.create(model="tiny", prompt=prompt, extra_body=extra_body, **options)


def chat(api, messages=HELLO, **options):
    options = {"temperature": 0, "max_completion_tokens": 8} | options
    return api.chat.completions.create(model="tiny", messages=messages, **options)


def test_models(api):
    assert [model.id for model in api.models.list()] == ["tiny"]
    assert api.models.retrieve("tiny").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="some/other"):
        api.models.retrieve("some/other")


def test_chat_is_transformers_template_and_greedy_output(api, tokenizer, greedy):
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    reply = chat(api, stop=None, n=None, user="u", store=False, metadata={"a": "b"})
    assert reply.choices[0].message.content == greedy(ids, 8)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 8)
    assert chat(api).usage.prompt_tokens_details.cached_tokens == 16


def test_prompts_in_every_form_are_indexed_prompt_first(api, tokenizer, greedy):
    texts = ["Snow is cold", "la la"]
    ids = tokenizer(texts).input_ids
    expected = [greedy(each, 8) for each in ids]
    assert complete(api, ids[0]).choices[0].text == expected[0]
    for prompts in (texts, ids):
        reply = complete(api, prompts, n=2)
        assert [(c.index, c.text) for c in reply.choices] == [
            (i, expected[i // 2]) for i in range(4)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, ids)),
            32,
        )


def test_streamed_choices_join_to_the_unstreamed_ones(api):
    options = {"n": 3, "temperature": 1, "seed": 4}
    whole = chat(api, **options)
    *chunks, last = chat(api, **options, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert "".join(part.delta.content for part in parts) == choice.message.content


def test_continuous_usage(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        chunk.usage.completion_tokens for chunk in chat(api, stream=True, stream_options=options)
    ]
    assert counts == sorted(counts)
    assert counts[-1] == 8


def test_stop_strings_and_stop_ids(api):
    plain = complete(api, "Snow", {"return_token_ids": True}).choices[0]
    stop = plain.text[9:14]
    stopped = complete(api, "Snow", stop=["never", stop]).choices[0]
    assert (stopped.text, stopped.stop_reason) == (plain.text.split(stop)[0], stop)
    chunks = complete(api, "Snow", {"include_stop_str_in_output": True}, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == stopped.text + stop

    reply = complete(api, "Snow", {"stop_token_ids": [plain.token_ids[2]]})
    choice = reply.choices[0]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", plain.token_ids[2])
    assert reply.usage.completion_tokens == 3


def test_min_tokens_and_ignore_eos(api):
    def outcome(**extra):
        reply = complete(api, "Snow", extra, logit_bias={"2": 100})
        choice = reply.choices[0]
        return reply.usage.completion_tokens, choice.finish_reason, choice.stop_reason

    assert outcome() == (1, "stop", None)
    assert outcome(min_tokens=3) == (4, "stop", None)
    assert outcome(ignore_eos=True) == (8, "length", None)


def test_penalty_and_bias_take_effect(api, tokenizer, greedy):
    ids = tokenizer("la la la la la").input_ids
    for penalty in (2.0, 0.1):
        text = complete(api, ids, {"repetition_penalty": penalty}).choices[0].text
        assert text == greedy(ids, 8, repetition_penalty=penalty)
    assert text != greedy(ids, 8)
    content = chat(api, logit_bias={"500": 100}).choices[0].message.content
    assert content == tokenizer.decode([500] * 8)


def test_bad_words_are_banned_with_and_without_a_space(api, tokenizer):
    (bare,), (spaced,), (other,) = tokenizer(["cat", " cat", " dog"]).input_ids
    extra = {"allowed_token_ids": [bare, spaced, other], "bad_words": ["cat"]}
    assert complete(api, "A", extra, logit_bias={other: -100}).choices[0].text == " dog" * 8


def test_a_huge_top_k_keeps_all(api):
    texts = [
        complete(api, "Snow", extra, temperature=1, seed=3).choices[0].text
        for extra in ({}, {"top_k": 3_000_000_000})
    ]
    assert texts[0] == texts[1]


def test_more_choices_than_the_batch_holds(api):
    reply = complete(api, [49151], n=40, temperature=1, max_tokens=1)
    assert [choice.index for choice in reply.choices] == list(range(40))


def test_a_seed_holds_among_unseeded_requests(api):
    def text(seed):
        return complete(api, "Snow", temperature=1, max_tokens=24, seed=seed).choices[0].text

    with ThreadPoolExecutor(4) as threads:
        crowd = list(threads.map(text, [None, 9, None, None]))
    assert crowd[1] == text(9)
    assert len(set(crowd)) == 4


def test_messages_as_real_clients_send_them(api):
    def outcome(messages):
        reply = chat(api, messages)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    plain = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "tool")]
    parts = [message | {"content": [{"type": "text", "text": "Hi"}]} for message in plain]
    developer = [plain[0] | {"role": "developer"}, *plain[1:]]
    assert outcome(plain) == outcome(parts) == outcome(developer)

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "7"}
    null, empty = (
        outcome([*HELLO, {"role": "assistant", "content": content, "tool_calls": [call]}, result])
        for content in (None, "")
    )
    assert null == empty


def test_refusals_are_the_packages_own_errors(api):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(api, temperature=-1, stream=True)
    assert caught.value.param == "temperature"
