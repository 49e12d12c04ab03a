"""transformers, as the judge of what a model should say."""

import re

import torch
import transformers


def load_reference(folder, dtype=torch.float32, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


@torch.inference_mode()
def logprobs_of_output(model, prompt, output):
    """[len(output), vocabulary]: the distribution that each output token came from."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    return model(ids, logits_to_keep=len(output)).logits[0].float().log_softmax(-1).cpu()


@torch.inference_mode()
def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=[])
    output = model.generate(ids, config, attention_mask=torch.ones_like(ids), pad_token_id=0)
    return output[0, len(prompt) :].tolist()


@torch.inference_mode()
def routed_experts(model, token_ids):
    """[tokens, layers, top_k], each token's in order of id. A dense layer's are zeros."""
    chosen, hooks = {}, []
    for name, module in model.named_modules():
        if found := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):

            def note(_, inputs, layer=int(found[1])):
                chosen[layer] = inputs[1].sort().values

            hooks.append(module.register_forward_pre_hook(note))
    model(torch.tensor([token_ids], device=model.device), logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    dense = torch.zeros_like(next(iter(chosen.values())))
    layers = range(model.config.get_text_config().num_hidden_layers)
    return torch.stack([chosen.get(layer, dense) for layer in layers], 1).cpu().numpy()
