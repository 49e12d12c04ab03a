"""Quantised checkpoints, written by transformers, compressed-tensors and auto-round.

A writer turns a matrix into its stored tensors, and into the values that its library reads there.
"""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

MATRIX = re.compile(r"layers\.\d+\..*(_proj(_qkvz?|_z)?|\.w[123])(\.weight)?$")


def _groups(weight, size):
    """Out of order, and the same for matrices with equally many inputs."""
    generator = torch.Generator().manual_seed(weight.shape[1])
    return (torch.randperm(weight.shape[1], generator=generator) // size).int()


def transformers_fp8(block):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}

    def write(weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        codes, scales = Fp8Quantize(owner).convert({"a.weight": weight}).values()
        values = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return config, write


def compressed_tensors(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}

    @torch.compiler.set_stance("force_eager")  # it would compile its rounding to FP4
    def write(weight):
        pytest.importorskip("compressed_tensors")
        from compressed_tensors import quantization
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = quantization.QuantizationScheme(**group)
        args, extra, observed = scheme.weights, {}, weight
        if args.actorder:
            extra["g_idx"] = _groups(weight, args.group_size)
            observed = weight[:, extra["g_idx"].argsort()]
        if args.block_structure:
            rows, columns = args.block_structure
            observed = (
                weight.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).movedim(1, 2).flatten(2)
            )
        elif args.strategy == "tensor":
            observed = weight.reshape(1, -1)
        else:
            observed = observed.unflatten(1, (-1, args.group_size or weight.shape[1]))
        if args.strategy == "tensor_group":
            extra["global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(*observed.aminmax(dim=-1), args, extra.get("global_scale"))
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {f"weight_{name}": value for name, value in extra.items()}
        stored = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        return stored, quantization.fake_quantize(weight, scale, zero, args, **extra)

    return config, write


def modelopt(algorithm, like):
    """ModelOpt stores compressed-tensors' values under other names, and one as its reciprocal."""

    def write(weight):
        stored, values = like[1](weight)
        stored["input_scale"] = torch.tensor(0.5)
        if "weight_packed" in stored:
            stored["weight"] = stored.pop("weight_packed")
            stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale").squeeze()
        return stored, values

    return {"quant_method": "modelopt", "quant_algo": algorithm}, write


def _integer_grid(weight, size, symmetric):
    low, high = weight.unflatten(1, (-1, size)).aminmax(dim=-1)
    if symmetric:
        return (torch.maximum(high, -low) / 7).half().float(), 8
    scales = ((high - low) / 15).half().float()
    return scales, (-low / scales).round().clamp(1, 15).int()


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def awq(size):
    def write(weight):
        library = pytest.importorskip("auto_round.export.export_to_awq.utils")
        scales, zeros = (each.T.contiguous() for each in _integer_grid(weight, size, False))
        layer = library.WQLinear_GEMM.from_linear(
            _linear(weight), 4, size, False, scales, zeros, "cpu"
        )
        values = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        return layer.state_dict(), values.T

    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}, write


def gptq(size, sym, desc_act):
    def write(weight):
        library = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp")
        (outputs, inputs), group = weight.shape, size if size > 0 else weight.shape[1]
        layer = library.QuantLinear(4, size, inputs, outputs, False, g_idx=True)
        order = _groups(weight, 1).long() if desc_act else torch.arange(inputs)
        in_order = weight[:, order.argsort()]
        layer.pack(_linear(in_order), *_integer_grid(in_order, group, sym), device="cpu")
        # The library packs groups in order only, so the packed inputs are moved to their places.
        shifts = torch.arange(0, 32, 4)[:, None]
        nibbles = (layer.qweight[:, None] >> shifts & 15).flatten(0, 1)[order]
        layer.qweight = (nibbles.unflatten(0, (-1, 8)) << shifts).sum(1).int()
        layer.g_idx = (order // group).int()
        stored, layer.scales = layer.state_dict(), layer.scales.float()
        return stored, layer(torch.eye(inputs)).T

    return {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": size,
        "sym": sym,
        "desc_act": desc_act,
    }, write


_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_DYNAMIC = _FP8 | {"strategy": "token", "dynamic": True}
FORMATS = {
    "fp8-blocks": transformers_fp8([128, 128]),
    "ct-fp8-blocks": compressed_tensors(
        "float-quantized", **_FP8, strategy="block", block_structure=[64, 32]
    ),
    "ct-fp8-channels": compressed_tensors("float-quantized", _DYNAMIC, **_FP8, strategy="channel"),
    "ct-fp8-tensor": compressed_tensors("float-quantized", _DYNAMIC, **_FP8, strategy="tensor"),
    "ct-int4": compressed_tensors("pack-quantized", **_INT4),
    "ct-int4-zeros-reordered": compressed_tensors(
        "pack-quantized", **_INT4, symmetric=False, actorder="group"
    ),
    "ct-mxfp4": compressed_tensors(
        "mxfp4-pack-quantized",
        **_FP4,
        strategy="group",
        group_size=32,
        scale_dtype="uint8",
        zp_dtype="uint8",
    ),
    "ct-nvfp4": compressed_tensors(
        "nvfp4-pack-quantized",
        **_FP4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype="float8_e4m3fn",
    ),
    "awq": awq(64),
    "gptq": gptq(64, sym=True, desc_act=False),
    "gptq-one-group": gptq(-1, sym=False, desc_act=False),
    "gptq-desc-act": gptq(32, sym=False, desc_act=True),
}
FORMATS["modelopt-fp8"] = modelopt("FP8", FORMATS["ct-fp8-tensor"])
FORMATS["modelopt-nvfp4"] = modelopt("NVFP4", FORMATS["ct-nvfp4"])


def quantize_folder(source, target, name, only=lambda name: True):
    """Write `source` in that format to `target`. Returns a folder with the values, in float32."""
    config, write = FORMATS[name]
    stored, values = {}, safetensors.torch.load_file(source / "model.safetensors")
    for key, weight in list(values.items()):
        if not (MATRIX.search(key) and only(key)):
            stored[key] = weight
            continue
        tensors, values[key] = write(weight.float())
        for end, tensor in tensors.items():
            stacked = key + end.removeprefix("weight")
            stored[key.removesuffix("weight") + end if key.endswith("weight") else stacked] = tensor
    for folder, tensors in ((target, stored), (plain := target / "dequantized", values)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        tensors = {key: tensor.clone().contiguous() for key, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if config["quant_method"] == "modelopt":
        (target / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        fields = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
        (target / "config.json").write_text(json.dumps(fields))
    return plain
