"""A real server's greedy output is transformers'. tests/worker/models covers each architecture."""

import random

import pytest
import transformers
from reference import greedy, load_reference
from tiny_models import smollm2_folder, write_tiny_model

from stretto.deploy import launch

OUTPUT = 24
QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about a lighthouse keeper who counts the ships that pass in a winter night.",
    "Name three rivers, and for each of them say which sea it flows into and how long it is.",
    "What is seven times eight?",
]


def prompts_for(variant, folder):
    if variant != "smollm2":
        rng = random.Random(0)
        return [[rng.randrange(100, 40_000) for _ in range(n)] for n in (9, 70, 41, 33)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[1:]]
    rendered = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [tokenizer.encode(QUESTIONS[0]), *rendered]


@pytest.mark.parametrize("variant", ["qwen3", "smollm2"])
def test_greedy_tokens_are_those_of_transformers(variant, tmp_path):
    if variant == "smollm2":
        folder = smollm2_folder()
    else:
        folder = write_tiny_model(tmp_path, variant, max_shard_size="5MB")
    prompts = prompts_for(variant, folder)
    reference = load_reference(folder)
    expected = [greedy(reference, prompt, OUTPUT) for prompt in prompts]
    cramped = {"max_num_batched_tokens": 32, "kv_cache_tokens": 128, "block_size": 8}

    with launch(folder, device="cpu", grammar_backend="none", **cramped) as client:

        def generate(prompt, **options):
            return client.generate(
                prompt, max_tokens=OUTPUT, temperature=0, ignore_eos=True, **options
            )

        assert len(prompts[0]) < 32 < len(prompts[1])
        alone, chunked, cached = (generate(prompts[i]) for i in (0, 1, 1))
        assert (alone.token_ids, chunked.token_ids) == (expected[0], expected[1])
        assert (chunked.cached_tokens, cached.cached_tokens) == (0, (len(prompts[1]) - 1) // 8 * 8)
        assert cached.token_ids == expected[1]
        assert client.server_info()["load"]["preemptions"] == 0

        order = [0, 0, 0, 0, 0, 1, 2, 3]  # the first five start together, and can't all finish
        batched = generate([prompts[i] for i in order], cache_salt="batched")
        assert [result.token_ids for result in batched] == [expected[i] for i in order]
        load = client.server_info()["load"]
        assert load["preemptions"] > 0
        assert load["pages_in_use"] == 0


def test_a_seeded_request_ignores_its_neighbours_and_preemption(tiny_model, tiny_server):
    options = {"max_tokens": 40, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95, "seed": 9}
    options |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_p": 0.001}
    alone = tiny_server.generate("Once upon", **options).token_ids
    assert alone != tiny_server.generate("Once upon", **options | {"seed": 10}).token_ids

    with launch(tiny_model, device="cpu", grammar_backend="none", kv_cache_tokens=128) as client:
        crowd = client.generate(["Long ago", "It was", "We say", "Once upon"], **options)
        assert client.server_info()["load"]["preemptions"] > 0
    assert crowd[-1].token_ids == alone
