"""Tensor parallelism, against a server with one rank and against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from reference import greedy, load_reference, logprobs_of_output
from servers import PLUG_INS, Server, assert_same_reply, listening_hosts, serving
from tiny_models import VOCAB, smollm2_folder, write_tiny_model

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
OBSERVED = {"temperature": 0, "logprobs": 2, "observers": ["entropy", "masked_mass"]}
REQUESTS = [
    {"prompt": "The capital of France is", "max_tokens": 12, "echo": True, **OBSERVED},
    {"prompt": "Oslo as JSON:", "max_tokens": 40, "json_schema": SCHEMA, **OBSERVED},
    {"prompt": "Once", "max_tokens": 12, **OBSERVED, "temperature": 1, "seed": 4, "top_p": 0.9},
]


def replies(server):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda body: server.stream(**body), REQUESTS))


def assert_equal_to_one_rank(server, lone_url):
    ours = replies(server)
    for pair in zip(ours, replies(Server(None, lone_url)), strict=True):
        assert_same_reply(*pair)
    assert len(ours[1]["entropy"]) == len(ours[1]["token_ids"])
    assert set(json.loads(ours[1]["text"])) == {"city", "big"}
    assert server.restarts() == 0


@pytest.mark.trained
def test_smollm2_on_three_ranks(smollm2_url):
    with serving(smollm2_folder(), "-tp", "3", "--device=cpu", "--grammar-compilers=1") as server:
        assert_equal_to_one_rank(server, smollm2_url)


def test_two_ranks_agree_with_one_and_stop_when_they_disagree(tiny_model, tiny_url, tmp_path):
    (cue := tmp_path / "cue").touch()
    flags = "-tp 2 --device=cpu --grammar-compilers=1 --sampling-backend=poison:Dissenter"
    with (
        open(tmp_path / "log", "w") as log,
        serving(tiny_model, *flags.split(), env=PLUG_INS | {"DISSENT": cue}, stderr=log) as server,
    ):
        assert_equal_to_one_rank(server, tiny_url)
        assert listening_hosts(server.processes()) == {"127.0.0.1"}  # gloo's included

        body = {"prompt": "Snow", "temperature": 0, "max_tokens": 30, "logprobs": 0}
        calm = server.stream(**body)
        cue.write_text(str(server.processes("worker")[1].pid))
        assert_same_reply(server.stream(**body), calm)
        assert server.restarts() == 1
    assert "ranks have sampled different tokens" in (tmp_path / "log").read_text()


def test_four_ranks_with_replicated_kv_heads_biases_and_an_uneven_vocabulary(tmp_path):
    model = write_tiny_model(tmp_path, vocab_size=VOCAB + 3, intermediate_size=98)
    reference, prompt = load_reference(model), list(range(300, 340))
    with serving(model, "-tp", "4", "--device=cpu", "--grammar-compilers=1") as server:
        reply = server.stream(prompt=prompt, max_tokens=12, ignore_eos=True, **OBSERVED)
        constrained = server.stream(**REQUESTS[1])
    assert reply["token_ids"] == greedy(reference, prompt, 12)
    expected = logprobs_of_output(reference, prompt, reply["token_ids"])[:, :VOCAB].log_softmax(1)
    assert reply["logprobs"] == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    assert reply["entropy"] == pytest.approx((-expected.exp() * expected).sum(1).tolist(), abs=1e-3)
    assert set(json.loads(constrained["text"])) == {"city", "big"}
