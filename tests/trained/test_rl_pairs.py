"""Pauses, sleep and a trainer's weights, on a server that has every other kind of state too."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from draft_heads import write_eagle3, write_with_mtp
from http_calls import COMPLETIONS, load, post, wait_until
from local_engine import LocalEngine
from peft_adapters import write_adapter
from reference import load_reference
from servers import serving
from tiny_models import VOCAB, add_tokenizer, write_tiny_model
from trainers import PROMPT, Rollout, expected_logprobs, trained, weights_of

from stretto.client import Client
from stretto.client.trainer import WeightSender

pytestmark = pytest.mark.trained

FLAGS = "--device=cpu --grammar-backend=none --api-server-count=1 --max-num-seqs=4"
FLAGS += " --allow-weight-transfer --zmq-endpoint=tcp://127.0.0.1:* --no-speculative-adaptive"
FLAGS += " --kv-offloading-size=0.05 --max-model-len=600 --spare-processes"
# Of so few tokens, a random head often guesses the next.
SAMPLING = {"allowed_token_ids": [500, 501, 502], "logprobs_mode": "model", "ignore_eos": True}
STOPS = [("pause", "resume"), ("sleep", "wake_up")]
LONG = [[token, *range(600, 900)] for token in range(11, 16)]  # more than the device's cache holds


@pytest.fixture(scope="module", params=["recurrent-mtp", "eagle3-trees"])
def rig(request, tmp_path_factory):
    """`model` always has the weights that the server should have."""
    folder, sampling = tmp_path_factory.mktemp("pairs"), SAMPLING
    if request.param == "recurrent-mtp":
        sizes = {"vocab_size": VOCAB, "max_position_embeddings": 600}
        model = write_with_mtp(folder / "base", "Qwen3_5MoeForCausalLM", **sizes).target
        add_tokenizer(folder / "base")
        state = LocalEngine(folder / "base", speculative_algorithm="mtp").runner.spec.state
        flags = f"--speculative-algorithm=mtp --kv-cache-tokens={640 + 4 * 16 * state.pages}"
    else:
        model = load_reference(write_tiny_model(folder / "base", num_hidden_layers=4))
        write_eagle3(folder / "head", model)
        flags = f"--draft-model={folder}/head --speculative-eagle-topk=2 --kv-cache-tokens=704"
        sampling = {"ignore_eos": True}
    write_adapter(model, folder / "adapter")
    flags += f" {FLAGS} --lora-modules tuned={folder}/adapter --allow-weight-updates={folder}"
    with serving(folder / "base", *flags.split()) as server:
        with Client(server.info()["zmq_endpoint"]) as client, WeightSender(client) as sender:
            yield SimpleNamespace(**locals())
        assert not server.recoveries()["internal_error"]


def send_new(rig, version, unchanged=()):
    """Returns the old model."""
    old, rig.model = rig.model, trained(rig.model, len(version))
    same = {name: each for name, each in weights_of(old).items() if name.endswith(unchanged)}
    rig.model.load_state_dict(same, strict=False)
    rig.sender.send(rig.model.named_parameters(), version)
    return old


def with_adapter(rig):
    return write_adapter(rig.model, rig.folder / "scratch")  # seeded, so the same as the server's


def checked_hit(rig, prompt, tuned=False):
    """Checks a reply against the current weights, and returns its cached tokens."""
    options = rig.sampling | ({"lora_path": "tuned"} if tuned else {})
    reply = rig.client.generate(prompt, max_tokens=8, return_logprob=True, **options)
    expected = expected_logprobs(with_adapter(rig) if tuned else rig.model, prompt, reply.token_ids)
    assert [each for each, *_ in reply.output_token_logprobs] == pytest.approx(expected, abs=1e-3)
    return reply.cached_tokens


@pytest.mark.parametrize(("stop", "go_on"), STOPS)
def test_a_kept_request_is_computed_again_with_its_adapter(rig, stop, go_on):
    rollout = Rollout(rig.client, max_tokens=550, lora_path="tuned", **rig.sampling)
    rollout.read(15)
    getattr(rig.client, stop)()
    old = with_adapter(rig)
    send_new(rig, stop)
    getattr(rig.client, go_on)()
    first, _ = rollout.end_after(stop)
    by_old, by_new = (
        expected_logprobs(model, PROMPT, rollout.token_ids) for model in (old, with_adapter(rig))
    )
    assert rollout.logprobs == pytest.approx(by_old[: first.end] + by_new[first.end :], abs=1e-3)
    assert sum(rig.server.metric("draft_tokens_total"))


@torch.no_grad()
def test_a_request_that_keeps_its_state_shares_none_of_it(rig):
    rollout = Rollout(rig.client, max_tokens=550, **rig.sampling)
    rollout.read(10)
    rig.client.pause(clear_cache=False)
    # These would reach back to the tokens in a state's ring, which transformers doesn't have.
    old = send_new(rig, "a", unchanged=("conv1d.weight", "A_log", "dt_bias"))
    rig.client.resume()
    while len(rollout.token_ids) < 110:  # past further checkpoints
        rollout.read(1)
    _, span = rollout.end_after("a")
    assert checked_hit(rig, PROMPT + rollout.token_ids) == 0
    ids, cut = torch.tensor([PROMPT + rollout.token_ids]), len(PROMPT) + span.start - 1
    cache = old(ids[:, :cut], logits_to_keep=1, use_cache=True).past_key_values
    for position in range(cut, len(ids[0]) - 1):
        logits = rig.model(ids[:, position, None], past_key_values=cache).logits[0, 0]
        expected = logits.log_softmax(0)[ids[0, position + 1]].item()
        assert rollout.logprobs[position + 1 - len(PROMPT)] == pytest.approx(expected, abs=1e-3)


def test_the_host_cache_is_emptied_by_new_weights_and_by_sleep(rig):
    def fill():
        assert not any(checked_hit(rig, prompt) for prompt in LONG)
        (before,) = rig.server.metric("host_cache_loaded_pages_total")
        assert checked_hit(rig, LONG[0]) > 240
        assert rig.server.metric("host_cache_loaded_pages_total")[0] > before

    fill()
    send_new(rig, "bb")
    fill()
    rig.client.sleep()
    rig.client.wake_up()
    fill()


@pytest.mark.parametrize(("stop", "go_on"), STOPS)
def test_a_beam_search_starts_again(rig, stop, go_on):
    search = {"prompt": PROMPT, "use_beam_search": True, "n": 2, "ignore_eos": True}
    search |= {"max_tokens": 60, "return_token_ids": True}
    with ThreadPoolExecutor(1) as threads:
        across = threads.submit(post, rig.server.url, COMPLETIONS, **search)
        wait_until(lambda: load(rig.server.url)["running"])
        getattr(rig.client, stop)()
        send_new(rig, "ccc")
        getattr(rig.client, go_on)()
    assert across.result()["choices"] == post(rig.server.url, COMPLETIONS, **search)["choices"]


def test_spares_come_up_with_the_latest_weights(rig):
    rig.model = trained(rig.model, 4)
    rig.model.save_pretrained(rig.folder / "step")
    rig.client.update_weights_from_disk("step")
    rig.server.processes("worker")[0].kill()
    checked_hit(rig, LONG[0], tuned=True)

    rollout = Rollout(rig.client, max_tokens=550, **rig.sampling)
    rig.client.pause(clear_cache=False)
    send_new(rig, "eeeee")
    rig.server.processes("worker")[0].kill()
    wait_until(lambda: rig.server.restarts() == 2)
    rig.client.resume()
    _, span = rollout.end_after("eeeee")
    expected = expected_logprobs(rig.model, PROMPT, rollout.token_ids)
    assert rollout.logprobs[span.start :] == pytest.approx(expected[span.start :], abs=1e-3)
    checked_hit(rig, LONG[0], tuned=True)
