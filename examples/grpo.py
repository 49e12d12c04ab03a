"""GRPO in a page: SmolLM2 learns to go on with digits. It runs on a CPU.

    python examples/grpo.py [STEPS]

Stretto generates, transformers trains, and the weights go from this process to the server by gloo.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from stretto.client.trainer import WeightSender
from stretto.deploy import launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The answer is", "My favourite is"]
GROUP, TOKENS, TEMPERATURE = 8, 6, 0.9
SAMPLING = {"n": GROUP, "max_tokens": TOKENS, "ignore_eos": True, "temperature": TEMPERATURE}
SAMPLING |= {"return_logprob": True, "logprobs_mode": "sampled", "return_token_ids": True}


def reward(text):
    return sum(map(str.isdigit, text)) / TOKENS


def own_logprobs(model, group):
    ids = torch.tensor([each.prompt_token_ids + each.token_ids for each in group])
    logits = model(ids[:, :-1], logits_to_keep=TOKENS).logits / TEMPERATURE
    return logits.log_softmax(-1).gather(2, ids[:, -TOKENS:, None])[..., 0]


def train(client, model, steps):
    """Yields each step's mean reward, and how far the server's logprobs were from the model's."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    with WeightSender(client) as sender:
        for step in range(steps):
            rewards, gap = [], 0.0
            for prompt in PROMPTS:
                group = client.generate(prompt, seed=step, **SAMPLING)
                scores = torch.tensor([reward(each.text) for each in group])
                advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
                served = torch.tensor([[p for p, *_ in e.output_token_logprobs] for e in group])
                log_ratios = own_logprobs(model, group) - served
                # There is one update for each rollout, so the ratios are 1 and need no clipping.
                (-log_ratios.exp() * advantages[:, None]).mean().backward()
                rewards += scores.tolist()
                gap = max(gap, log_ratios.abs().max().item())
            optimizer.step()
            optimizer.zero_grad()
            sender.send(model.named_parameters(), weight_version=str(step + 1))
            yield sum(rewards) / len(rewards), gap


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with launch(MODEL, device="cpu", allow_weight_transfer=True) as client:
        steps = train(client, model, int(sys.argv[1]) if sys.argv[1:] else 10)
        for step, (mean, gap) in enumerate(steps):
            print(f"step {step}: reward {mean:.2f}, logprobs within {gap:.1e}", flush=True)
