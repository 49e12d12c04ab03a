"""Adapters that peft has trained, on a server with two ranks, two fronts and one slot."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from http_calls import (
    COMPLETIONS,
    GENERATE,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOKENS,
    http,
    load,
    post,
    refusal,
    send_only,
    wait_until,
)
from peft_adapters import write_adapter
from reference import load_reference, logprobs_of_output
from servers import assert_same_reply, importing, serving

PROMPT = [*range(300, 340)]
BODY = {"prompt": PROMPT, "max_tokens": 12, "seed": 1, "ignore_eos": True, "logprobs": 0}
BODY |= {"logprobs_mode": "model"}
LONG = BODY | {"max_tokens": 60}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def judges(tiny_model, root):
    base = load_reference(tiny_model)
    return {
        "base": base,
        "a": write_adapter(base, root / "a", seed=1, train_steps=3, target_modules="all-linear"),
        "b": write_adapter(base, root / "b", seed=2, train_steps=3, target_modules=["v_proj"]),
        # Large enough to travel in several parts.
        "c": write_adapter(base, root / "c", seed=3, r=512, lora_alpha=64),
    }


@pytest.fixture(scope="module")
def server(tiny_model, root, judges):
    flags = "--device=cpu -tp 2 --api-server-count=2 --grammar-compilers=1 --max-loras=1"
    flags += f" --served-model-name=base --allow-weight-updates={root} --max-lora-rank=512"
    flags += f" --observer=poison:Poison --lora-modules a={root}/a b={root}/b"
    with serving(tiny_model, *flags.split(), env=importing(".")) as server:
        yield server


def assert_like(judge, token_ids, logprobs):
    expected = logprobs_of_output(judge, PROMPT, token_ids)[torch.arange(len(token_ids)), token_ids]
    assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def check(server, judge, midway=lambda: None, **body):
    reply = server.stream(midway, **BODY | body)
    assert_like(judge, reply["token_ids"], reply["logprobs"])
    return reply


def models(server):
    return [card["id"] for card in http.get(server.url + "/v1/models").json()["data"]]


def test_more_adapters_than_slots_beside_the_base_model(server, judges):
    names, before = ["a", "b", "base"] * 3, server.metric("adapter_requests_total")[0]
    with ThreadPoolExecutor(len(names)) as threads:
        replies = [*threads.map(lambda name: server.stream(**BODY, model=name), names)]
    for name, reply in zip(names, replies, strict=True):
        assert_like(judges[name], reply["token_ids"], reply["logprobs"])
    assert len({round(reply["logprobs"][0], 3) for reply in replies}) == 3
    assert server.metric("adapter_requests_total") == [before + 6]
    assert server.metric("adapter_loads_total")[0] >= 2


def test_an_adapter_that_waits_for_a_slot_blocks_nobody(server, judges):
    with ThreadPoolExecutor() as threads:
        with send_only(server.url, COMPLETIONS, **BODY | {"max_tokens": 8000}, model="a"):
            wait_until(lambda: load(server.url)["running"])
            waiting = threads.submit(server.stream, **BODY, model="b")
            wait_until(lambda: server.metric("requests_waiting_adapter") == [1])
            check(server, judges["base"])
        assert_like(judges["b"], waiting.result()["token_ids"], waiting.result()["logprobs"])


def test_every_route_picks_it_and_names_it(server, judges):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
    assert [(m.id, m.parent) for m in client.models.list()][:2] == [("base", None), ("a", "base")]
    assert client.models.retrieve("b").root.endswith("/b")
    assert client.chat.completions.create(model="a", messages=HELLO, max_tokens=1).model == "a"
    assert post(server.url, MESSAGES, model="a", messages=HELLO, max_tokens=1)["model"] == "a"
    assert post(server.url, MESSAGES, lora_path="b", messages=HELLO, max_tokens=1)["model"] == "b"
    assert post(server.url, RESPONSES, model="b", input="Hi", max_output_tokens=16)["model"] == "b"
    one = {"sampling_params": {"max_tokens": 1}}
    assert post(server.url, TOKENS, model="a", token_ids=[1], **one)["model"] == "a"
    check(server, judges["a"], model="base:a")
    check(server, judges["b"], model="base", lora_path="b", regex="[a-z]{99}", ignore_eos=False)
    check(server, judges["b"], model="b", user="x" * 2**20)  # a helper process reads this body
    fields = {"sampling_params": {"max_new_tokens": 5}, "return_logprob": True}
    replies = post(
        server.url, GENERATE, input_ids=[PROMPT] * 3, lora_path=["a", None, "b"], **fields
    )
    for name, reply in zip(["a", "base", "b"], replies, strict=True):
        logprobs, token_ids, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert_like(judges[name], [*token_ids], [*logprobs])
    beams = {"use_beam_search": True, "n": 2, "return_token_ids": True, "seed": None}
    beams["logprobs_mode"] = None
    for choice in post(server.url, COMPLETIONS, **BODY | beams, model="a")["choices"]:
        assert_like(judges["a"], choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_refusals(server, root, tmp_path):
    def message(path, status, **body):
        return refusal(server.url, path, status, **body)["message"]

    assert "has 'base', 'a', 'b'" in message(COMPLETIONS, 404, **BODY, model="nobody")
    assert "name of a loaded adapter" in message(COMPLETIONS, 400, **BODY, lora_path="nobody")
    assert "different adapters" in message(COMPLETIONS, 400, **BODY, model="a", lora_path="b")
    assert "load_inplace" in message(LOAD, 400, lora_name="a", lora_path="b")
    assert "is taken" in message(LOAD, 400, lora_name="base", lora_path="b", load_inplace=True)
    assert "No such file" in message(LOAD, 400, lora_name="x", lora_path="missing")
    outside = shutil.copytree(root / "a", tmp_path / "outside")
    assert "leads outside" in message(LOAD, 400, lora_name="x", lora_path=str(outside))
    assert "No adapter is named" in message(UNLOAD, 404, lora_name="x")
    assert models(server) == ["base", "a", "b"]


def test_a_replaced_adapter_whose_files_are_gone_outlives_a_crash(server, judges, root):
    shutil.copytree(root / "c", root / "policy")
    loaded = post(server.url, "/load_lora_adapter", lora_name="p", lora_path="policy")
    assert (loaded["success"], loaded["loaded_adapters"]["p"]) == (True, "policy")
    calm = check(server, judges["c"], **LONG, model="p")
    worker = server.processes("worker")[1]

    def replace_and_crash():
        worker.suspend()
        shutil.rmtree(root / "policy")
        body = {"lora_name": "p", "lora_path": "a", "load_inplace": True}
        assert http.post(server.url + LOAD, json=body).status_code == 200
        worker.kill()

    assert_same_reply(server.stream(replace_and_crash, **LONG, model="p"), calm)
    check(server, judges["a"], model="p")
    assert http.post(server.url + UNLOAD, json={"lora_name": "p"}).status_code == 200
    refusal(server.url, COMPLETIONS, 404, **BODY, model="p")


def test_a_suspect_gets_the_slot_that_held_back_requests_have(server, judges):
    """Both fronts may try their suspects, whose adapters differ, one after the other."""
    calm = check(server, judges["a"], **LONG, model="a")
    with ThreadPoolExecutor() as threads:
        others = []

        def crash():
            others.append(threads.submit(server.stream, **BODY, model="b"))
            wait_until(lambda: server.metric("requests_waiting_adapter") == [1] or others[0].done())
            body = {"prompt": "Hi", "observers": ["poison"]}
            others.append(threads.submit(refusal, server.url, COMPLETIONS, 500, **body))

        assert_same_reply(server.stream(crash, **LONG, model="a"), calm)
        reply, refused = (each.result() for each in others)
    assert_like(judges["b"], reply["token_ids"], reply["logprobs"])
    assert "crashes the engine" in refused["message"]
