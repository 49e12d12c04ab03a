"""Every format gives the logprobs that transformers has with the same weights, dequantised."""

import json
import random

import pytest
import safetensors.torch
import torch
from architectures import VOCAB, write_checkpoint
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from quantized import FORMATS, MATRIX, quantize_folder

from stretto.protocol.errors import StartError

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 70)]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_key_value_heads": 4, "attention_bias": True}
# A dense layer, and then one of experts.
SIZES |= {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "mlp_only_layers": [0],
}
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 4}
ON_GPU |= {"max_num_batched_tokens": 64, "deterministic": True, "sampling_backend": "triton"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("source"), "Qwen3MoeForCausalLM", **SIZES)
    return folder


def quantized(source, tmp_path, name, **options):
    return Checkpoint.of(quantize_folder(source, tmp_path / name, name, **options)), tmp_path / name


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


@pytest.mark.parametrize("name", FORMATS)
def test_on_one_rank_and_two(source, tmp_path, name):
    judge, folder = quantized(source, tmp_path, name)
    engine = LocalEngine(folder)
    judge.check(engine.generate(PROMPTS, OUTPUT))
    assert not [line for line in engine.said if "not loaded" in line]
    if "reordered" in name or "desc-act" in name:
        with pytest.raises(StartError, match=r"would cut the `desc_act` groups.*o_proj"):
            LocalEngine(folder, tensor_parallel_size=2)
    else:
        spread = name in ("awq", "fp8-blocks")
        engine = LocalEngine(folder, tensor_parallel_size=2, enable_expert_parallel=spread)
        judge.check(engine.generate(PROMPTS, OUTPUT))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ct-int4-zeros-reordered", "ct-nvfp4"])
def test_from_cuda_graphs_and_after_a_second_load(source, tmp_path, name):
    judge, folder = quantized(source, tmp_path, name)
    engine = LocalEngine(folder, enable_prefix_caching=False, **ON_GPU)
    judge.check_against_bfloat16(outputs := engine.generate(PROMPTS, OUTPUT))
    engine.on_all_ranks(lambda _: engine.runner.weights.load_dummy())
    assert engine.generate(PROMPTS, OUTPUT) != outputs
    engine.on_all_ranks(lambda _: engine.runner.weights.load(str(folder)))
    assert [engine.generate([prompt], OUTPUT)[0] for prompt in PROMPTS] == outputs


@pytest.mark.parametrize(
    ("architecture", "fields", "name"),
    [
        ("Phi3ForCausalLM", {}, "awq"),
        ("MixtralForCausalLM", {"num_local_experts": 2}, "ct-int4"),
        ("MixtralForCausalLM", {"num_local_experts": 2, "original_format": False}, "fp8-blocks"),
    ],
    ids=["fused-matrices", "renamed-experts", "stacked-experts"],
)
def test_other_layouts_on_two_ranks(tmp_path, architecture, fields, name):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    write_checkpoint(tmp_path / "source", architecture, **sizes, **fields)
    judge, folder = quantized(tmp_path / "source", tmp_path, name)
    judge.check(LocalEngine(folder, tensor_parallel_size=2).generate(PROMPTS, OUTPUT))


def test_any_matrix_may_be_left_in_16_bits(source, tmp_path):
    def only(name):
        return not any(part in name for part in ("0.self_attn.k_proj", "0.mlp", "experts.2.up"))

    judge, folder = quantized(source, tmp_path, "ct-int4", only=only)
    judge.check(LocalEngine(folder).generate(PROMPTS, OUTPUT))


def test_16_bits_are_converted_to_fp8_at_any_load(source, tmp_path):
    def rounded(name, weight):
        scales = (weight.abs().amax(-1, keepdim=True) / 448).bfloat16().float()
        codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes.float() * scales if MATRIX.search(name) else weight

    folder = quantize_folder(source, tmp_path / "copy", "awq", only=lambda _: False)
    edit_weights(folder, lambda weights: {n: rounded(n, w) for n, w in weights.items()})
    judge = Checkpoint.of(folder)
    judge.check(
        LocalEngine(source, quantization="fp8", tensor_parallel_size=2).generate(PROMPTS, OUTPUT)
    )
    engine = LocalEngine(source, quantization="fp8", load_format="dummy")
    engine.on_all_ranks(lambda _: engine.runner.weights.load(str(source)))
    judge.check(engine.generate(PROMPTS, OUTPUT))


@pytest.mark.parametrize("name", ["fp8-blocks", "ct-int4"])
def test_dummy_weights_are_the_same_on_any_ranks_and_take_an_update(source, tmp_path, name):
    judge, folder = quantized(source, tmp_path, name)
    settings = {"load_format": "dummy", "enable_prefix_caching": False}
    one, two = (LocalEngine(folder, tensor_parallel_size=n, **settings) for n in (1, 2))
    assert one.generate(PROMPTS, 5)[1].token_ids == two.generate(PROMPTS, 5)[1].token_ids
    assert one.runner.model.layers[0].mlp._down.weights.weight.std() == pytest.approx(0.02, rel=0.2)
    one.on_all_ranks(lambda _: one.runner.weights.load(str(folder)))
    judge.check(one.generate(PROMPTS, OUTPUT))
    with pytest.raises(StartError, match=r"q_proj\.weight"):
        one.runner.weights.check(str(source))


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("fp8-blocks", "weight_scale_inv"),
        ("ct-fp8-channels", "weight_scale"),
        ("ct-int4-zeros-reordered", "weight_zero_point"),
        ("ct-int4-zeros-reordered", "weight_g_idx"),
        ("ct-nvfp4", "weight_global_scale"),
        ("awq", "scales"),
        ("gptq-desc-act", "g_idx"),
    ],
)
def test_a_missing_tensor_is_refused_by_name(source, tmp_path, name, end):
    quantize_folder(source, tmp_path / name, name, only=lambda name: "1.self_attn" in name)
    missing = f"model.layers.1.self_attn.o_proj.{end}"
    edit_weights(
        tmp_path / name, lambda weights: {n: w for n, w in weights.items() if n != missing}
    )
    with pytest.raises(StartError, match=f"lack {missing}$"):
        LocalEngine(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("gptq-desc-act", {"desc_act": False}, {}, "g_idx are not in order"),
        ("gptq-one-group", {"sym": True}, {}, "qzeros is not symmetric"),
        ("fp8-blocks", {}, {"tensor_parallel_size": 4}, "would cut the groups of 128 inputs"),
        ("awq", {}, {"quantization": "fp8"}, "is quantised with awq"),
        ("awq", {"bits": 8}, {}, "AWQ's 8 bits"),
        ("awq", {"version": "gemv"}, {}, "version gemv"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 3}}}, {}, "GPTQ's 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format marlin"),
        ("gptq", {"bits": "four"}, {}, "malformed"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        (
            "ct-int4",
            {"config_groups": {"0": {"weights": {"strategy": "channel"}}}},
            {},
            "int8 by channel",
        ),
        ("awq", {"quant_method": "bitsandbytes"}, {}, r"\(bitsandbytes\) is not supported; these"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(source, tmp_path, name, changes, settings, cause):
    quantize_folder(
        source, folder := tmp_path / name, name, only=lambda name: "1.self_attn" in name
    )
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(fields))
    with pytest.raises(StartError, match=cause):
        LocalEngine(folder, **settings)
