"""Logprobs and observations in every dialect, against transformers."""

import random

import pytest
import torch
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, TOKENS, events, post
from transformers import AutoModelForCausalLM

SAMPLED = {"temperature": 0.7, "max_new_tokens": 5, "sampling_seed": 1}


def close(expected):
    return pytest.approx(expected.tolist() if torch.is_tensor(expected) else expected, abs=1e-3)


def random_ids(count, seed):
    return random.Random(seed).choices(range(100, 49152), k=count)


@pytest.fixture(scope="module")
def reference(tiny_model):
    """Row i is the distribution of token i + 1."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def of_tokens(rows, ids):
    return rows[range(len(ids)), ids]


def test_a_chunked_prompt_is_scored_right_also_when_it_is_cached(tiny_url, reference):
    prompt = random_ids(600, 1)  # more than a step holds
    body = {"prompt": prompt, "max_tokens": 3, "echo": True, "logprobs": 2, "prompt_logprobs": 1}
    for _ in range(2):
        (choice,) = post(tiny_url, COMPLETIONS, **body, return_token_ids=True)["choices"]
        ids, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        rows = reference(ids)[:-1]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == close(of_tokens(rows, ids[1:]))
        best = [sorted(top.values(), reverse=True)[:2] for top in logprobs["top_logprobs"][1:]]
        assert torch.allclose(torch.tensor(best), rows.topk(2).values, atol=1e-3, rtol=0)

        first, *records = choice["prompt_logprobs"]
        assert first is None
        for record, token, row in zip(records, prompt[1:], rows[:599].numpy(), strict=True):
            assert record[str(token)]["logprob"] == close(row[token])
            surely, maybe = (row > row[token] + 1e-4).sum(), (row > row[token] - 1e-4).sum()
            assert surely < record[str(token)]["rank"] <= maybe


def test_output_logprobs_after_a_cache_hit(tiny_url, reference):
    prompt = random_ids(100, 2)
    for cached in (0, 96):
        reply = post(
            tiny_url, COMPLETIONS, prompt=prompt, logprobs=0, return_token_ids=True, seed=1
        )
        (choice,) = reply["choices"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        rows = reference(prompt + choice["token_ids"])[99:]
        assert choice["logprobs"]["token_logprobs"] == close(of_tokens(rows, choice["token_ids"]))
        assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1] * 16


@pytest.mark.parametrize("prompt", ["Snow is cold", "a"])
def test_scoring_without_generating(tiny_url, prompt):
    reply = post(tiny_url, COMPLETIONS, prompt=prompt, echo=True, max_tokens=0, logprobs=1)
    (choice,), usage = reply["choices"], reply["usage"]
    logprobs = choice["logprobs"]
    assert (choice["text"], usage["completion_tokens"]) == (prompt, 0)
    assert "".join(logprobs["tokens"]) == prompt
    assert [value is None for value in logprobs["token_logprobs"]] == [
        position == 0 for position in range(usage["prompt_tokens"])
    ]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert prompt[offset:].startswith(token)


def test_lm_eval_can_tell_a_greedy_continuation(tiny_url, tiny_server):
    prompt = [5, 6, 7]
    ids = prompt + tiny_server.generate(prompt, temperature=0, max_tokens=4).token_ids
    body = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    logprobs = post(tiny_url, COMPLETIONS, prompt=[ids], **body)["choices"][0]["logprobs"]
    pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    assert [chosen == max(top.values()) for chosen, top in pairs] == [False] * 2 + [True] * 5


def test_echo_and_prompt_logprobs_each_show_their_own_count(tiny_url):
    body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 5, "prompt_logprobs": 1}
    (choice,) = post(tiny_url, COMPLETIONS, max_tokens=0, **body)["choices"]
    assert [len(by_id) for by_id in choice["prompt_logprobs"][1:]] == [2, 2]  # with the token
    assert [len(by_name) for by_name in choice["logprobs"]["top_logprobs"][1:]] == [6, 6]


def test_filtered_tokens_have_a_finite_floor(tiny_url):
    body = {"echo": True, "logprobs": 5, "temperature": 0.7, "top_k": 1, "logprobs_mode": "sampled"}
    logprobs = post(tiny_url, COMPLETIONS, prompt="Snow is", **body)["choices"][0]["logprobs"]
    assert sorted(logprobs["top_logprobs"][-1].values()) == close([-9999] * 4 + [0])


def test_chat_logprobs(tiny_url, reference):
    body = {
        "logprobs": True,
        "top_logprobs": 3,
        "max_tokens": 5,
        "return_token_ids": True,
        "seed": 1,
    }
    reply = post(tiny_url, CHAT, messages=HELLO, **body)
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    rows = reference(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    records = choice["logprobs"]["content"]
    assert [record["logprob"] for record in records] == close(of_tokens(rows, choice["token_ids"]))
    for record, row in zip(records, rows, strict=True):
        assert [top["logprob"] for top in record["top_logprobs"]] == close(row.topk(3).values)
    assert bytes(b for r in records for b in r["bytes"]).decode() == choice["message"]["content"]


@pytest.mark.parametrize("mode", [None, "processed_logprobs"])
def test_tokens_in_and_out(tiny_url, reference, mode):
    prompt = [5, 6, 7]
    params = {"n": 2, "temperature": 0.7, "max_tokens": 3, "seed": 1, "top_k": 0, "output_kind": 2}
    params |= {"logprobs": 2, "prompt_logprobs": 1, "logprobs_mode": mode}
    body = {"request_id": "mine", "token_ids": prompt, "features": None, "sampling_params": params}
    reply = post(tiny_url, TOKENS, **body)
    assert (reply["request_id"], reply["usage"]["completion_tokens"]) == ("mine", 6)
    chunks = [event["choices"][0] for event in events(tiny_url, TOKENS, **body)]
    for index, choice in enumerate(reply["choices"]):
        ids, records = choice["token_ids"], choice["logprobs"]["content"]
        rows = (reference(prompt + ids)[2:-1] / (0.7 if mode else 1)).log_softmax(-1)
        assert (choice["finish_reason"], choice["routed_experts"]) == ("length", None)
        assert [record["logprob"] for record in records] == close(of_tokens(rows, ids))
        for i, record, row in zip(ids, records, rows, strict=True):
            shown = list(dict.fromkeys([i, *row.topk(2).indices.tolist()]))
            assert (record["token"], record["token_id"]) == (f"token_id:{i}", i)
            assert [top["token_id"] for top in record["top_logprobs"]] == shown
            assert [top["logprob"] for top in record["top_logprobs"]] == close(row[shown])
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert [i for chunk in own for i in chunk["token_ids"]] == ids
        assert [r["token_id"] for chunk in own for r in chunk["logprobs"]["content"]] == ids
    nothing, *scores = reply["prompt_logprobs"]
    firsts = [next(iter(score.values()))["logprob"] for score in scores]  # as prime-rl reads them
    assert (nothing, firsts) == (None, close(of_tokens(reference(prompt), prompt[1:])))


@pytest.mark.parametrize("mode", [None, "model", "masked", "tempered", "sampled"])
def test_modes(tiny_url, reference, mode):
    prompt, allowed = [5, 6, 7], list(range(1000, 1100))
    options = SAMPLED | {"allowed_token_ids": allowed, "logit_bias": {1000: 2}, "top_k": 10}
    body = {"sampling_params": options, "return_logprob": True, "logprobs_mode": mode}
    reply = post(tiny_url, GENERATE, input_ids=prompt, **body)
    rows = reference(prompt + reply["output_ids"])[2:-1]
    if mode != "model":
        rows = rows + torch.full([49152], -torch.inf).index_fill(0, torch.tensor(allowed), 0)
    if mode not in ("model", "masked"):
        rows[:, 1000] += 2
        rows /= 0.7
    if mode == "sampled":
        rows[rows < rows.topk(10).values[:, -1:]] = -torch.inf
    found = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
    assert found == close(of_tokens(rows.log_softmax(-1), reply["output_ids"]))


def test_generate_in_both_formats_from_an_offset(tiny_url, reference):
    prompt, picked = random_ids(8, 3), [9, 4]
    body = {"logprob_start_len": 3, "top_logprobs_num": 2, "token_ids_logprob": picked}
    body |= {"return_logprob": True, "logprob_format": "both", "logprobs_mode": "model"}
    reply = post(tiny_url, GENERATE, input_ids=prompt, sampling_params=SAMPLED, **body)
    meta, ids = reply["meta_info"], prompt + reply["output_ids"]
    rows = reference(ids)[:-1]

    def joined(column):
        return meta[f"input_{column}_logprobs"] + meta[f"output_{column}_logprobs"]

    assert len(meta["input_token_logprobs"]) == 5
    assert [token for _, token, _ in joined("token")] == ids[3:]
    assert joined("token")[0][0] is joined("top")[0] is joined("token_ids")[0] is None
    assert [lp for lp, _, _ in joined("token")[1:]] == close(of_tokens(rows[3:], ids[4:]))
    for top, scored, row in zip(joined("top")[1:], joined("token_ids")[1:], rows[3:], strict=True):
        assert [token for _, token, _ in top] == row.topk(2).indices.tolist()
        assert [logprob for logprob, _, _ in scored] == close(row[picked])

    chosen = [r[str(i)]["logprob"] for r, i in zip(meta["logprobs"], ids[8:], strict=True)]
    assert chosen == close(of_tokens(rows[7:], ids[8:]))
    assert meta["cumulative_logprob"] == close(sum(chosen))
    assert [record is None for record in meta["prompt_logprobs"]] == [True] * 4 + [False] * 4


def test_streamed_frames_join_to_the_unstreamed_reply(tiny_url):
    body = {"prompt": "Snow is", "seed": 2, "echo": True, "logprobs": 2, "observers": ["entropy"]}
    text = post(tiny_url, COMPLETIONS, **body)["choices"][0]["text"]
    body |= {"stop": text[50:56], "return_token_ids": True}
    (whole,) = post(tiny_url, COMPLETIONS, **body)["choices"]
    parts = [event["choices"][0] for event in events(tiny_url, COMPLETIONS, **body)]
    assert "".join(part["text"] for part in parts) == whole["text"] == text[:50]
    assert [i for part in parts for i in part["token_ids"]] == whole["token_ids"]
    for group in ("logprobs", "observations"):
        for name, column in whole[group].items():
            assert [value for part in parts for value in part[group][name]] == column
    assert len(whole["observations"]["entropy"]) == len(whole["token_ids"]) < 16


def test_generate_streams_cumulatively_or_incrementally(tiny_url):
    body = {"text": "Snow is", "sampling_params": SAMPLED, "observers": ["entropy"]}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    body |= {"logprob_format": "both", "return_text_in_logprobs": True, "rid": "r"}
    whole = post(tiny_url, GENERATE, **body)["meta_info"]
    last = events(tiny_url, GENERATE, **body)[-1]["meta_info"]
    assert last | {"e2e_latency": 0} == whole | {"e2e_latency": 0}
    parts = events(tiny_url, GENERATE, **body, incremental_streaming_output=True)
    for name in ("input_token_logprobs", "output_top_logprobs", "logprobs", "prompt_logprobs"):
        assert [value for part in parts for value in part["meta_info"][name]] == whole[name] != []


def test_entropy_is_that_of_the_models_own_distribution(tiny_url, reference):
    body = {"max_tokens": 4, "temperature": 0.3, "observers": ["entropy"], "return_token_ids": True}
    reply = post(tiny_url, CHAT, messages=HELLO, **body)
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    rows = reference(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    assert choice["observations"] == {"entropy": close(-(rows.exp() * rows).sum(-1))}
