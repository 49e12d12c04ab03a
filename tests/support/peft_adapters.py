"""LoRA adapters that peft writes, with its model of each as the judge."""

import copy
import re

import peft
import torch
from checkpoints import Checkpoint


def linear_modules(model):
    """Its text layers' projections, and those of any tower."""
    names = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [name for name in names if not re.search(r"lm_head|router|\.gate$|expert_gate", name)]


def write_adapter(base, folder, seed=0, train_steps=0, dtype=torch.float32, **config):
    """Returns peft's model. Without training, B is random, since peft's zeros would hide faults."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": linear_modules(base)} | config
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
    matrices = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if train_steps:
        optimizer, ids = torch.optim.Adam(matrices.values(), 0.02), torch.randint(200, (2, 24))
        for _ in range(train_steps):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    for name, matrix in matrices.items():
        if "lora_B" in name and not train_steps:
            matrix.data.normal_(0, 0.1)
        matrix.data = matrix.data.to(dtype)
    model.save_pretrained(folder)
    for matrix in matrices.values():
        matrix.data = matrix.data.float()
    return model.eval()


def adapted(checkpoint, folder, **options):
    """A `Checkpoint` that judges by a new adapter, which is written to `folder`."""
    return Checkpoint.judged_by(write_adapter(checkpoint.reference, folder, **options), folder)
