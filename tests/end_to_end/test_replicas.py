"""Two replicas behind one port: routing, the loss of one, and new weights for both."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from http_calls import COMPLETIONS, GENERATE, http, load, post, refusal, send_only, wait_until
from reference import greedy, load_reference
from servers import assert_same_reply, await_replacement, serving

from stretto.client import BadRequestError, Client

UPDATE = "/update_weights_from_disk"
PROMPT = list(range(500, 570))
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}


def write_weights(source, folder, change=lambda weights: None, **config):
    """`source` with other values."""
    folder.mkdir()
    stated = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))
    weights = safetensors.torch.load_file(source / "model.safetensors")
    noise = torch.Generator().manual_seed(len(folder.name))
    weights = {k: v + 0.1 * torch.randn(v.shape, generator=noise) for k, v in weights.items()}
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(tiny_model, allowed):
    flags = "-dp 2 --device=cpu --grammar-backend=none --api-server-count=1"
    flags += " --max-num-seqs=6 --watchdog-timeout=8"
    flags += f" --allow-weight-updates={allowed} --zmq-endpoint=tcp://127.0.0.1:*"
    with serving(tiny_model, *flags.split()) as server:
        yield server


def cached_tokens(server, prompt):
    usage = post(server.url, COMPLETIONS, prompt=prompt, max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def on_each_replica(server, **body):
    """So many choices at once overflow to both. Returns the set of their outputs."""
    before = server.metric("generation_tokens_total")
    reply = post(server.url, COMPLETIONS, n=8, return_token_ids=True, **GREEDY | body)
    after = server.metric("generation_tokens_total")
    assert len(after) == 2 and all(new > old for old, new in zip(before, after, strict=True))
    return {tuple(choice["token_ids"]) for choice in reply["choices"]}


@contextlib.contextmanager
def holding_up_updates(server):
    with send_only(server.url, COMPLETIONS, prompt="Hi", max_tokens=8000, ignore_eos=True):
        wait_until(lambda: load(server.url)["running"])
        yield


def start_update(server, threads, name):
    """Returns the response as a future, once the weights have passed their check."""
    response = threads.submit(http.post, server.url + UPDATE, json={"model_path": name})
    wait_until(lambda: server.info()["state"] == "draining")
    return response


def test_requests_go_to_the_idler_replica(server):
    prompts = [[number] * 40 for number in range(100, 110)]
    with send_only(server.url, COMPLETIONS, prompt=prompts, max_tokens=8000, ignore_eos=True):
        wait_until(lambda: server.metric("requests_running") == [5, 5])
    wait_until(lambda: load(server.url)["running"] == 0)


def test_a_prefix_goes_back_to_the_replica_that_holds_it_though_that_is_busier(server):
    for prompt in ([number] * 65 for number in range(200, 204)):
        with send_only(server.url, COMPLETIONS, prompt=prompt, max_tokens=8000, ignore_eos=True):
            wait_until(lambda: load(server.url)["running"] == 1)
            assert cached_tokens(server, [*prompt, 9]) == 64
        wait_until(lambda: load(server.url)["running"] == 0)


def test_weights_that_do_not_fit_or_lie_outside_change_nothing(server, tiny_model, allowed):
    before = on_each_replica(server, max_tokens=4)
    name = "model.layers.1.mlp.down_proj.weight"
    write_weights(tiny_model, allowed / "deeper", num_hidden_layers=3)
    write_weights(tiny_model, allowed / "malformed", quantization_config="yes")
    write_weights(tiny_model, allowed / "lacking", lambda weights: weights.pop(name))
    write_weights(tiny_model, allowed / "narrow", lambda w: w.update({name: w[name][1:].clone()}))
    with open(write_weights(tiny_model, allowed / "cut") / "model.safetensors", "r+b") as file:
        file.truncate(100_000)
    (allowed / "link").symlink_to(tiny_model)
    (allowed / "links").mkdir()
    shutil.copy(tiny_model / "config.json", allowed / "links")
    (allowed / "links/model.safetensors").symlink_to(tiny_model / "model.safetensors")
    outside = [str(tiny_model), f"../{tiny_model.name}", "link", "links"]
    causes = dict.fromkeys(outside, "outside") | {
        "deeper": "num_hidden_layers is 3",
        "malformed": "not changed",
        "lacking": f"lack {name}",
        "narrow": "has shape",
        "cut": "can't read",
        "absent": "No such file",
        "nul\0": "null",
    }
    for path, cause in causes.items():
        assert cause in refusal(server.url, UPDATE, model_path=path)["message"]
    with Client(server.info()["zmq_endpoint"]) as client, pytest.raises(BadRequestError):
        client.update_weights_from_disk("narrow")
    assert on_each_replica(server, max_tokens=4) == before
    assert (server.info()["weight_version"], server.restarts()) == ("default", 0)


def test_an_update_waits_for_running_requests_and_outlives_a_restart(server, tiny_model, allowed):
    folder = write_weights(tiny_model, allowed / "step-1")
    new = tuple(greedy(load_reference(folder), PROMPT, 8))
    long = GREEDY | {"max_tokens": 400}
    old = server.stream(**long)
    assert old["token_ids"][:8] == greedy(load_reference(tiny_model), PROMPT, 8) != list(new)
    other = [77] * 65
    assert [cached_tokens(server, other) for _ in range(2)] == [0, 64]

    with ThreadPoolExecutor() as threads:
        calls = []

        def update():
            body = {"model_path": str(folder), "weight_version": "one"}
            calls.append(threads.submit(post, server.url, UPDATE, **body))
            wait_until(lambda: server.info()["state"] == "draining")
            assert server.info()["weight_version"] == "default" and not calls[0].done()
            calls.append(threads.submit(server.stream, **GREEDY, max_tokens=8))

        with holding_up_updates(server):
            running = server.stream(update, **long)
        assert calls[0].result()["success"]
        waiting = calls[1].result()
    assert_same_reply(running, old)
    assert (running["versions"], waiting["versions"]) == ({"default"}, {"one"})
    assert tuple(waiting["token_ids"]) == new
    assert cached_tokens(server, other) == 0
    reply = post(server.url, GENERATE, input_ids=PROMPT, sampling_params={"max_new_tokens": 1})
    assert reply["meta_info"]["weight_version"] == "one"

    everyone, (worker, _) = server.processes(), server.processes("worker")
    worker.kill()
    await_replacement(server, worker, len(everyone))
    assert on_each_replica(server, max_tokens=8) == {new}


def test_a_stream_and_an_update_outlive_a_replica(server, tiny_model, allowed):
    body = {"prompt": "Snow", "seed": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 0}
    everyone, schedulers = server.processes(), server.processes("scheduler")
    calm, killed = server.stream(**body), []

    def kill():
        killed.append(schedulers[server.metric("requests_running").index(1)])
        killed[0].kill()
        wait_until(lambda: server.metric("replica_up").count(1) == 1)
        assert server.status("/health") == 200

    assert_same_reply(server.stream(kill, **body), calm)
    folder = write_weights(tiny_model, allowed / "second-step")
    with Client(server.info()["zmq_endpoint"]) as client:  # while that replica starts again
        assert client.update_weights_from_disk("second-step", "two") == "two"
    await_replacement(server, killed[0], len(everyone))
    expected = tuple(greedy(load_reference(folder), PROMPT, 8))
    assert on_each_replica(server, max_tokens=8) == {expected}


def test_all_choices_of_a_request_get_the_same_weights(server, tiny_model, allowed):
    """The update comes when a few of its choices run, and the others wait for rows."""
    write_weights(tiny_model, allowed / "all-choices-alike")
    (old,), version = on_each_replica(server, max_tokens=40), server.info()["weight_version"]
    body = GREEDY | {"n": 24, "max_tokens": 40, "return_token_ids": True}
    with ThreadPoolExecutor() as threads:
        with holding_up_updates(server):
            reply = threads.submit(post, server.url, COMPLETIONS, **body)
            wait_until(lambda: load(server.url)["running"] > 1 or reply.done())
            update = start_update(server, threads, "all-choices-alike")
        assert {tuple(choice["token_ids"]) for choice in reply.result()["choices"]} == {old}
        assert reply.result()["weight_version"] == version
        assert update.result().status_code == 200
    assert on_each_replica(server, max_tokens=40) != {old}


def test_a_folder_that_is_deleted_during_the_drain_changes_nothing(server, tiny_model, allowed):
    folder = write_weights(tiny_model, allowed / "deleted-too-soon")
    before, recoveries = on_each_replica(server, max_tokens=8), server.recoveries()
    version = server.info()["weight_version"]
    with ThreadPoolExecutor() as threads:
        with holding_up_updates(server):
            update = start_update(server, threads, folder.name)
            waiting = threads.submit(server.stream, **GREEDY, max_tokens=8)
            shutil.rmtree(folder)
        assert update.result().status_code == 400 and "can't read" in update.result().text
        assert {tuple(waiting.result()["token_ids"])} == before
        assert waiting.result()["versions"] == {version}
    assert on_each_replica(server, max_tokens=8) == before
    assert server.recoveries() - recoveries == {"weight_rollback": 1}


def test_a_worker_that_freezes_before_its_load_is_replaced(server, tiny_model, allowed):
    folder = write_weights(tiny_model, allowed / "for-a-frozen-worker")
    everyone, (worker, _) = server.processes(), server.processes("worker")
    with ThreadPoolExecutor() as threads:
        with holding_up_updates(server):
            update = start_update(server, threads, folder.name)
            worker.suspend()
        assert update.result().status_code == 200
    await_replacement(server, worker, len(everyone))
    expected = tuple(greedy(load_reference(folder), PROMPT, 8))
    assert on_each_replica(server, max_tokens=8) == {expected}


def test_there_are_no_updates_without_the_flag(tiny_url, tiny_model):
    error = refusal(tiny_url, UPDATE, 404, model_path=str(tiny_model))
    assert "--allow-weight-updates" in error["message"]
