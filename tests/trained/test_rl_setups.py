"""A trainer's weights on several ranks and replicas, with quantisation, adapters and drafts."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import pytest
import torch
from draft_heads import write_eagle3
from http_calls import GENERATE, post
from peft_adapters import write_adapter
from reference import load_reference, logprobs_of_output
from servers import await_replacement, serving
from sglang_trainer import SglangTrainer, halves
from tiny_models import write_tiny_model, write_with_tokenizer
from trainers import (
    PROMPT,
    Rollout,
    assert_serves,
    die_halfway,
    expected_logprobs,
    trained,
    weights_of,
)

from stretto.client import BadRequestError, Client
from stretto.client.trainer import WeightSender

pytestmark = pytest.mark.trained

FLAGS = ["--device=cpu", "--grammar-backend=none", "--max-num-seqs=4", "--allow-weight-transfer"]
FLAGS += ["--zmq-endpoint=tcp://127.0.0.1:*"]
MODES = ("wait", "abort", "keep", "keep")


def test_every_rank_of_every_replica_gets_them_and_restarts_with_them(tiny_model, tmp_path):
    model = load_reference(tiny_model)
    flags = ["-tp=2", "-dp=2", "--api-server-count=2", "--speculative-algorithm=ngram"]
    with (
        serving(tiny_model, *FLAGS, *flags, "--load-format=dummy") as server,
        Client(server.info()["zmq_endpoint"]) as client,
        WeightSender(client) as sender,
    ):
        assert server.info()["num_gpus"] == 4
        sender.send(model.named_parameters(), "first")
        assert_serves(server.url, model, "first", n=12)
        assert all(server.metric("generation_tokens_total"))

        rollouts, count = [Rollout(client, seed=i) for i in range(2)], len(server.processes())
        client.pause(clear_cache=False)
        (killed := server.processes("worker")[1]).kill()
        model = trained(model, 1)
        sender.send(model.named_parameters(), "second")
        await_replacement(server, killed, count)
        client.resume()
        for rollout in rollouts:
            assert [span.version for span in rollout.end_after("second")] == ["first", "second"]
        before = server.metric("generation_tokens_total")
        assert_serves(server.url, model, "second", n=12)
        assert all(map(float.__gt__, server.metric("generation_tokens_total"), before))
        with pytest.raises(BadRequestError, match="has no tensor"):
            sender.send([("stranger", torch.ones(2))])


def test_vllms_calls_over_gloo_to_a_server_that_quantises(tiny_model, tmp_path):
    """A CPU multiplies the codes out, so the same weights from disk must give the same bits."""
    flags = ["--quantization=fp8", f"--allow-weight-updates={tmp_path}"]
    model, params = trained(load_reference(tiny_model), 1).bfloat16(), {"sampling_seed": 1}

    def logprobs():
        post(server.url, "/reset_prefix_cache")
        body = {"input_ids": PROMPT, "sampling_params": params | {"max_new_tokens": 8}}
        reply = post(server.url, GENERATE, return_logprob=True, **body)
        return reply["meta_info"]["output_token_logprobs"]

    def send(tensors):
        info = {"names": [*tensors], "shapes": [each.shape for each in tensors.values()]}
        info["dtype_names"] = ["bfloat16"] * len(tensors)
        reply = trainer.calls.submit(post, server.url, "/update_weights", update_info=info)
        trainer.broadcast(tensors.values())
        reply.result()

    def as_from_disk(name):
        received = logprobs()
        model.save_pretrained(tmp_path / name)
        post(server.url, "/update_weights_from_disk", model_path=name)
        return received == logprobs()

    with serving(tiny_model, *FLAGS, *flags) as server:
        first, trainer = logprobs(), SglangTrainer(server.url, route="/init_weight_transfer_engine")
        post(server.url, "/start_weight_update")
        for half in halves(weights_of(model)):  # so that fused matrices come apart
            send(half)
        assert logprobs() == first
        assert (
            post(server.url, "/finish_weight_update", weight_version="a")["weight_version"] == "a"
        )
        assert (whole := logprobs()) != first and as_from_disk("whole")

        name = "model.layers.0.self_attn.k_proj.weight"
        send({name: weights_of(model)[name].mul_(2)})
        assert logprobs() != whole and as_from_disk("partial")


def test_adapters_stay_on_the_new_weights(tiny_model, tmp_path):
    base = load_reference(tiny_model)
    write_adapter(base, tmp_path / "first")
    model = trained(base, 1)
    adapted = write_adapter(model, tmp_path / "same")
    with serving(tiny_model, *FLAGS, f"--lora-modules=tuned={tmp_path}/first") as server:
        post(
            server.url,
            GENERATE,
            input_ids=PROMPT,
            lora_path="tuned",
            sampling_params={"max_new_tokens": 1},
        )
        post(server.url, "/sleep")
        SglangTrainer(server.url).send(weights_of(model))
        post(server.url, "/wake_up")
        assert_serves(server.url, adapted, lora_path="tuned")
        assert_serves(server.url, model)


@pytest.mark.parametrize("case", ["Qwen3MoeForCausalLM", "Qwen3_5ForCausalLM"])
def test_experts_in_the_trainers_layout_and_recurrent_layers(tmp_path, case):
    """transformers stores one matrix for each expert, and holds them stacked."""
    folder = write_with_tokenizer(tmp_path, case)
    model = trained(load_reference(folder), 1)
    model.set_experts_implementation("eager")
    with (
        serving(folder, *FLAGS) as server,
        Client(server.info()["zmq_endpoint"]) as client,
        WeightSender(client) as sender,
    ):
        rollout = Rollout(client)
        client.sleep()
        sender.send(model.named_parameters(), "new")
        client.wake_up()
        _, span = rollout.end_after("new")
        expected = expected_logprobs(model, PROMPT, rollout.token_ids)
        assert rollout.logprobs[span.start :] == pytest.approx(expected[span.start :], abs=1e-3)


def test_trainers_that_die_between_calls_or_hang_in_one(tiny_model, tmp_path):
    model = load_reference(tiny_model)
    with serving(
        tiny_model, *FLAGS, "--weight-transfer-timeout=12", "--watchdog-timeout=4"
    ) as server:
        post(server.url, "/pause")
        die_halfway(server, trained(model, 1), tmp_path, sent=0)
        silent = SglangTrainer(server.url).announce(weights_of(model)).result()
        assert silent.status_code == 409 and "--weight-transfer-timeout" in silent.text
        post(server.url, "/resume")
        assert_serves(server.url, model, "default")
        assert server.restarts() == 0


def test_draft_trees_go_through_an_update_and_a_sleep_with_their_masks(tmp_path):
    folder = write_tiny_model(tmp_path / "target", head_dim=128)
    (head := tmp_path / "head").mkdir()
    write_eagle3(head, model := load_reference(folder), eagle_aux_hidden_state_layer_ids=(0, 1, 1))
    flags = [f"--draft-model={head}", "--speculative-algorithm=eagle3", "--no-speculative-adaptive"]
    flags += ["--speculative-eagle-topk=3", "--speculative-num-steps=2"]
    with (
        serving(folder, *FLAGS, *flags) as server,
        Client(server.info()["zmq_endpoint"]) as client,
        WeightSender(client) as sender,
    ):
        rollout = Rollout(client, temperature=2, logprobs_mode="model")
        client.pause(clear_cache=False)
        sender.send(trained(model, 1).named_parameters(), "kept")
        client.resume()
        while rollout.last.weight_version != "kept":
            rollout.read(1)
        client.sleep()
        sender.send((model := trained(model, 2)).named_parameters(), "woken")
        client.wake_up()
        *_, span = rollout.end_after("woken")
        expected = expected_logprobs(model, PROMPT, rollout.token_ids)
        assert rollout.logprobs[span.start :] == pytest.approx(expected[span.start :], abs=1e-3)

        before, few = server.metric("accepted_draft_tokens_total"), [*range(500, 504)]
        options = {"allowed_token_ids": few, "top_k": 2, "frequency_penalty": 0.5, "seed": 1}
        reply = client.generate(PROMPT, max_tokens=40, return_sampling_mask=True, **options)
        logits = logprobs_of_output(model, PROMPT, reply.token_ids)[:, few]
        drawn = torch.nn.functional.one_hot(torch.tensor(reply.token_ids) - 500, 4)
        penalised = logits - 0.5 * (drawn.cumsum(0) - drawn)
        assert reply.sampling_mask == (penalised.topk(2).indices.sort().values + 500).tolist()
        assert server.metric("accepted_draft_tokens_total") > before


def test_any_order_of_calls_and_crashes_gives_each_token_its_version(tiny_model):
    random, models = Random(0), {"default": load_reference(tiny_model)}
    with (
        serving(tiny_model, *FLAGS, "-dp=2", "--api-server-count=2") as server,
        Client(server.info()["zmq_endpoint"]) as client,
        WeightSender(client) as sender,
        ThreadPoolExecutor(200) as threads,
    ):

        def roll_out():
            params = {"max_new_tokens": random.randint(1, 60), "ignore_eos": True, "n": 2}
            body = {"input_ids": PROMPT, "return_logprob": True, "sampling_params": params}
            replies.append(threads.submit(post, server.url, GENERATE, **body))

        def update():
            models[version := str(len(models))] = trained(models["default"], len(models))
            sender.send(models[version].named_parameters(), version)

        def serve_a_little():
            client.wake_up()
            client.resume()
            time.sleep(random.random() / 10)

        calls = [roll_out, roll_out, update, serve_a_little] * 3 + [client.resume, client.sleep]
        calls += [partial(client.pause, mode, clear) for mode in MODES for clear in (True, False)]
        calls += [partial(client.sleep, ["kv_cache"], "wait"), partial(client.wake_up, ["weights"])]
        replies = []
        for turn in range(150):
            random.choice(calls)()
            if turn % 60 == 30:
                random.choice(server.processes("worker")).kill()
        serve_a_little()
        choices = [choice for reply in replies for choice in reply.result()]
        assert set(+server.recoveries()) == {"replica_restart"}
    for choice in choices:
        spans, output = choice["meta_info"]["weight_versions"], choice["output_ids"]
        assert [i for span in spans for i in range(span["start"], span["end"])] == [
            *range(len(output))
        ]
        # After the first span, the KV may be of either version.
        for span in spans[:1]:
            served = [each[0] for each in choice["meta_info"]["output_token_logprobs"]]
            expected = expected_logprobs(models[span["version"]], PROMPT, output[: span["end"]])
            assert served[: span["end"]] == pytest.approx(expected, abs=1e-3)
    assert sum(len(choice["meta_info"]["weight_versions"]) > 1 for choice in choices) > 2
