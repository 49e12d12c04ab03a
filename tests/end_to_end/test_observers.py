"""Observers and provider plug-ins in a real server, against transformers."""

import re
import sys
from pathlib import Path

import pytest
import torch
from http_calls import COMPLETIONS, events, post
from reference import load_reference, logprobs_of_output

from stretto.client import StrettoError
from stretto.deploy import launch
from stretto.worker.sampling import register_backend, registry

DOCS = Path(__file__).parents[2] / "docs"
PROMPT = [504, 3575, 282, 4649, 314]
SAMPLED = {"temperature": 1.0, "seed": 3, "max_tokens": 8, "ignore_eos": True}


def example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return code


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """With the observer and the provider that the docs build."""
    folder = tmp_path_factory.mktemp("plug-ins")
    (folder / "regret.py").write_text(example("observers.md"))
    (folder / "my_sampler.py").write_text(example("sampling.md"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(registry, "_registered", {})
        from my_sampler import NoNucleus

        register_backend("no-nucleus", NoNucleus)
        settings = {"sampling_backend": "no-nucleus", "device": "cpu", "max_num_seqs": 4}
        observers = ["regret:Regret", "sample_observers:Faulty"]
        with launch(tiny_model, observer=observers, **settings) as client:
            yield client
        del sys.modules["my_sampler"]


@pytest.fixture(scope="module")
def logprobs_of(tiny_model):
    model = load_reference(tiny_model)
    return lambda output: logprobs_of_output(model, PROMPT, output)


def test_the_observer_of_the_docs_and_entropy_match_transformers(server, logprobs_of):
    result = server.generate(PROMPT, observers=["regret", "entropy"], **SAMPLED)
    logprobs, regrets = logprobs_of(result.token_ids), result.observations["regret"]
    gaps = logprobs.amax(1) - logprobs[range(8), result.token_ids]
    entropy = torch.distributions.Categorical(logits=logprobs).entropy()
    assert [regret["favourite"] for regret in regrets] == logprobs.argmax(1).tolist()
    assert [regret["gap"] for regret in regrets] == pytest.approx(gaps.tolist(), abs=1e-3)
    assert result.observations["entropy"] == pytest.approx(entropy.tolist(), abs=1e-3)
    assert result.token_ids == server.generate(PROMPT, **SAMPLED).token_ids


def test_masked_mass_is_what_the_grammar_took_away(server, logprobs_of):
    result = server.generate(PROMPT, regex="[0-9]{3}", observers=["masked_mass"], **SAMPLED)
    digits = list(range(32, 42))  # SmolLM2 has no other token that is only digits
    assert set(result.token_ids[:3]) <= set(digits)
    left = logprobs_of(result.token_ids)[:3, digits].exp().sum(1)
    assert result.observations["masked_mass"][:3] == pytest.approx((1 - left).tolist(), abs=1e-5)


def test_streamed_values_join_up_and_stop_with_their_tokens(server):
    url = server.server_info()["url"]
    body = {"prompt": PROMPT, "observers": ["entropy"], "return_token_ids": True, **SAMPLED}
    (whole,) = post(url, COMPLETIONS, **body)["choices"]
    stop = whole["text"][len(whole["text"]) // 2 :][:3]
    pieces = [event["choices"][0] for event in events(url, COMPLETIONS, **body, stop=stop)]
    values = [value for piece in pieces for value in piece["observations"]["entropy"]]
    count = sum(len(piece["token_ids"]) for piece in pieces)
    assert 0 < count < 8
    assert values == pytest.approx(whole["observations"]["entropy"][:count], abs=1e-4)


def test_an_observer_that_raises_fails_only_its_own_request(server):
    options = SAMPLED | {"max_tokens": 60, "observers": ["entropy"]}
    beside = server.stream(PROMPT, **options)
    deltas = [next(beside)]
    with pytest.raises(StrettoError, match=r"'faulty' failed.*no luck"):
        server.generate(PROMPT, observers=["faulty"], **SAMPLED)
    deltas += beside
    assert sum(len(delta.observations["entropy"]) for delta in deltas) == 60


def test_what_the_server_lacks_is_refused(server):
    with pytest.raises(StrettoError, match="entropy, masked_mass, regret, faulty"):
        server.generate(PROMPT, observers=["surprise"])
    with pytest.raises(StrettoError, match="top_p"):
        server.generate(PROMPT, top_p=0.5, **SAMPLED)
