"""In 16 bits, the engine is as close to float32 transformers as transformers itself is."""

import random

import pytest
import torch
import transformers
from reference import load_reference, logprobs_of_output
from tiny_models import smollm2_folder, write_tiny_model

from stretto.deploy import launch

pytestmark = pytest.mark.gpu

QUESTIONS = [
    "What is the capital of France?",
    "Explain how a rainbow forms.",
    "Write a Python function that reverses a list.",
    "Summarise this: " + "The tide comes in twice a day, and the harbour fills with boats. " * 60,
]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_logprob": True, "top_logprobs_num": 10}
SMALL = {"max_num_seqs": 16, "grammar_backend": "none", "max_num_batched_tokens": 256}


def chat_prompts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def assert_as_exact_as_transformers(folder, dtype, prompts, results):
    exact, rounded = (load_reference(folder, t, "cuda") for t in (torch.float32, dtype))
    ours, theirs = [], []
    for prompt, result in zip(prompts, results, strict=True):
        top = torch.tensor([[entry[:2] for entry in row] for row in result.output_top_logprobs])
        truth, peer = (
            logprobs_of_output(model, prompt, result.token_ids).gather(1, top[..., 1].long())
            for model in (exact, rounded)
        )
        ours.append((top[..., 0] - truth).abs())
        theirs.append((peer - truth).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"{dtype} logprob error, mean and max: ours {ours.mean():.4f} {ours.max():.3f}, ", end="")
    print(f"transformers {theirs.mean():.4f} {theirs.max():.3f}")
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_smollm2_chats_as_it_does_in_transformers(dtype):
    folder = smollm2_folder()
    prompts = chat_prompts(folder)
    with launch(folder, dtype=dtype, kv_cache_tokens=4096, **SMALL) as client:
        answer = client.chat([{"role": "user", "content": QUESTIONS[0]}], temperature=0)
        assert "Paris" in answer.text and answer.finish_reason == "stop"
        results = client.generate(prompts, max_tokens=64, **GREEDY)
        results += client.generate(prompts, max_tokens=64, **GREEDY)
    assert results[-1].cached_tokens > 800
    assert_as_exact_as_transformers(folder, getattr(torch, dtype), prompts * 2, results)


def test_graphs_agree_with_eager_mode():
    folder = smollm2_folder()
    replies = []
    for eager in (False, True):
        with launch(folder, enforce_eager=eager, kv_cache_tokens=4096, **SMALL) as client:
            replies.append(
                [
                    client.generate(prompt, max_tokens=64, **GREEDY | sampling).output_top_logprobs
                    for prompt in chat_prompts(folder)
                    for sampling in ({}, {"temperature": 0.8, "top_p": 0.9, "seed": 1})
                ]
            )
    assert replies[0] == replies[1]


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_a_crowd_with_chunks_and_preemption(variant, tmp_path):
    folder = write_tiny_model(tmp_path, variant, head_dim=128)
    rng = random.Random(0)
    prompts = [[rng.randrange(40_000) for _ in range(rng.randint(1, 400))] for _ in range(40)]
    with launch(folder, kv_cache_tokens=2048, **SMALL) as client:
        results = client.generate(prompts, max_tokens=100, **GREEDY)
        assert client.server_info()["load"]["preemptions"] > 0
    assert_as_exact_as_transformers(folder, torch.bfloat16, prompts, results)
