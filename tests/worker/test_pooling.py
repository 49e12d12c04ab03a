"""Pooled vectors equal sentence-transformers' and transformers', however the engine gets there."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from architectures import CASES, VOCAB, write_checkpoint
from local_engine import LocalEngine

from stretto.deploy.config.checkpoint import describe
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(1, VOCAB) for _ in range(length)] for length in (9, 160, 1, 41, 33)]
CRAMPED = {"max_num_batched_tokens": 16, "block_size": 4}
MODULES = "sentence_transformers.models."


def write(folder, case):
    architecture, fields = CASES[case]
    return write_checkpoint(folder, architecture, **fields)


def add_modules(folder, *modules):
    """In the layout of sentence-transformers before version 5, which published models have."""
    listed = [{"path": "", "type": MODULES + "Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": MODULES + kind})
        (folder / f"{index}_{kind}").mkdir()
        (folder / f"{index}_{kind}" / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))


@torch.inference_mode()
def hidden_states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0].float()


def assert_pooled(outputs, expected):
    for output in outputs:
        np.testing.assert_allclose(output.pooled, expected(output.prompt), atol=2e-4)


@pytest.mark.parametrize(
    "case", ["Qwen3ForCausalLM-yarn", "GraniteForCausalLM", "Gemma3ForCausalLM"]
)
def test_the_last_token_in_chunks_and_from_the_cache(tmp_path, case):
    model = write(tmp_path, case)
    model.base_model.save_pretrained(tmp_path)  # as Qwen3Model, without "model." or a head
    engine = LocalEngine(tmp_path, **CRAMPED)
    outputs = engine.generate(PROMPTS, 0) + engine.generate(PROMPTS, 0)
    assert [output.cached_tokens for output in outputs] == [0] * 5 + [8, 156, 0, 40, 32]
    assert_pooled(outputs, lambda prompt: hidden_states(model, prompt)[-1])


@pytest.mark.parametrize("mode", ["mean", "weightedmean"])
def test_a_mean_in_chunks_on_two_ranks(tmp_path, mode):
    from sentence_transformers.sentence_transformer.modules import Pooling

    model, judge = write(tmp_path, "LlamaForCausalLM-biases"), Pooling(64, mode)
    add_modules(tmp_path, ("Pooling", {f"pooling_mode_{mode}_tokens": True}))

    def expected(prompt):
        return judge({"token_embeddings": hidden_states(model, prompt)[None]})[
            "sentence_embedding"
        ][0]

    engine = LocalEngine(tmp_path, tensor_parallel_size=2, **CRAMPED)
    assert_pooled(engine.generate(PROMPTS * 2, 0), expected)


def test_a_classifier(tmp_path):
    write(tmp_path, "LlamaForCausalLM-linear")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    torch.nn.init.normal_(model.score.weight)
    model.save_pretrained(tmp_path)
    outputs = LocalEngine(tmp_path, **CRAMPED).generate(PROMPTS, 0)
    assert_pooled(outputs, lambda prompt: model(torch.tensor([prompt])).logits[0].detach())


@pytest.mark.parametrize("case", ["Gemma2ForCausalLM", "GraniteForCausalLM"])
def test_a_score_from_two_rows_of_the_lm_head(tmp_path, case):
    model = write(tmp_path, case)
    add_modules(tmp_path, ("LogitScore", {"true_token_id": 200, "false_token_id": 7}))

    def expected(prompt):
        logits = model(torch.tensor([prompt])).logits[0, -1].detach()
        return [logits[200] - logits[7]]

    assert_pooled(LocalEngine(tmp_path, tensor_parallel_size=2).generate(PROMPTS, 0), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
@pytest.mark.parametrize("eager", [False, True])
def test_on_a_gpu(tmp_path, mode, eager):
    model = write_checkpoint(tmp_path, "Qwen3ForCausalLM", head_dim=128)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": mode}))
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "sampling_backend": "torch"}
    engine = LocalEngine(tmp_path, device="cuda", dtype="bfloat16", enforce_eager=eager, **sizes)
    for output in engine.generate(PROMPTS * 2, 0):
        states = hidden_states(model, output.prompt)
        expected = (states.mean(0) if mode == "mean" else states[-1]).numpy()
        assert np.linalg.norm(output.pooled - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("fields", "modules", "flags", "reason"),
    [
        ({"architectures": ["BertModel"]}, [], {}, "BertModel is an encoder-only"),
        ({"architectures": ["XLMRobertaForSequenceClassification"]}, [], {}, "encoder-only"),
        ({"is_causal": False}, [], {"runner": "pooling"}, "both directions"),
        ({"architectures": ["LlamaModel"]}, [], {"runner": "generate"}, "has no LM head"),
        ({}, [("Pooling", {"pooling_mode_cls_token": True})], {}, "pooling by cls"),
        ({}, [("Pooling", {"pooling_mode": ["mean", "max"]})], {}, "mean with max"),
        ({}, [("Pooling", {}), ("LayerNorm", {})], {}, "LayerNorm is not supported"),
        ({}, [("Pooling", {})], {"deterministic": True}, "with a mean"),
        ({}, [], {"runner": "pooling", "speculative_algorithm": "ngram"}, "speculative"),
    ],
)
def test_refusals_at_start(tiny_model, tmp_path, fields, modules, flags, reason):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    if modules:
        add_modules(tmp_path, *modules)
    with pytest.raises(StartError, match=reason):
        describe(tmp_path, Settings(skip_tokenizer_init=True, **flags))
