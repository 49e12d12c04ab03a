"""The LoRA flags, and what is refused in a PEFT folder."""

import argparse
import json
import shutil

import pytest
import safetensors.torch
import torch
from architectures import write_checkpoint
from peft_adapters import write_adapter

from stretto.deploy.config.adapters import read_adapter, resolve_lora
from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.deploy.config.flags import add_flags, settings_from, settings_from_flags
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    reference = write_checkpoint(folder, "LlamaForCausalLM", num_hidden_layers=1)
    write_adapter(reference, folder / "adapter", r=24, target_modules=["q_proj"])
    return reference, read_checkpoint(Settings(model=str(folder), skip_tokenizer_init=True))


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(f"{base[1].folder}/adapter", tmp_path / "adapter")


def resolved(base, *words):
    add_flags(parser := argparse.ArgumentParser())
    return resolve_lora(settings_from_flags(parser.parse_args(["m", *words])), base[1])


def test_the_spellings_of_both_peers(base, folder):
    vllm = json.dumps({"name": "c", "path": str(folder), "base_model_name": "m"})
    sglang = json.dumps({"lora_name": "d", "lora_path": str(folder), "pinned": False})
    words = ["--lora-modules", f"a={folder}", vllm, "--lora-paths", sglang, str(folder)]
    settings, adapters = resolved(base, *words, "--max-loras-per-batch", "2")
    assert [each.name for each in adapters] == ["a", "c", "d", str(folder)]
    assert (settings.enable_lora, settings.max_loras, settings.max_lora_rank) == (True, 2, 24)
    from_yaml = settings_from({"lora-modules": [{"name": "e", "path": str(folder)}]})
    assert resolve_lora(from_yaml, base[1])[1][0].name == "e"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--max-loras 2", "need --enable-lora"),
        ("--lora-modules a=FOLDER --max-lora-rank 16", "rank 24, over --max-lora-rank 16"),
        ("--enable-lora", "needs --lora-modules"),
        ("--lora-modules m=FOLDER", "'m' is already taken"),
        ("--lora-modules a=FOLDER a=FOLDER", "'a' is already taken"),
        ("--lora-modules =FOLDER", "takes NAME=PATH"),
        ("--lora-modules {", "malformed JSON"),
        ('--lora-modules {"name":"a","path":"FOLDER","pinned":true}', "`pinned` is not supported"),
    ],
)
def test_bad_flags(base, folder, words, complaint):
    with pytest.raises(StartError, match=complaint):
        resolved(base, *words.replace("FOLDER", str(folder)).split())


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [3]},
    ],
    ids=str,
)
def test_what_is_not_plain_lora_is_refused_by_name(base, tmp_path, config):
    write_adapter(base[0], tmp_path, **config)
    with pytest.raises(StartError, match=f"`{next(iter(config))}`"):
        read_adapter(tmp_path, base[1])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda name, values: {name: values * torch.inf}, "NaN, or a value over"),
        (lambda name, values: {name: values[:2].clone()}, "lacks lora_A and lora_B of rank 24"),
        (lambda name, values: {name: values} if "_A" in name else {}, "lacks lora_A and lora_B"),
        (lambda name, values: {name + ".x": values}, "no LoRA matrix of a linear layer"),
        (lambda name, values: {name: values.long()}, "is I64"),
        (lambda name, values: {}, "no LoRA matrices"),
    ],
)
def test_bad_tensors(base, folder, change, complaint):
    path = folder / "adapter_model.safetensors"
    changed = [change(*item) for item in safetensors.torch.load(path.read_bytes()).items()]
    safetensors.torch.save_file({k: v for each in changed for k, v in each.items()}, path)
    with pytest.raises(StartError, match=complaint):
        read_adapter(folder, base[1])


def test_a_config_saved_on_windows_is_the_same_and_a_cut_file_is_named(base, folder):
    (before,), config = read_adapter(folder, base[1]), folder / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert (read_adapter(folder, base[1])[0].b == before.b).all()
    (path := folder / "adapter_model.safetensors").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StartError, match=r"can't read .*adapter_model\.safetensors"):
        read_adapter(folder, base[1])


def test_trained_biases_are_refused_only_if_the_model_has_some(base, tmp_path):
    write_adapter(base[0], tmp_path / "none", bias="all")
    assert len(read_adapter(tmp_path / "none", base[1])) == 7
    biased = write_checkpoint(tmp_path / "model", "LlamaForCausalLM", attention_bias=True)
    write_adapter(biased, tmp_path / "some", bias="all")
    with pytest.raises(StartError, match=r"\.bias, which is no LoRA matrix"):
        read_adapter(tmp_path / "some", base[1])


def test_an_adapter_for_other_modules(base, folder):
    _, (adapter,) = resolved(base, "--lora-modules", f"a={folder}")
    adapter.check_modules({Q_PROJ: (64, 64)})
    with pytest.raises(StartError, match="for another model"):
        adapter.check_modules({Q_PROJ: (32, 64)})
    with pytest.raises(StartError, match=f"adapts {Q_PROJ}"):
        adapter.check_modules({})
