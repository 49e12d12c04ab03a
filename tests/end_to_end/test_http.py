"""The routes beside /v1, and requests that end early, on real servers."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from http_calls import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HELLO,
    events,
    http,
    load,
    post,
    refusal,
    send_only,
    wait_until,
)
from transformers import AutoTokenizer

from stretto.deploy import launch
from stretto.protocol import VERSION

ENDLESS = {"prompt": "Snow", "max_tokens": 8000, "ignore_eos": True}
GREEDY = {"temperature": 0, "max_new_tokens": 6}


def test_routes_that_describe_the_server(tiny_url):
    for path in ("/health", "/health_generate"):
        response = http.get(tiny_url + path)
        assert (response.status_code, response.content) == (200, b"")
    assert http.get(tiny_url + "/version").json() == {"version": VERSION}
    assert http.get(tiny_url + "/get_model_info").json()["architectures"] == ["LlamaForCausalLM"]

    info = http.get(tiny_url + "/server_info").json()
    assert (info["settings"]["max_num_seqs"], info["settings"]["max_model_len"]) == (8, 8192)
    assert {each["role"] for each in info["processes"]} >= {"front", "scheduler", "worker"}
    for process in info["processes"]:
        assert set(process) == {"role", "replica", "rank", "host", "pid"}
        if process["role"] == "front":
            libraries = [region.path for region in psutil.Process(process["pid"]).memory_maps()]
            assert not any("libtorch" in path for path in libraries)


def test_tokenizer_routes_agree_with_transformers(tiny_url, tiny_model):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny_model), "An 🦉 in 雪<|im_end|>"
    assert http.get(tiny_url + "/tokenizer_info").json()["eos_token"] == tokenizer.eos_token
    reply = post(tiny_url, "/tokenize", prompt=text, return_token_strs=True)
    assert reply["tokens"] == tokenizer(text).input_ids
    assert reply["token_strs"] == tokenizer.tokenize(text)
    assert post(tiny_url, "/detokenize", tokens=reply["tokens"])["prompt"] == text
    assert "49151" in refusal(tiny_url, "/detokenize", tokens=[-1])["message"]

    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert post(tiny_url, "/tokenize", messages=HELLO)["tokens"] == expected
    reply = post(tiny_url, CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)
    assert reply["prompt_token_ids"] == expected


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/flush_cache"])
def test_cache_salt_and_flushing(tiny_url, path):
    def cached(salt):
        reply = post(tiny_url, COMPLETIONS, prompt=list(range(40)), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(path), cached(path), cached(path + "2")] == [0, 32, 0]
    assert http.post(tiny_url + path).text in ('{"success":true}', "Cache flushed.\n")
    assert cached(path) == 0


def test_generate_single_batched_and_streamed(tiny_url):
    texts = ["Snow is cold", "la la"]
    choices = post(tiny_url, COMPLETIONS, prompt=texts, temperature=0, max_tokens=6)["choices"]
    batch = post(tiny_url, GENERATE, text=texts, sampling_params=GREEDY | {"n": 2}, rid="r")
    assert [item["text"] for item in batch] == [choices[i // 2]["text"] for i in range(4)]
    assert [item["meta_info"]["id"] for item in batch] == ["r_0", "r_0", "r_1", "r_1"]

    single = post(tiny_url, GENERATE, text=texts[0], sampling_params=GREEDY)
    assert single["output_ids"] == batch[0]["output_ids"]
    assert single["meta_info"]["finish_reason"] == {"type": "length", "length": 6}

    frames = events(tiny_url, GENERATE, text=texts, sampling_params=GREEDY)
    for index, choice in enumerate(choices):
        *running, last = (frame for frame in frames if frame["index"] == index)
        assert (last["text"], last["meta_info"]["completion_tokens"]) == (choice["text"], 6)
        assert all(last["text"].startswith(frame["text"]) for frame in running)
        assert not any(frame["meta_info"]["finish_reason"] for frame in running)


def test_abort_by_prefix(tiny_url):
    options = {"max_new_tokens": 8000, "ignore_eos": True}
    with ThreadPoolExecutor() as threads:
        native = threads.submit(
            post, tiny_url, GENERATE, text="a", sampling_params=options, rid="a1"
        )
        other = threads.submit(post, tiny_url, COMPLETIONS, **ENDLESS, request_id="b1")
        wait_until(lambda: load(tiny_url)["running"] == 2)
        assert http.post(tiny_url + "/abort_request", json={"rid": "a"}).status_code == 200
        assert native.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert load(tiny_url)["running"] == 1
        http.post(tiny_url + "/abort_request", json={"rid": "cmpl-b1"})
        assert other.result()["choices"][0]["finish_reason"] == "abort"
    assert "abort_all" in refusal(tiny_url, "/abort_request")["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_generation_does_not_outlive_its_client(tiny_url, stream):
    before = load(tiny_url)["generated_tokens"]
    with send_only(tiny_url, COMPLETIONS, **ENDLESS, stream=stream):
        wait_until(lambda: load(tiny_url)["generated_tokens"] > before)
    wait_until(lambda: load(tiny_url)["running"] == load(tiny_url)["pages_in_use"] == 0)
    assert load(tiny_url)["generated_tokens"] < before + 8000


def test_characters_that_span_tokens_arrive_whole(tiny_url):
    owl = post(tiny_url, "/tokenize", prompt="🦉")["tokens"]
    assert len(set(owl)) == len(owl) > 1
    # The bias orders the owl's tokens, and the penalty lets each be the best only once.
    forced = {
        "logit_bias": {token: 1000 - 100 * i for i, token in enumerate(owl)},
        "repetition_penalty": 1000,
    }
    options = {"temperature": 0, "max_tokens": len(owl), "logprobs": True, **forced}
    choices = [event["choices"][0] for event in events(tiny_url, CHAT, messages=HELLO, **options)]
    assert [c["delta"]["content"] for c in choices if c["delta"]["content"]] == ["🦉"]
    records = [record for c in choices if c["logprobs"] for record in c["logprobs"]["content"]]
    assert bytes(byte for record in records for byte in record["bytes"]) == "🦉".encode()


def test_token_ids_only_on_two_fronts(tiny_model, tiny_server):
    expected = tiny_server.generate([5, 6], temperature=0).token_ids
    with launch(tiny_model, device="cpu", skip_tokenizer_init=True, api_server_count=2) as client:
        assert client.generate([5, 6], temperature=0).token_ids == expected
        url, body = client.server_info()["url"], {"prompt": [5, 6], "temperature": 0, "logprobs": 0}
        with ThreadPoolExecutor(8) as threads:
            replies = list(threads.map(lambda _: post(url, COMPLETIONS, **body), range(16)))
    for (choice,) in (reply["choices"] for reply in replies):
        assert (choice["token_ids"], choice["text"]) == (expected, "")
        assert choice["logprobs"]["tokens"] == [f"token_id:{i}" for i in expected]


def test_server_info_has_sglangs_paths_and_names(tiny_url):
    for path in ("/server_info", "/get_server_info"):
        info = http.get(tiny_url + path).json()
        assert (info["tp_size"], info["pp_size"], info["max_running_requests"]) == (1, 1, 8)
        assert (info["served_model_name"], info["context_length"]) == ("tiny", 8192)
