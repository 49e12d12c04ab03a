"""The SDK against a real server."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, load, post, wait_until

from stretto.client import AsyncClient, BadRequestError, RequestTimeoutError

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def test_the_sdk_and_http_agree(tiny_server, tiny_url):
    options = {"seed": 1, "top_p": 0.9, "max_tokens": 6, "logit_bias": {7: 3.0}}
    (choice,) = post(tiny_url, COMPLETIONS, prompt="Snow", return_token_ids=True, **options)[
        "choices"
    ]
    result = tiny_server.generate("Snow", **options)
    assert (result.text, result.token_ids) == (choice["text"], choice["token_ids"])
    assert result.finish_reason == "length"
    assert "".join(delta.text for delta in tiny_server.stream("Snow", **options)) == result.text

    content = post(tiny_url, CHAT, messages=HELLO, **options)["choices"][0]["message"]["content"]
    assert tiny_server.chat(HELLO, **options).text == content
    deltas = list(tiny_server.stream_chat(HELLO, **options))
    assert "".join(delta.text for delta in deltas) == content
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]


def test_a_list_of_prompts_gives_a_list(tiny_server):
    one, other = (tiny_server.generate(prompt, seed=1).text for prompt in ("Snow", [5, 6]))
    assert [result.text for result in tiny_server.generate(["Snow"], seed=1)] == [one]
    assert [result.text for result in tiny_server.generate([[5, 6]], seed=1)] == [other]
    results = tiny_server.generate(["Snow", [5, 6]], seed=1, n=2)
    assert [result.index for result in results] == [0, 1, 2, 3]
    assert [result.text for result in results[::2]] == [one, other]


def test_a_batch_gives_what_single_calls_give(tiny_server):
    chat = {"messages": HELLO, "seed": 1, "max_tokens": 4}
    typed = {"prompt": "a", "response_format": bool, "seed": 1}
    requests = [{"prompt": "Snow", "seed": 1, "n": 2}, {"prompt": "a", "top_p": 2}, chat, typed]
    pair, error, answer, truth = tiny_server.batch(requests)
    alone = [*tiny_server.generate("Snow", seed=1, n=2), tiny_server.chat(**chat)]
    assert [each.token_ids for each in [*pair, answer]] == [each.token_ids for each in alone]
    assert (type(error), error.param) == (BadRequestError, "top_p")
    assert truth.parsed is {"true": True, "false": False}[truth.text.strip()]


def test_logprobs_under_either_routes_names(tiny_server, tiny_url):
    native = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
    shared = {"logprob_format": "both", "logprobs_mode": "model", "observers": ["entropy"]}
    options = {"temperature": 0, "max_new_tokens": 3}
    reply = post(tiny_url, GENERATE, input_ids=[5, 6], sampling_params=options, **native, **shared)
    meta = reply["meta_info"]
    for names in (native, {"logprobs": 2, "prompt_logprobs": 2}):
        result = tiny_server.generate([5, 6], temperature=0, max_tokens=3, **names, **shared)
        assert list(map(list, result.output_token_logprobs)) == meta["output_token_logprobs"]
        assert list(map(list, result.input_top_logprobs[1])) == meta["input_top_logprobs"][1]
        assert result.prompt_logprobs[1][6].rank == meta["prompt_logprobs"][1]["6"]["rank"]
        assert result.logprobs[0][result.token_ids[0]].rank == 1
        assert result.cumulative_logprob == meta["cumulative_logprob"]
        assert result.observations == meta["observations"]


@pytest.mark.parametrize("options", [{"top_p": 2}, {"colour": 1}, {"max_new_tokens": 1}])
def test_bad_options(tiny_server, options):
    with pytest.raises(BadRequestError) as caught:
        tiny_server.generate("a", **options)
    assert (caught.value.status, caught.value.param) == (400, *options)


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    guilty: bool


def test_a_struct_is_a_constraint(tiny_server):
    result = tiny_server.chat(HELLO, response_format=Verdict, max_tokens=200)
    assert result.finish_reason == "stop"
    assert isinstance(msgspec.json.decode(result.text, type=Verdict), Verdict)


def test_abort_ends_only_that_request(tiny_server, tiny_url):
    with ThreadPoolExecutor() as threads:
        other = threads.submit(tiny_server.generate, "a", request_id="job10", **ENDLESS)
        stream = tiny_server.stream("a", request_id="job1", **ENDLESS)
        first = next(stream)
        wait_until(lambda: load(tiny_url)["running"] == 2)
        tiny_server.abort(first.request_id)
        assert list(stream)[-1].finish_reason == "abort"
        assert load(tiny_url)["running"] == 1
        tiny_server.abort("job10")
        assert other.result().finish_reason == "abort"


def test_requests_are_freed_after_a_timeout_a_break_and_an_exit(tiny_server, tiny_url):
    before = load(tiny_url)["generated_tokens"]
    with pytest.raises(RequestTimeoutError):
        tiny_server.generate("a", timeout=0.1, **ENDLESS)
    for _ in tiny_server.stream("a", **ENDLESS):
        break
    script = (
        f"import os, stretto.client; client = stretto.client.Client({tiny_server.endpoint!r});"
        f"stream = client.stream('a', **{ENDLESS}); next(stream); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    wait_until(lambda: load(tiny_url)["running"] == 0)
    assert load(tiny_url)["generated_tokens"] < before + 8000


def test_many_calls_share_an_async_client(tiny_server):
    async def main():
        async with AsyncClient(tiny_server.endpoint) as client:
            calls = [client.generate([5], max_tokens=1, allowed_token_ids=[i]) for i in range(300)]
            results = await asyncio.gather(*calls)
            assert [result.token_ids for result in results] == [[i] for i in range(300)]

            # Long enough to be prepared on a thread, which the abort must wait for.
            options = {"request_id": "x", "max_tokens": 4000, "ignore_eos": True}
            result, _ = await asyncio.gather(
                client.generate("word " * 4000, **options), client.abort("x")
            )
            assert result.finish_reason == "abort"

    asyncio.run(main())


def test_a_tensor_of_token_ids_is_one_prompt_and_a_matrix_is_several(tiny_server):
    ids = torch.tensor([[5, 6], [7, 8]])
    assert tiny_server.generate(ids[0], max_tokens=1).prompt_tokens == 2
    assert len(tiny_server.generate(ids[:1], max_tokens=1)) == 1
