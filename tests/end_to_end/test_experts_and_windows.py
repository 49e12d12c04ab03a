"""The server's features on a model with experts, windows and sinks, against transformers."""

import base64
import io
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, TOKENS, events, post, refusal
from reference import greedy, load_reference, routed_experts
from servers import assert_same_reply, serving
from tiny_models import write_with_tokenizer

from stretto.client import Client

PROMPT = [*range(300, 390)]  # several windows, and more than the margin behind one
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_tokenizer(tmp_path_factory.mktemp("experts"), "GptOssForCausalLM")


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["-tp=2", "--enable-expert-parallel", "--enable-return-routed-experts", "--device=cpu"]
    flags += [f"--draft-model={folder}", "--no-speculative-adaptive"]
    flags += [f"--allow-weight-updates={folder.parent}", "--zmq-endpoint=tcp://127.0.0.1:*"]
    flags += ["--max-num-seqs=4", "--grammar-compilers=1", "--api-server-count=1"]
    with serving(folder, *flags) as server:
        yield server


def from_npy(text):
    return np.sort(np.load(io.BytesIO(base64.b64decode(text))))


def test_a_draft_model_changes_no_token(server, reference):
    reply = server.stream(prompt=PROMPT, max_tokens=40, **GREEDY)
    assert reply["token_ids"] == greedy(reference, PROMPT, 40)
    assert sum(server.metric("accepted_draft_tokens_total")) > 20


def test_beams_are_those_of_transformers(server, reference):
    ids = torch.tensor([PROMPT])
    config = transformers.GenerationConfig(
        max_new_tokens=24, num_beams=3, num_return_sequences=3, pad_token_id=0
    )
    expected = reference.generate(ids, config, attention_mask=torch.ones_like(ids)).tolist()
    body = {"use_beam_search": True, "n": 3, "max_tokens": 24, "return_token_ids": True}
    beams = post(server.url, COMPLETIONS, prompt=PROMPT, **body)["choices"]
    assert [PROMPT + beam["token_ids"] for beam in beams] == expected
    assert not any("routed_experts" in beam for beam in beams)


def test_routed_experts_in_each_format(server, reference):
    output = greedy(reference, PROMPT, 9)
    expected = routed_experts(reference, PROMPT + output[:-1])
    params, asked = GREEDY | {"max_new_tokens": 9}, {"return_routed_experts": True}
    for start in (0, 50, len(PROMPT) - 1):
        body = {"input_ids": PROMPT, "sampling_params": params, "routed_experts_start_len": start}
        meta = post(server.url, GENERATE, **body, **asked)["meta_info"]
        ours = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        assert np.array_equal(np.sort(ours.reshape(expected[start:].shape)), expected[start:])

    body = GREEDY | {"prompt": PROMPT, "max_tokens": 9}
    choices = post(server.url, COMPLETIONS, **body, n=2)["choices"]
    choices += events(server.url, COMPLETIONS, **body, **asked)[-1]["choices"]
    assert [np.array_equal(from_npy(c["routed_experts"]), expected) for c in choices] == [True] * 3
    params = GREEDY | {"max_tokens": 9, "routed_experts_prompt_start": 50}
    (choice,) = post(server.url, TOKENS, token_ids=PROMPT, sampling_params=params)["choices"]
    assert np.array_equal(from_npy(choice["routed_experts"]), expected[50:])
    plain = post(server.url, COMPLETIONS, **body, return_routed_experts=False)["choices"][0]
    assert "routed_experts" not in plain
    with Client(server.info()["zmq_endpoint"]) as client:
        result = client.generate(**body, **asked)
    assert np.array_equal(np.sort(np.load(io.BytesIO(result.routed_experts))), expected)
    assert sum(server.metric("routed_experts_requests_total")) >= 7


def test_routed_experts_end_where_a_stop_string_ends_the_reply(server, reference):
    body = {"messages": HELLO, "regex": "[a-z]{9}![a-z]{40}", "return_token_ids": True}
    reply = post(server.url, CHAT, **body, max_tokens=60, seed=1)
    (choice,) = reply["choices"]
    assert re.fullmatch(body["regex"], choice["message"]["content"])
    text = post(server.url, COMPLETIONS, prompt=PROMPT, max_tokens=9, **GREEDY)["choices"][0][
        "text"
    ]
    body = GREEDY | {"prompt": PROMPT, "max_tokens": 60, "return_token_ids": True}
    (cut,) = post(server.url, COMPLETIONS, **body, stop=text[-4:])["choices"]
    assert len(cut["token_ids"]) <= 9
    for prompt, each in ((reply["prompt_token_ids"], choice), (PROMPT, cut)):
        expected = routed_experts(reference, prompt + each["token_ids"][:-1])
        assert np.array_equal(from_npy(each["routed_experts"]), expected)


def test_what_routed_experts_refuse(server, tiny_url):
    body = {"prompt": PROMPT, "return_routed_experts": True}
    for url, extra, cause in [
        (tiny_url, {}, "--enable-return-routed-experts"),
        (server.url, {"use_beam_search": True}, "use_beam_search"),
        (server.url, {"max_tokens": 0, "echo": True}, "at least 1"),
        (server.url, {"routed_experts_start_len": len(PROMPT)}, "prompt's length"),
        (server.url, {"routed_experts_start_len": 1, "return_routed_experts": False}, "to be true"),
    ]:
        assert cause in refusal(url, COMPLETIONS, **body | extra)["message"]


def test_a_reply_outlives_a_rank(server, reference):
    body = {"prompt": PROMPT, "seed": 3, "max_tokens": 120, "ignore_eos": True, "logprobs": 0}
    body |= {"observers": ["entropy"], "return_routed_experts": True}
    calm, worker = server.stream(**body), server.processes("worker")[1]
    resumed = server.stream(worker.kill, **body)
    assert_same_reply(resumed, calm)
    assert sum(server.metric("resumed_requests_total")) == 1
    expected = routed_experts(reference, PROMPT + calm["token_ids"][:-1])
    assert np.array_equal(from_npy(resumed["routed_experts"]), expected)


def test_new_experts_replace_the_old(server, reference, tmp_path):
    write_with_tokenizer(tmp_path, "GptOssForCausalLM")
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    rolled = {name: each.roll(1, 0) for name, each in weights.items() if ".experts." in name}
    safetensors.torch.save_file(weights | rolled, tmp_path / "model.safetensors")
    post(server.url, "/update_weights_from_disk", model_path=str(tmp_path))
    ours = server.stream(prompt=PROMPT, max_tokens=12, **GREEDY)["token_ids"]
    assert ours == greedy(load_reference(tmp_path), PROMPT, 12) != greedy(reference, PROMPT, 12)
