"""Which stored tensors are read, refused or only logged; and dummy weights."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from architectures import write_checkpoint
from local_engine import LocalEngine

from stretto.protocol.errors import StartError

PROMPT = [[5, 6, 7]]


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, "LlamaForCausalLM")
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[98, 64\]"),
        ({"num_hidden_layers": 5}, r"lack model\.layers\.4"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(StartError, match=named):
        LocalEngine(folder)


def test_integer_weights_are_refused(folder):
    edit_weights(folder, lambda weights: {n: w.to(torch.int8) for n, w in weights.items()})
    with pytest.raises(StartError, match="is I8, but"):
        LocalEngine(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.sinks",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.3.layer_scalar",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_an_unread_tensor_in_a_served_layer_stops_the_start(folder, name, tied):
    edit_config(folder, tie_word_embeddings=tied)
    edit_weights(folder, lambda weights: weights | {name: torch.ones(4)})
    with pytest.raises(StartError, match=f"have {name}, which"):
        LocalEngine(folder)


def test_other_unread_tensors_are_logged_and_old_buffers_are_not(folder):
    expected = LocalEngine(folder).generate(PROMPT, 5)
    names = ["v_head.weight", "model.layers.40.x", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    edit_weights(folder, lambda weights: weights | {name: torch.ones(4) for name in names})
    engine = LocalEngine(folder)
    assert engine.generate(PROMPT, 5) == expected
    (line,) = [line for line in engine.said if "not loaded" in line]
    assert line.endswith(": model.layers.40.x, v_head.weight")


def test_suppressed_tokens_are_never_drawn_as_in_transformers(folder):
    (plain,) = LocalEngine(folder).generate(PROMPT, 8)
    generation = {"suppress_tokens": plain.token_ids[:3]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor(PROMPT), max_new_tokens=8, eos_token_id=None)[0, 3:]
    (output,) = LocalEngine(folder).generate(PROMPT, 8)
    assert output.token_ids == expected.tolist() != plain.token_ids
    assert LocalEngine(folder, hf_overrides={"suppress_tokens": []}).generate(PROMPT, 8) == [plain]


def test_dummy_weights_need_no_file_and_are_the_same_on_any_ranks(folder):
    (folder / "model.safetensors").unlink()
    one, two = (LocalEngine(folder, load_format="dummy", tensor_parallel_size=n) for n in (1, 2))
    (alone,), (sharded,) = one.generate(PROMPT, 12), two.generate(PROMPT, 12)
    assert alone.token_ids == sharded.token_ids and len(set(alone.token_ids)) > 3
    model = one.runner.model
    assert model.final_norm.weights.weight.tolist() == [200 / 8] * 64
    assert float(model.embedding.weight.std()) == pytest.approx(8, rel=0.05)
    assert float(model.lm_head._weight.std()) == pytest.approx(0.02, rel=0.05)


def test_every_config_can_be_read_without_torch():
    program = """
import sys
from stretto.worker.models import registry
assert all(registry.model_class(name).Config for name in registry.ARCHITECTURES)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
