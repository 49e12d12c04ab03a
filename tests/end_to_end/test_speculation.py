"""Drafts change nothing but the number of steps."""

import collections
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import scipy.stats
import torch
from draft_heads import write_eagle3
from fake_engine import FAKE_MODEL
from http_calls import COMPLETIONS, http, load, post, wait_until
from reference import load_reference
from servers import assert_same_reply, serving
from tiny_models import write_tiny_model

from stretto.deploy import StartError, launch
from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.deploy.config.speculation import resolve_speculation
from stretto.protocol.settings import Settings

SCHEMA = {
    "type": "object",
    "properties": {"first_name": {"enum": ["Ann", "Bo"]}, "is_a_customer": {"type": "boolean"}},
    "required": ["first_name", "is_a_customer"],
    "additionalProperties": False,
}
SERVER = {"device": "cpu", "chat_template": "{{ messages[0].content }}<think>"}
TWO_BRANCHES = {"speculative_algorithm": "mtp", "speculative_eagle_topk": 2}
SHALLOW = {"speculative_num_steps": 2}
FEW = [*range(500, 504)]  # so that a random model repeats itself
CASES = [
    {"temperature": 0, "allowed_token_ids": FEW},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 3, "allowed_token_ids": FEW},
    {"allowed_token_ids": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"allowed_token_ids": FEW, "stop_token_ids": [503], "min_tokens": 20},
    {"regex": "(ab|cd|e){40}", "bad_words": ["eee"], "presence_penalty": 1.0},
    {"json_schema": SCHEMA, "disable_any_whitespace": True, "temperature": 0},
    {"json_schema": SCHEMA, "observers": ["entropy", "masked_mass"]},
    {"regex": "the quick brown fox jumps over the lazy dog", "max_tokens": 5},
    {"regex": "one two three four( five)*", "stop": " five"},
    {"temperature": 0.3, "logprobs_mode": "sampled", "top_k": 5},
    {"temperature": 2.0, "observers": ["entropy"]},  # the noise decides, so trees are accepted
    {"json_schema": SCHEMA, "complete_within_budget": True, "max_tokens": 18},
    {"regex": "( [a-z]+ is the end)+!{9}", "complete_within_budget": True},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model, a slightly different one to draft for it, and a random EAGLE-3 head."""
    target, draft = (write_tiny_model(tmp_path_factory.mktemp("m"), head_dim=128) for _ in "td")
    weights = safetensors.torch.load_file(draft / "model.safetensors")
    weights["lm_head.weight"] += 0.05 * torch.randn_like(weights["lm_head.weight"])
    safetensors.torch.save_file(weights, draft / "model.safetensors")
    head = tmp_path_factory.mktemp("head")
    write_eagle3(head, load_reference(target), eagle_aux_hidden_state_layer_ids=(0, 1, 1))
    return target, draft, head


def replies(client):
    common = {"max_tokens": 40, "return_logprob": True, "top_logprobs_num": 2, "seed": 5}
    prompts = ["Count: one, two, three", '{"k":7}' * 5]
    found = [reply for case in CASES for reply in client.generate(prompts, **common | case)]
    assert found[-1].stop_reason == "budget"
    thinking = common | {"thinking_token_budget": 6, "logit_bias": dict.fromkeys(FEW[:2], 50)}
    thought = client.chat([{"role": "user", "content": "Hi"}], **thinking)
    assert "</think>" in thought.text
    return [*found, thought]


def metric(client, name):
    text = http.get(client.server_info()["url"] + "/metrics").text
    return float(re.search(rf"^stretto_{name}{{.*}} (.*)$", text, re.M)[1])


@pytest.fixture(scope="module")
def plain(models):
    with launch(models[0], **SERVER) as client:
        return replies(client)


@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": '{"method": "ngram", "num_speculative_tokens": 3}'},
        {"speculative_algorithm": "grammar", "grammar_backend": "llguidance"},
        {"speculative_algorithm": "draft", "kv_cache_tokens": 96, "block_size": 4} | SHALLOW,
        {"speculative_algorithm": "grammar,ngram,draft", "tensor_parallel_size": 2} | SHALLOW,
        {"speculative_algorithm": "EAGLE3", "speculative_eagle_topk": 3} | SHALLOW,
    ],
    ids=["ngram", "grammar", "draft-with-preemption", "all-on-two-ranks", "eagle3"],
)
def test_replies_are_the_same_with_and_without_drafts(models, plain, settings):
    algorithm = settings.get("speculative_algorithm", "")
    draft = models[1] if "draft" in algorithm else models[2] if algorithm == "EAGLE3" else None
    with launch(
        models[0], **SERVER, draft_model=draft, speculative_adaptive=False, **settings
    ) as client:
        drafted = replies(client)
        assert (
            20
            < metric(client, "accepted_draft_tokens_total")
            < metric(client, "draft_tokens_total")
        )
        assert (metric(client, "draft_trees_total") > 20) == (algorithm == "EAGLE3")
        assert client.server_info()["load"]["pages_in_use"] == 0
    for ours, theirs in zip(drafted, plain, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert (ours.finish_reason, ours.stop_reason) == (theirs.finish_reason, theirs.stop_reason)
        for name, values in theirs.observations.items():
            assert ours.observations[name] == pytest.approx(values, abs=1e-3)
        logprobs = ([entry[0] for entry in r.output_token_logprobs] for r in (ours, theirs))
        assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-3)


def test_drafts_and_beams_outlive_their_worker(models):
    flags = "--device=cpu --grammar-backend=none --no-speculative-adaptive --api-server-count=1"
    common = {"ignore_eos": True, "logprobs": 1, "return_token_ids": True}
    drafted = common | {"prompt": "Once", "max_tokens": 60, "seed": 7, "frequency_penalty": 0.5}
    search = common | {"prompt": ["A", "B"], "max_tokens": 60, "use_beam_search": True, "n": 2}
    with serving(models[0], f"--draft-model={models[1]}", *flags.split()) as server:

        def beams():
            return [c["token_ids"] for c in post(server.url, COMPLETIONS, **search)["choices"]]

        calm, calm_beams = server.stream(**drafted), beams()
        (worker,), (before,) = server.processes("worker"), server.metric("draft_tokens_total")
        with ThreadPoolExecutor() as threads:
            searching = threads.submit(beams)
            wait_until(lambda: load(server.url)["running"] == 4)
            assert_same_reply(server.stream(worker.kill, **drafted), calm)
            assert searching.result() == calm_beams
        assert (server.restarts(), server.metric("resumed_requests_total")) == (1, [5])
        assert server.metric("draft_tokens_total")[0] > before + 20
        assert load(server.url)["pages_in_use"] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rejection_sampling_keeps_the_distribution(tmp_path, device):
    """The second and third tokens are drafted, by an unrelated model."""
    target = write_tiny_model(tmp_path / "target", head_dim=128)
    draft = write_tiny_model(tmp_path / "draft", "qwen3", head_dim=128, intermediate_size=32)
    prompt, allowed, temperature = [5, 6, 7], FEW[:3], 2.0
    outputs = torch.cartesian_prod(*[torch.arange(3)] * 4)
    with torch.inference_mode():
        ids = torch.cat([torch.tensor(prompt).expand(len(outputs), -1), outputs + FEW[0]], 1)
        logits = load_reference(target)(ids).logits[:, len(prompt) - 1 : -1, allowed]
    chances = (
        (logits.double() / temperature).softmax(-1).gather(2, outputs[..., None]).prod(1)[:, 0]
    )

    settings = {"speculative_acceptance": "rejection", "speculative_adaptive": False}
    settings |= {"grammar_backend": "none", "max_num_seqs": 8, "kv_cache_tokens": 4096}
    with launch(target, device=device, draft_model=draft, **settings) as client:
        options = {"max_tokens": 4, "temperature": temperature, "allowed_token_ids": allowed}
        rounds = [client.generate(prompt, n=200, seed=seed, **options) for seed in range(4)]
        accepted = metric(client, "accepted_draft_tokens_total")
        assert 300 < accepted < 0.9 * metric(client, "draft_tokens_total")
    seen = collections.Counter(tuple(r.token_ids) for results in rounds for r in results)
    counts = torch.tensor([seen[tuple(output)] for output in (outputs + FEW[0]).tolist()])
    common = chances * 800 >= 5
    observed, expected = (
        [*x[common].tolist(), float(x[~common].sum())] for x in (counts, chances * 800)
    )
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"speculative_algorithm": "medusa"}, "grammar, draft, mtp, eagle3; not medusa"),
        ({"speculative_algorithm": "NEXTN"}, "has no MTP head"),
        ({"speculative_algorithm": "mtp,draft"}, "only one of mtp and draft"),
        ({"speculative_algorithm": "ngram", "speculative_num_steps": 2}, "needs one of draft"),
        ({"speculative_algorithm": "ngram", "speculative_eagle_topk": 2}, "needs .* eagle3 or mtp"),
        ({"speculative_algorithm": "ngram,mtp", "speculative_eagle_topk": 2}, "with ngram"),
        ({"speculative_algorithm": "mtp", "speculative_eagle_topk": 16}, "num-steps up to 4"),
        (TWO_BRANCHES | {"speculative_num_steps": 2}, "--speculative-tokens up to 6"),
        ({"speculative_config": {"method": "mtp", "draft_tensor_parallel_size": 2}}, "always 1"),
        ({"speculative_algorithm": "draft"}, "need each other"),
        ({"speculative_tokens": 3}, "need --speculative-algorithm"),
        ({"speculative_algorithm": "grammar", "ngram_max": 3}, "--speculative-algorithm ngram"),
        (
            {
                "speculative_config": '{"method": "ngram", "num_speculative_tokens": 3}',
                "speculative_tokens": 5,
            },
            "not both",
        ),
        ({"speculative_config": '{"method": "ngram", "prompt_lookup_min": 0}'}, "ngram.min"),
        ({"speculative_config": '{"method": "ngram", "tree": 1}'}, "unknown field `tree`"),
    ],
)
def test_bad_settings_are_refused(tiny_model, settings, complaint):
    with pytest.raises(StartError, match=complaint):
        launch(tiny_model, **settings).__enter__()


@pytest.mark.parametrize(("bound", "value", "bounds"), [("min", 10, (10, 10)), ("max", 1, (1, 1))])
def test_one_lookup_bound_is_enough(bound, value, bounds):
    config = json.dumps({"method": "ngram", f"prompt_lookup_{bound}": value})
    settings, _ = resolve_speculation(Settings(speculative_config=config), FAKE_MODEL)
    assert (settings.ngram_min, settings.ngram_max) == bounds


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    tokenizer = write_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<repo_name>", "<other>"))
    with pytest.raises(StartError, match="another vocabulary"):
        launch(tiny_model, draft_model=tmp_path).__enter__()


@pytest.mark.parametrize("method", [{}, {"method": "eagle3"}])
def test_vllms_config_names_a_head(models, method):
    config = {"model": str(models[2]), "num_speculative_tokens": 2} | method
    asked = Settings(model=str(models[0]), speculative_config=config)
    settings, model = resolve_speculation(asked, read_checkpoint(asked))
    assert (settings.speculator, settings.draft_depth) == ("eagle3", 2)
    assert settings.host_proposers == ("grammar",)
    assert model.draft.folder == str(models[2])


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"vocab_size": 99}, "for a model with vocab_size 99, not 49152"),
        ({"target_hidden_size": 32}, "for a model with hidden_size 32, not 64"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}, r"layers \[1, 2\]"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"num_hidden_layers": 2}, "has one layer"),
    ],
)
def test_a_head_for_another_model_is_refused(models, tmp_path, fields, complaint):
    config = json.loads((models[2] / "config.json").read_text())
    if "eagle_config" in fields:
        del config["eagle_aux_hidden_state_layer_ids"]
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(StartError, match=f"--draft-model: .*{complaint}"):
        launch(models[0], draft_model=tmp_path).__enter__()
