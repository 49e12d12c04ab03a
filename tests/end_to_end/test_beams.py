"""Beam search against transformers, and against a plain search over transformers' logits."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from http_calls import CHAT, COMPLETIONS, HELLO, post, refusal
from reference import load_reference, logprobs_of_output
from tiny_models import EOS

PROMPT = [*range(300, 321)]


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


@pytest.mark.parametrize("width", [1, 3, 12])  # the server has 8 rows
def test_beams_are_those_of_transformers(tiny_server, reference, width):
    ids = torch.tensor([PROMPT])
    config = transformers.GenerationConfig(
        max_new_tokens=20, num_beams=width, num_return_sequences=width, pad_token_id=0
    )
    expected = reference.generate(ids, config, attention_mask=torch.ones_like(ids))
    assert EOS not in expected
    with ThreadPoolExecutor() as threads:
        beside = threads.submit(tiny_server.generate, "Beside", max_tokens=60, ignore_eos=True)
        options = {"n": width, "max_tokens": 20, "return_logprob": True}
        beams = tiny_server.generate([PROMPT], use_beam_search=True, **options)
        assert len(beside.result().token_ids) == 60
    assert [beam.token_ids for beam in beams] == expected[:, len(PROMPT) :].tolist()
    last = beams[-1]
    exact = logprobs_of_output(reference, PROMPT, last.token_ids)[range(20), last.token_ids]
    assert [entry[0] for entry in last.output_token_logprobs] == pytest.approx(exact, abs=1e-3)
    assert tiny_server.server_info()["load"]["pages_in_use"] == 0


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_beams_that_meet_eos_are_those_of_a_plain_search(tiny_server, reference, length_penalty):
    allowed, width = [EOS, *range(600, 606)], 3
    live, finished = [([], 0.0)], []
    for _ in range(8):
        candidates = []
        for tokens, total in live:
            logprobs = logprobs_of_output(reference, PROMPT, [*tokens, 0])[-1, allowed].log_softmax(
                0
            )
            for logprob, i in zip(*logprobs.topk(2 * width), strict=True):
                candidates.append(([*tokens, allowed[i]], total + float(logprob)))
        finished += [c for c in candidates if c[0][-1] == EOS]
        live = sorted((c for c in candidates if c[0][-1] != EOS), key=lambda c: -c[1])[:width]
    best = sorted(finished + live, key=lambda c: -c[1] / len(c[0]) ** length_penalty)[:width]

    options = {"n": width, "max_tokens": 8, "allowed_token_ids": allowed}
    beams = tiny_server.generate(
        PROMPT, use_beam_search=True, length_penalty=length_penalty, **options
    )
    assert [beam.token_ids for beam in beams] == [tokens for tokens, _ in best]
    assert [b.finish_reason for b in beams] == [
        "stop" if t[-1] == EOS else "length" for t, _ in best
    ]
    assert length_penalty or beams[0].finish_reason == "stop"


def test_beams_obey_a_grammar(tiny_url):
    pattern = r"(yes|no|maybe), [0-9]{3}"
    body = {"use_beam_search": True, "n": 4, "max_tokens": 20, "logprobs": True, "top_logprobs": 1}
    choices = post(tiny_url, CHAT, messages=HELLO, regex=pattern, **body)["choices"]
    assert len(choices) == 4
    for choice in choices:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {1}
    only = post(tiny_url, CHAT, messages=HELLO, regex="7", **body)["choices"]
    assert [choice["message"]["content"] for choice in only] == ["7"]


@pytest.mark.parametrize(
    "options",
    [{"stream": True}, {"temperature": 0.5}, {"stop": "x"}, {"presence_penalty": 1}, {"n": 33}],
)
def test_what_a_search_cannot_honour_is_refused(tiny_url, options):
    error = refusal(tiny_url, COMPLETIONS, prompt="Hi", use_beam_search=True, **options)
    assert error["param"] == next(iter(options))
