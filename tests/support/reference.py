"""transformers, as the judge of what a model should say."""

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
