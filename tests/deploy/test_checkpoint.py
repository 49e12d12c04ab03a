import json
import shutil

import pytest
import safetensors.torch
import torch

from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings
from stretto.worker.models.shards import shard_of
from stretto.worker.models.weights import ModelWeights

MISTRAL = {"architectures": ["MistralForCausalLM"], "sliding_window": 4096}


@pytest.fixture
def edited(tiny_model, tmp_path):
    def edit(changes, file="config.json", **settings):
        folder = shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return read_checkpoint(Settings(model=str(folder), **settings))

    return edit


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "linear"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (MISTRAL, "sliding window .* --max-model-len 4096"),
        ({"use_sliding_window": True, "sliding_window": 100}, "sliding window"),
        ({"num_hidden_layers": "two"}, "num_layers"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(edited, changes, named):
    with pytest.raises(StartError, match=named):
        edited(changes)


def test_a_window_that_covers_the_context_is_served(edited):
    assert edited(MISTRAL, max_model_len=4096).architecture == "MistralForCausalLM"


def test_a_context_beyond_the_model_is_refused(edited):
    with pytest.raises(StartError, match="context of 8192"):
        edited({}, max_model_len=8193)


def test_a_parallel_size_that_does_not_fit_is_refused_with_those_that_do(edited):
    with pytest.raises(StartError, match=r"these do: 1, 3, 9$"):
        edited({"num_attention_heads": 9, "num_key_value_heads": 3}, tensor_parallel_size=2)


def test_generation_config_gives_defaults_and_every_eos_id(edited):
    changes = {"eos_token_id": [7, 2, 9], "temperature": 0.6, "max_new_tokens": 5, "top_p": None}
    model = edited(changes, "generation_config.json")
    assert model.eos_ids == (2, 7, 9)
    assert model.generation_defaults == {"temperature": 0.6, "max_tokens": 5}


def test_weights_that_do_not_fit_are_refused_by_name(edited):
    def load(model):
        ModelWeights(model, shard_of(model, 0, 1), torch.device("cpu"), torch.float32).load(
            model.folder
        )

    with pytest.raises(StartError, match=r"gate_proj.weight has shape \[96, 64\]"):
        load(edited({"intermediate_size": 100}))
    with pytest.raises(StartError, match=r"lack model\.layers\.2"):
        load(edited({"num_hidden_layers": 3}))
    model = edited({})
    weights = safetensors.torch.load_file(path := f"{model.folder}/model.safetensors")
    safetensors.torch.save_file({name: w.to(torch.int8) for name, w in weights.items()}, path)
    with pytest.raises(StartError, match="I8: quantisation"):
        load(model)
