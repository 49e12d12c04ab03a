"""The server's features on a model with recurrent layers, against transformers."""

import re

import pytest
import safetensors.torch
import torch
import transformers
from http_calls import COMPLETIONS, post
from reference import greedy, load_reference, logprobs_of_output
from servers import assert_same_reply, serving
from tiny_models import write_with_tokenizer

pytestmark = pytest.mark.trained

PROMPT, CASE = [*range(300, 390)], "Qwen3_5MoeForCausalLM"
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_tokenizer(tmp_path_factory.mktemp("recurrent"), CASE)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--device=cpu", "--speculative-algorithm=ngram", "--no-speculative-adaptive"]
    flags += [f"--allow-weight-updates={folder.parent}", "--max-num-seqs=4"]
    with serving(folder, *flags, "--grammar-compilers=1", "--api-server-count=1") as server:
        yield server


def test_choices_and_a_next_turn_hit_with_a_grammar_and_drafts(server, reference):
    body = {"return_token_ids": True, "logprobs": 0, "seed": 0, "regex": "( one| two){70}"}
    choices = post(server.url, COMPLETIONS, prompt=PROMPT, n=3, max_tokens=60, **body)["choices"]
    assert server.metric("prefix_cache_hit_tokens_total") == [2 * 64]
    assert sum(server.metric("accepted_draft_tokens_total")) > 0
    assert all(re.match("( one| two){9}", choice["text"]) for choice in choices)
    history = PROMPT + choices[0]["token_ids"]
    reply = server.stream(prompt=history, max_tokens=9, logprobs=0, **GREEDY)
    expected = logprobs_of_output(reference, history, reply["token_ids"]).amax(1)
    assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert server.metric("prefix_cache_hit_tokens_total") == [2 * 64 + 112]


def test_beams_are_those_of_transformers(server, reference):
    ids = torch.tensor([PROMPT])
    config = transformers.GenerationConfig(
        max_new_tokens=10, num_beams=3, num_return_sequences=3, pad_token_id=0
    )
    expected = reference.generate(ids, config, attention_mask=torch.ones_like(ids)).tolist()
    body = {"use_beam_search": True, "n": 3, "max_tokens": 10, "return_token_ids": True}
    beams = post(server.url, COMPLETIONS, prompt=PROMPT, **body)["choices"]
    assert [PROMPT + beam["token_ids"] for beam in beams] == expected


def test_a_reply_outlives_its_worker(server):
    body = {"prompt": PROMPT, "seed": 3, "max_tokens": 80, "ignore_eos": True, "logprobs": 0}
    calm, (worker,) = server.stream(**body), server.processes("worker")
    assert_same_reply(server.stream(worker.kill, **body), calm)
    assert sum(server.metric("resumed_requests_total")) == 1


def test_no_checkpoint_outlives_its_weights(server, reference, tmp_path):
    old = server.stream(prompt=PROMPT, max_tokens=6, **GREEDY)["token_ids"]
    write_with_tokenizer(tmp_path, CASE)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    flipped = {name: each.flip(0) for name, each in weights.items() if ".conv1d." in name}
    safetensors.torch.save_file(weights | flipped, tmp_path / "model.safetensors")
    post(server.url, "/update_weights_from_disk", model_path=str(tmp_path))
    new = server.stream(prompt=PROMPT, max_tokens=6, **GREEDY)["token_ids"]
    assert greedy(load_reference(tmp_path), PROMPT, 6) == new != old == greedy(reference, PROMPT, 6)
