"""In 16 bits, the engine is as close to float32 transformers as transformers itself is."""

import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from http_calls import http
from reference import load_reference, logprobs_of_output
from tiny_models import smollm2_folder, write_tiny_model, write_with_tokenizer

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


def counter(metrics, name):
    return float(re.search(rf"^stretto_{name}{{.*}} (.*)$", metrics, re.M)[1])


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
    with launch(
        folder, dtype=dtype, kv_cache_tokens=4096, **SMALL | {"max_num_seqs": 64}
    ) as client:
        answer = client.chat([{"role": "user", "content": QUESTIONS[0]}], temperature=0)
        assert "Paris" in answer.text and answer.finish_reason == "stop"
        results = client.generate(prompts, max_tokens=64, **GREEDY)
        # One row has kernels of its own.
        results += [client.generate(prompt, max_tokens=64, **GREEDY) for prompt in prompts]
    assert results[-1].cached_tokens > 800
    assert_as_exact_as_transformers(folder, getattr(torch, dtype), prompts * 2, results)


def test_graphs_agree_with_eager_mode():
    """Bit for bit, where padding and the choice of kernel can't change the rounding."""
    folder = smollm2_folder()
    replies = []
    for eager in (False, True):
        with launch(
            folder, enforce_eager=eager, deterministic=True, kv_cache_tokens=4096, **SMALL
        ) as client:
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


@pytest.mark.parametrize("deterministic", [False, True])
def test_turns_piggyback_on_rows_that_share_a_prefix(deterministic, tmp_path):
    folder, rng = write_tiny_model(tmp_path, "qwen3", head_dim=128), random.Random(0)
    shared = rng.choices(range(40_000), k=3000)
    prompts = [shared + rng.choices(range(40_000), k=rng.randint(1, 700)) for _ in range(32)]
    settings = SMALL | {"max_num_seqs": 32, "max_num_batched_tokens": 1024, "max_model_len": 4096}
    with launch(folder, kv_cache_tokens=32_768, deterministic=deterministic, **settings) as client:
        client.generate([[1]] * 32, max_tokens=60, ignore_eos=True)  # long replies are expected now
        results = client.generate(prompts, max_tokens=60, **GREEDY)
        metrics = http.get(client.server_info()["url"] + "/metrics").text
        alone = client.generate(prompts[-1], max_tokens=60, cache_salt="alone", **GREEDY)
    assert counter(metrics, "piggybacked_tokens_total") > 4000
    if deterministic:
        assert alone.output_top_logprobs == results[-1].output_top_logprobs
    else:
        assert counter(metrics, "shared_prefix_tokens_total") > 0
    assert_as_exact_as_transformers(folder, torch.bfloat16, prompts, results)


@pytest.mark.parametrize("eager", [False, True])
def test_large_steps_with_fresh_cached_and_continued_prompts(eager):
    folder, rng = smollm2_folder(), random.Random(0)
    text = chat_prompts(folder)[3] * 4
    prompts = [text[rng.randrange(99) :][:count] for count in (40, 2500, 700, 3000, 1, 1800)]
    settings = SMALL | {"max_num_batched_tokens": 3072, "enforce_eager": eager}
    with launch(folder, kv_cache_tokens=16_384, **settings) as client:
        results = client.generate(prompts[:2], max_tokens=16, **GREEDY)
        results += client.generate(prompts, max_tokens=16, **GREEDY)
    assert results[3].cached_tokens > 2000
    assert_as_exact_as_transformers(folder, torch.bfloat16, prompts[:2] + prompts, results)


@pytest.mark.parametrize("proposers", ["grammar,ngram", "draft"])
def test_drafts_are_verified_in_graphs(proposers):
    """Tokens may differ from plain decoding only where rounding decides a near tie."""
    folder = smollm2_folder()
    prompts = chat_prompts(folder)
    settings = SMALL | {"grammar_backend": "auto", "kv_cache_tokens": 4096, "max_num_seqs": 32}
    drafting = {"speculative_algorithm": proposers, "speculative_adaptive": False}
    drafting["draft_model"] = folder if proposers == "draft" else None
    cases = [{}, {"regex": "(The answer is [a-z]{1,9}, as everybody knows. )+"}]
    cases.append({"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logprobs_mode": "tempered"})
    replies = []
    for extra in ({}, drafting):
        with launch(folder, **settings, **extra) as client:
            replies.append([client.generate(prompts, max_tokens=64, **GREEDY | c) for c in cases])
            metrics = http.get(client.server_info()["url"] + "/metrics").text
    assert counter(metrics, "accepted_draft_tokens_total") > 100
    assert_as_exact_as_transformers(folder, torch.bfloat16, prompts, replies[1][0])
    assert_same_but_for_near_ties(*([r for case in each for r in case] for each in replies))


def assert_same_but_for_near_ties(expected, results):
    for plain, other in zip(expected, results, strict=True):
        assert len(plain.token_ids) == len(other.token_ids)
        for top, ours, theirs in zip(
            plain.output_top_logprobs, plain.token_ids, other.token_ids, strict=True
        ):
            if ours != theirs:
                assert top[0][0] - {entry[1]: entry[0] for entry in top}[theirs] < 0.4
                break


@pytest.mark.parametrize(
    "parallel",
    [
        {"tensor_parallel_size": 2, "tensor_parallel_backend": "gloo", "enforce_eager": True},
        {"tensor_parallel_backend": "nccl"},
    ],
    ids=["two-ranks-over-gloo", "nccl-in-graphs"],
)
def test_collectives_match_one_rank(parallel, tmp_path):
    folder = write_tiny_model(tmp_path, "llama", head_dim=128)
    prompts = [[*range(100 * n, 137 * n)] for n in range(1, 9)]
    settings = SMALL | {"grammar_backend": "auto", "kv_cache_tokens": 4096}
    replies = []
    for extra in ({}, parallel):
        with launch(folder, **settings, **extra) as client:
            replies.append(client.generate(prompts, max_tokens=32, **GREEDY))
            options = {"regex": "[0-9]{6}", "observers": ["entropy"], "seed": 1}
            assert re.fullmatch("[0-9]{6}", client.generate("Digits:", **options).text)
    assert_as_exact_as_transformers(folder, torch.bfloat16, prompts, replies[1])
    assert_same_but_for_near_ties(*replies)


def test_beams_and_a_restart(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3", head_dim=128)
    prompt = [*range(300, 321)]
    with launch(folder, kv_cache_tokens=4096, **SMALL) as client:
        beams = client.generate(prompt, use_beam_search=True, n=4, max_tokens=40, **GREEDY)
        stream = client.stream(prompt, max_tokens=3000, ignore_eos=True)
        tokens = len(next(stream).token_ids)
        processes = client.server_info()["processes"]
        os.kill(next(p["pid"] for p in processes if p["role"] == "worker"), signal.SIGKILL)
        assert tokens + sum(len(delta.token_ids) for delta in stream) == 3000
        assert client.server_info()["processes"] != processes
    assert len({tuple(beam.token_ids) for beam in beams}) == 4
    assert_as_exact_as_transformers(folder, torch.bfloat16, [prompt] * 4, beams)


def test_a_deterministic_reply_is_the_same_after_a_crash():
    folder = smollm2_folder()
    prompt, options = chat_prompts(folder)[1], GREEDY | {"temperature": 1, "max_tokens": 2000}
    with launch(folder, deterministic=True, kv_cache_tokens=4096, **SMALL) as client:
        expected = client.generate(prompt, seed=1, **options).output_token_logprobs
        processes = client.server_info()["processes"]
        stream = client.stream(prompt, seed=1, **options)
        deltas = [next(stream)]
        os.kill(next(p["pid"] for p in processes if p["role"] == "worker"), signal.SIGKILL)
        deltas += stream
        assert client.server_info()["processes"] != processes
    assert [entry for delta in deltas for entry in delta.output_token_logprobs] == expected


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("model", ["smollm2", "experts-and-windows"])
def test_one_request_under_changing_load(model, deterministic, tmp_path):
    """Alone or in a crowd, chunked, cached or preempted: one result, and only with the flag."""
    folder = smollm2_folder()
    prompt = chat_prompts(folder)[3][-150:]
    if model != "smollm2":
        folder = write_with_tokenizer(tmp_path, "GptOssForCausalLM-mxfp4", hidden_size=256)
    options = {"max_tokens": 48, "seed": 1, "ignore_eos": True, "logprobs_mode": "model"}
    options |= {"return_logprob": True, "top_logprobs_num": 3, "top_p": 0.95}
    settings = SMALL | {"max_num_seqs": 96, "kv_cache_tokens": 2048, "deterministic": deterministic}

    def with_neighbours(seed):
        rng = random.Random(seed)
        others = [[*range(n, 2 * n)] for n in rng.choices(range(1, 120), k=rng.choice([0, 2, 9]))]
        salt = rng.choice(["shared", str(seed)])
        return client.generate([*others, prompt], cache_salt=salt, **options)[-1]

    with launch(folder, **settings) as client, ThreadPoolExecutor(8) as threads:
        results = [with_neighbours(seed) for seed in range(20)]
        results += threads.map(with_neighbours, range(20, 200))
        assert client.server_info()["load"]["preemptions"] > 0
        first = results[0]
        scoring = options | {"max_tokens": 0, "logprob_start_len": len(prompt) - 1}
        scored = client.generate(prompt + first.token_ids, **scoring)
    distinct = {repr((r.output_token_logprobs, r.output_top_logprobs)) for r in results}
    print(f"deterministic={deterministic}: {len(distinct)} distinct results of {len(results)}")
    assert (len(distinct) == 1) == deterministic
    assert (scored.input_token_logprobs[1:] == first.output_token_logprobs) == deterministic
    if model == "smollm2":
        assert_as_exact_as_transformers(folder, torch.bfloat16, [prompt], [first])
