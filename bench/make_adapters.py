"""Write random LoRA adapters for every projection of a dense model, and print `--lora-modules`.

python bench/make_adapters.py MODEL_FOLDER TARGET_FOLDER COUNT RANK
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch


def main():
    model, target, count, rank = *map(Path, sys.argv[1:3]), *map(int, sys.argv[3:5])
    config = json.loads((model / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    q, kv = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    shapes = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    modules = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    modules |= {f"mlp.{name}_proj": shape for name, shape in shapes.items()}
    for number in range(count):
        (folder := target / f"adapter{number}").mkdir(parents=True, exist_ok=True)
        tensors = {
            f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight": (
                torch.randn(shape).mul_(0.01).bfloat16()
            )
            for layer in range(config["num_hidden_layers"])
            for module, (outputs, inputs) in modules.items()
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
        fields = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*modules]}
        (folder / "adapter_config.json").write_text(json.dumps(fields))
        print(f"{folder.name}={folder}")


if __name__ == "__main__":
    main()
