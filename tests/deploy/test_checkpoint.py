import contextlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from http_calls import HELLO

from stretto.deploy import launch
from stretto.deploy.config import checkpoint
from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings
from stretto.tokenizer_proc.front.prepare.templates import ChatTemplate
from stretto.worker.models import registry

MIXTRAL = {"architectures": ["MixtralForCausalLM"]}
GEMMA3 = {"architectures": ["Gemma3ForCausalLM"]}
GRANITE = {"architectures": ["GraniteMoeHybridForCausalLM"]}
MISTRAL3 = {"architectures": ["Mistral3ForConditionalGeneration"]}
QWEN = {"architectures": ["Qwen2ForCausalLM"]}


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
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel .* these are: .*Qwen3ForCausalLM",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "linear needs factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "have 8"),
        (GRANITE | {"layer_types": ["attention", "mamba"], "num_local_experts": 0}, "Mamba"),
        (GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 4}, "experts"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (MIXTRAL | {"num_local_experts": 2, "num_experts_per_tok": 3}, "choose 3 of 2 experts"),
        (GEMMA3 | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (GEMMA3, "rope_parameters must have an object for each layer type"),
        (QWEN | {"layer_types": ["full_attention"]}, "layer_types has fewer"),
        ({"suppress_tokens": [10**6]}, "suppress_tokens must be from 0"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(edited, changes, named):
    with pytest.raises(StartError, match=named):
        edited(changes)


def test_mistral_small_4_is_refused_though_it_has_ministral_3s_architecture(edited, tiny_model):
    text = json.loads((tiny_model / "config.json").read_text())
    assert edited(MISTRAL3 | {"text_config": text | {"model_type": "ministral3"}})
    with pytest.raises(StartError, match="model_type mistral4"):
        edited(MISTRAL3 | {"text_config": text | {"model_type": "mistral4"}})


def test_gemma_3_never_runs_in_float16(edited):
    gemma = GEMMA3 | {"rope_parameters": None, "dtype": "float16"}
    assert edited(gemma).stored_dtype == "bfloat16"
    with pytest.raises(StartError, match="overflow --dtype float16"):
        edited(gemma, dtype="half")


def test_expert_parallelism_needs_experts(edited):
    with pytest.raises(StartError, match=r"--enable-expert-parallel .* the model has 0"):
        edited({}, enable_expert_parallel=True)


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


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("saved_by", [4, 5])
def test_overrides_extend_the_context_with_yarn_and_keep_the_base(edited, spelling, saved_by):
    saved = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    if saved_by == 4:
        saved = {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": {"type": "default"}}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    model = edited(saved, hf_overrides=json.dumps({spelling: yarn}), max_model_len=16384)
    rope = registry.parse_config(model.config).rope
    assert (model.context, rope.rope_type, rope.rope_theta) == (16384, "yarn", 1e6)


def test_an_override_of_the_base_reaches_into_rope_parameters(edited):
    rope = registry.parse_config(edited({}, hf_overrides={"rope_theta": 7}).config).rope
    assert (rope.rope_type, rope.rope_theta) == ("llama3", 7)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [("[1]", "JSON object"), ("{'a': 1}", "JSON object"), ({"rope_scalin": 1}, "rope_scalin$")],
)
def test_overrides_that_would_do_nothing_are_refused(edited, overrides, named):
    with pytest.raises(StartError, match=f"--hf-overrides.*{named}"):
        edited({}, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("changes", "load_format", "fetches_weights"),
    [({}, "auto", True), ({}, "dummy", False), ({"hidden_act": "relu"}, "auto", False)],
)
def test_weights_are_downloaded_only_when_they_will_be_served(
    edited, monkeypatch, changes, load_format, fetches_weights
):
    folder, asked = Path(edited({}).folder), []
    monkeypatch.setattr(checkpoint, "download", lambda *call: asked.append(call[2]) or folder)
    with pytest.raises(StartError, match="relu") if changes else contextlib.nullcontext():
        read_checkpoint(Settings(model="a/b", hf_overrides=changes, load_format=load_format))
    assert (checkpoint.WEIGHTS in asked) == fetches_weights


def test_a_hub_model_has_its_templates_and_indexed_weights(tiny_model, tmp_path, monkeypatch):
    repository, cache = shutil.copytree(tiny_model, tmp_path / "repository"), tmp_path / "cache"
    added = {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}
    index = {"weight_map": {"a": "model.safetensors", "b": "mtp.safetensors"}}
    added |= {"model.safetensors.index.json": json.dumps(index), "mtp.safetensors": ""}
    unwanted = {"onnx/config.json": "", "onnx/chat_template.jinja": "", "models/a.safetensors": ""}
    unwanted |= {"consolidated.safetensors": "", "original/model.safetensors": ""}
    for name, text in (added | unwanted).items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(text)

    def snapshot_download(_, revision, local_files_only, **patterns):
        names = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            (cache / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(repository / name, cache / name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    template = ChatTemplate(read_checkpoint(Settings(model="a/b")).tokenizer_folder, None)
    assert [template.render(HELLO, tools, {}) for tools in (None, [])] == ["plain", "tools"]
    assert all((cache / name).exists() for name in added)
    assert not any((cache / name).exists() for name in unwanted)


def test_a_tokenizer_from_another_folder_serves_chats_and_grammars(
    tiny_model, tiny_server, tmp_path
):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_model / name, tmp_path)
    chat, options = [{"role": "user", "content": "Hi"}], {"regex": "[a-z ]{12}", "temperature": 0}
    with launch(tmp_path, tokenizer=tiny_model, device="cpu", grammar_compilers=1) as client:
        assert client.chat(chat, **options).text == tiny_server.chat(chat, **options).text


def test_a_checkpoint_with_only_mistrals_tokenizer_is_told_of_the_flag(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    with pytest.raises(StartError, match=r"tokenizer\.json .* with --tokenizer"):
        read_checkpoint(Settings(model=str(folder)))


def test_bin_weights_are_refused_before_any_process_starts(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartError, match=r"Convert \.bin files"):
        read_checkpoint(Settings(model=str(folder)))
    assert read_checkpoint(Settings(model=str(folder), load_format="dummy"))
