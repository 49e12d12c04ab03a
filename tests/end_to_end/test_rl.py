"""Pauses, sleep and a trainer's weights on one replica, judged by transformers."""

import base64
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from http_calls import COMPLETIONS, GENERATE, TOKENS, http, load, post, refusal, wait_until
from reference import load_reference, logprobs_of_output
from servers import serving
from sglang_trainer import SglangTrainer, halves
from trainers import (
    PROMPT,
    Rollout,
    assert_serves,
    die_halfway,
    expected_logprobs,
    trained,
    weights_of,
)

from stretto.client import Client

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    """`model` always has the weights that the server should have."""
    folder, received = tmp_path_factory.mktemp("weights"), tmp_path_factory.mktemp("received")
    flags = "--device=cpu --grammar-backend=none --api-server-count=1 --max-num-seqs=4"
    flags += f" --allow-weight-updates={folder} --zmq-endpoint=tcp://127.0.0.1:*"
    flags += f" --allow-weight-transfer --weight-transfer-dir={received} --return-sampling-mask"
    with serving(tiny_model, *flags.split()) as server:
        with Client(server.info()["zmq_endpoint"]) as client:
            trainer, model = SglangTrainer(server.url), load_reference(tiny_model)
            yield SimpleNamespace(**locals(), url=server.url)
        assert not server.recoveries()["internal_error"]


def get(rig, path):
    return http.get(rig.url + path).json()


def send_new(rig, version):
    """Returns the old model."""
    old, rig.model = rig.model, trained(rig.model, len(version))
    assert (
        rig.trainer.send(weights_of(rig.model), weight_version=version)["weight_version"] == version
    )
    return old


def test_a_kept_request_goes_on_under_the_new_weights_with_new_kv(rig):
    rollout = Rollout(rig.client)
    post(rig.url, "/pause_generation", mode="retract")
    assert (rig.server.info()["state"], get(rig, "/is_paused")) == ("paused", {"is_paused": True})
    assert rig.server.status("/health") == rig.server.status("/health_generate") == 200
    old = send_new(rig, "a")
    post(rig.url, "/continue_generation")
    first, second = rollout.end_after("a")
    assert (first.version, first.start, first.end) == ("default", 0, second.start)
    assert (second.version, second.end) == ("a", len(rollout.token_ids))
    by_old, by_new = (expected_logprobs(m, PROMPT, rollout.token_ids) for m in (old, rig.model))
    expected = by_old[: first.end] + by_new[first.end :]
    assert rollout.logprobs == pytest.approx(expected, abs=1e-4)


@torch.inference_mode()
def test_a_request_that_keeps_its_kv_shares_none_of_it_afterwards(rig):
    rollout = Rollout(rig.client)
    post(rig.url, "/pause?mode=keep&clear_cache=false")
    assert load(rig.url)["running"] == 1 and rig.server.metric("replica_paused") == [1]
    old = send_new(rig, "bb")
    post(rig.url, "/resume")
    _, span = rollout.end_after("bb")
    ids, cut = torch.tensor([PROMPT + rollout.token_ids]), len(PROMPT) + span.start - 1
    old_kv = old(ids[:, :cut], logits_to_keep=1).past_key_values
    logits = rig.model(ids[:, cut:-1], past_key_values=old_kv).logits[0]
    expected = logits.log_softmax(-1).gather(1, ids[0, cut + 1 :, None])[:, 0].tolist()
    assert rollout.logprobs[span.start :] == pytest.approx(expected, abs=1e-4)
    assert rig.client.generate(PROMPT + rollout.token_ids, max_tokens=1).cached_tokens == 0


def test_a_pause_waits_for_running_requests_or_aborts_them_and_new_ones_wait(rig):
    rollout = Rollout(rig.client)
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(rig.client.pause, "wait")
        wait_until(lambda: rig.server.info()["state"] == "pausing")
        rollout.read(3)
        rig.client.resume()
        assert waiting.exception().status == 409

        post(rig.url, "/pause")
        rollout.read()
        assert rollout.last.finish_reason == "abort"
        later = threads.submit(rig.client.generate, PROMPT, max_tokens=2, ignore_eos=True)
        send_new(rig, "ccc")
        assert not later.done()
        rig.client.resume()
        assert (later.result().weight_version, later.result().finish_reason) == ("ccc", "length")

    short = Rollout(rig.client, max_tokens=20)
    rig.client.pause("wait")
    short.read()
    assert len(short.token_ids) == 20
    rig.client.resume()


def test_a_beam_search_starts_again_under_new_weights(rig):
    search = {"prompt": PROMPT, "use_beam_search": True, "n": 2, "ignore_eos": True}
    search |= {"max_tokens": 60, "return_token_ids": True}
    with ThreadPoolExecutor(1) as threads:
        across = threads.submit(post, rig.url, COMPLETIONS, **search)
        wait_until(lambda: load(rig.url)["running"])
        rig.client.pause("keep", clear_cache=False)
        send_new(rig, "dddd")
        rig.client.resume()
    assert across.result()["choices"] == post(rig.url, COMPLETIONS, **search)["choices"]


def test_weights_that_come_during_sleep_are_there_after_it(rig):
    rollout = Rollout(rig.client)
    post(rig.url, "/release_memory_occupation")
    assert (rig.server.info()["state"], rig.server.metric("replica_asleep")) == ("asleep", [1])
    send_new(rig, "e")
    post(rig.url, "/resume_memory_occupation", tags=["weights"])
    assert get(rig, "/is_sleeping") == {"is_sleeping": True}
    assert post(rig.url, "/wake_up?tags=kv_cache")["status"] == "awake"
    _, span = rollout.end_after("e")
    expected = expected_logprobs(rig.model, PROMPT, rollout.token_ids)[span.start :]
    assert rollout.logprobs[span.start :] == pytest.approx(expected, abs=1e-4)
    assert rig.server.info()["state"] == "serving"


def test_buckets_take_effect_together_and_old_files_go(rig):
    first, second = halves(weights_of(new := trained(rig.model, 7)))
    assert rig.trainer.send(first, flush_cache=False)["missing_tensors"] == len(second)
    assert_serves(rig.url, rig.model)
    flat = torch.cat([each.flatten() for each in second.values()])
    reply = rig.trainer.announce(second, flush_cache=False, load_format="flattened_bucket")
    rig.trainer.broadcast([flat])
    assert_serves(rig.url, new, reply.result().json()["weight_version"])
    rig.model = new
    wait_until(lambda: len([*rig.received.glob("*/*")]) == 2)


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("module.lm_head.weight", torch.ones(4), "has no tensor module.lm_head.weight"),
        (NORM, torch.ones(65), "has shape [65], but the model needs [64]"),
        (NORM, torch.ones(64, dtype=torch.int64), "is int64, but the model needs float32 or"),
    ],
)
def test_a_tensor_that_does_not_fit_spoils_its_whole_update(rig, name, tensor, complaint):
    first, second = halves(weights_of(trained(rig.model, 8)))
    post(rig.url, "/begin_weight_update")
    rig.trainer.send(first)
    assert complaint in rig.trainer.send({name: tensor}, 400)["message"]
    rig.trainer.send(second)
    assert complaint in refusal(rig.url, "/end_weight_update", 409)["message"]
    assert_serves(rig.url, rig.model)


def test_slimes_rollout_and_disk_sync(rig):
    info = get(rig, "/get_server_info")
    assert (info["tp_size"], info["num_gpus"], info["enable_memory_saver"]) == (1, 1, True)
    assert info["vllm_config"]["weight_transfer_config"] == {"backend": "gloo"}
    params = {"temperature": 0.8, "top_p": 0.3, "top_k": -1, "max_new_tokens": 5, "stop": None}
    params |= {"stop_token_ids": None, "skip_special_tokens": False, "no_stop_trim": True}
    params |= {"spaces_between_special_tokens": False, "sampling_seed": 3}
    params |= {"custom_params": {"return_top_p_token_ids": True}}

    post(rig.url, "/pause_generation")
    assert rig.server.status("/flush_cache") == 200
    rig.model = trained(rig.model, 9)
    rig.model.save_pretrained(rig.folder / "slime")
    post(rig.url, "/update_weights_from_disk", model_path=f"{rig.folder}/slime", weight_version="9")
    assert get(rig, "/get_weight_version") == {"weight_version": "9"}
    post(rig.url, "/continue_generation")

    reply = post(rig.url, GENERATE, input_ids=PROMPT, sampling_params=params, return_logprob=True)
    meta = reply["meta_info"]
    assert meta["weight_versions"] == [{"version": "9", "start": 0, "end": 5}]
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta[f"top_p_token_{name}"]), np.int32)
        for name in ("ids", "offsets")
    )
    tempered = (logprobs_of_output(rig.model, PROMPT, reply["output_ids"]) / 0.8).softmax(-1)
    rows = zip(tempered, np.split(ids, offsets[1:-1]), meta["output_token_logprobs"], strict=True)
    for probs, nucleus, (logprob, token_id, _) in rows:
        probs = probs.double().numpy()
        kept = probs[nucleus]
        assert kept.sum() == pytest.approx(np.sort(probs)[-len(kept) :].sum(), abs=1e-6)
        assert kept.sum() - kept.min() - 1e-5 < 0.3 < kept.sum() + 1e-5
        assert logprob == pytest.approx(np.log(probs[token_id] / kept.sum()), abs=1e-4)

    rollout = Rollout(rig.client)
    assert http.post(rig.url + "/abort_request", json={"abort_all": True}).is_success
    wait_until(lambda: not get(rig, "/v1/loads?include=core")["loads"][0]["num_running_reqs"])
    rollout.read()
    assert rollout.last.finish_reason == "abort"


def test_prime_rls_rollout_and_disk_sync(rig):
    name, rollout = get(rig, "/v1/models")["data"][0]["id"], Rollout(rig.client)
    rig.model = trained(rig.model, 10)
    rig.model.save_pretrained(rig.folder / "step_1")
    post(rig.url, "/pause?mode=keep&clear_cache=false")
    version = post(rig.url, "/update_weights", weight_dir=f"{rig.folder}/step_1")["weight_version"]
    post(rig.url, "/resume")
    assert len(rollout.end_after(version)) == 2

    params = {"temperature": 0.7, "max_tokens": 4, "logprobs": 0, "logprobs_mode": "sampled"}
    (choice,) = post(rig.url, TOKENS, model=name, token_ids=PROMPT, sampling_params=params)[
        "choices"
    ]
    served = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    expected = expected_logprobs(rig.model, PROMPT, choice["token_ids"], 0.7)
    assert served == pytest.approx(expected, abs=1e-4)
    assert choice["sampling_mask"] is None
    assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 4}]


def test_sampling_masks_follow_filters_and_penalties(rig):
    params = {"top_k": 3, "max_tokens": 12, "n": 2, "presence_penalty": 2, "logit_bias": {7: 9}}
    for choice in post(rig.url, TOKENS, token_ids=PROMPT, sampling_params=params)["choices"]:
        logits = logprobs_of_output(rig.model, PROMPT, output := choice["token_ids"]).clone()
        logits[:, 7] += 9
        for position in range(len(output)):
            logits[position, sorted(set(output[:position]))] -= 2
        assert choice["sampling_mask"] == logits.topk(3).indices.sort().values.tolist()
    greedy = rig.client.generate(PROMPT, temperature=0, max_tokens=3, return_sampling_mask=True)
    assert greedy.sampling_mask == [[each] for each in greedy.token_ids]
    unfiltered = refusal(rig.url, GENERATE, input_ids=PROMPT, return_sampling_mask=True)
    assert "needs top_k, top_p or min_p" in unfiltered["message"]


def test_a_replica_restarts_with_the_trainers_weights_and_its_group_lives_on(rig):
    rig.model.model.norm.weight.data += 0.5  # only this one, over the folder's others
    rig.trainer.send({NORM: weights_of(rig.model)[NORM]}, weight_version="partial")
    rig.client.sleep()
    rig.server.processes("worker")[0].kill()
    wait_until(lambda: rig.server.status("/health") == 503)
    assert not any("worker" in each.cmdline() for each in children(rig))  # the memory isn't ours
    rig.client.wake_up()
    assert_serves(rig.url, rig.model, "partial")
    send_new(rig, "whole")
    assert_serves(rig.url, rig.model, "whole")


def children(rig):
    alive = psutil.Process(rig.server.popen.pid).children()
    return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_a_trainer_that_dies_halfway_changes_nothing(rig, tmp_path):
    post(rig.url, "/pause_generation")
    die_halfway(rig.server, trained(rig.model, 12), tmp_path)
    post(rig.url, "/continue_generation")
    assert_serves(rig.url, rig.model)
    assert sum("receiver" in each.cmdline() for each in children(rig)) == 1  # the other trainer's
