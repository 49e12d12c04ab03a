"""Many logprobs are rendered in slices, between which other requests get their text."""

import numpy as np
import pytest
from fake_engine import make_sequence

from stretto.protocol.options import Beam, LogprobOptions, TextOptions
from stretto.protocol.sequences import (
    Committed,
    Ending,
    Logprobs,
    Opening,
    PromptScores,
    SamplerOutput,
)
from stretto.tokenizer_proc.detokenizer import batch, logprobs, tokens

A = 81  # "a"
ASKED = LogprobOptions(top=3, prompt_start=1, prompt_top=3, token_ids=(7, 8))


def random_scores(count, seed=0):
    rng = np.random.default_rng(seed)
    chosen, top, picked = (
        -rng.random(shape, np.float32) for shape in (count, (count, 3), (count, 2))
    )
    top_ids = 300 + np.arange(3 * count, dtype=np.int32).reshape(count, 3) % 40
    return Logprobs(chosen, np.ones(count, np.int32), top_ids, top, picked)


@pytest.fixture
def one_slice_a_turn(monkeypatch):
    monkeypatch.setattr(batch, "TURN_SECONDS", -1)
    monkeypatch.setattr(logprobs, "SLICE_LOGPROBS", 100)  # 4 tokens


@pytest.mark.parametrize("start", [0, 4, 9])
def test_slices_add_up_to_the_whole(byte_level, request, monkeypatch, start):
    prompt = byte_level.encode("Snow 🦉 is cold, and so 🦉 is the quick brown fox at night")
    output = byte_level.encode(" 🦉 jumps over a lazy dog, and 🦉 then it sleeps")
    scored = random_scores(len(prompt) - 1)

    def run():
        return byte_level.run(
            SamplerOutput(np.array(output, np.int32), random_scores(len(output), 1)),
            prompt=prompt,
            scores=[scored.take(slice(6)), scored.take(slice(6, None))],
            sequence={"logprobs": ASKED},
            dialects=("completions", "chat", "sglang", "vllm", "vllm_prompt"),
            echo=True,
            shown_top=2,
            shown_prompt_start=start,
        )

    whole = run()
    assert len(whole.logprobs["input_top_logprobs"]) == len(prompt) - start
    request.getfixturevalue("one_slice_a_turn")
    monkeypatch.setattr(tokens, "MAX_EAGER_LOGPROBS", 0)
    sliced = run()
    assert sliced == whole
    assert sum(delta.ahead for delta in sliced.deltas) >= len(prompt) // 4


def commit(detokenizer, opened=(), owners=(), ended=(), scheduler=0):
    drawn = SamplerOutput(np.full(len(owners), A, np.int32), random_scores(len(owners)))
    scores = [
        PromptScores(each.id, random_scores(len(each.prompt_ids) - 1))
        for each in opened
        if each.logprobs and each.logprobs.prompt_start
    ]
    openings, endings = [Opening(each, 0) for each in opened], [Ending(i, "length") for i in ended]
    detokenizer.add(Committed(openings, scores, np.array(owners), drawn, endings, scheduler))


def test_a_stream_does_not_wait_for_the_backlog_of_a_batch(byte_level, one_slice_a_turn):
    detokenizer = batch.BatchDetokenizer(byte_level.vocabulary, ())
    text = TextOptions(stream=True, dialects=("vllm_prompt",))
    heavy = [make_sequence(i, [A] * 40, 2, logprobs=ASKED, text=text) for i in range(20)]
    stream = make_sequence(99, [A], 99, request_number=1, text=TextOptions(stream=True))
    commit(detokenizer, [*heavy, stream], range(20))
    received = []
    for _ in range(10):
        commit(detokenizer, owners=[99])
        for _ in range(3):
            received += detokenizer.collect()[0]
        assert [delta.text for delta in received[-3:] if delta.sequence_id == 99] == ["a"]
    assert len([delta for delta in received if delta.token_ids and delta.sequence_id < 20]) <= 2

    commit(detokenizer, owners=range(20), ended=range(20))  # while their first deltas are in parts
    while detokenizer.has_work:
        received += detokenizer.collect()[0]
    for i in range(20):
        own = [delta for delta in received if delta.sequence_id == i]
        assert "".join(delta.text for delta in own) == "aa"
        assert [bool(delta.finish) for delta in own] == [False] * (len(own) - 1) + [True]


@pytest.mark.parametrize("scheduler_dies", [False, True])
def test_beams_are_delivered_together_or_not_at_all(byte_level, one_slice_a_turn, scheduler_dies):
    detokenizer = batch.BatchDetokenizer(byte_level.vocabulary, ())
    options = {"logprobs": LogprobOptions(top=3), "text": TextOptions(dialects=("chat",))}
    beams = [make_sequence(5 + i, [A], 12, beam=Beam(i, 3, 1.0), **options) for i in range(3)]
    commit(detokenizer, beams, np.repeat([5, 6, 7], 12), [5, 6, 7], scheduler=4)
    finished = []
    while detokenizer.has_work:
        finished.append([delta.sequence_id for delta in detokenizer.collect()[0] if delta.finish])
        if scheduler_dies and len(finished) == 5:
            detokenizer.abandon({4})
    assert len(finished) > 5
    assert list(filter(None, finished)) == ([] if scheduler_dies else [[5, 6, 7]])


def test_a_reply_that_cannot_be_decoded_is_logged_as_a_recovery(byte_level, monkeypatch, caplog):
    detokenizer = batch.BatchDetokenizer(byte_level.vocabulary, ())
    monkeypatch.setattr(batch.SequenceDetokenizer, "next_delta", lambda _: 1 / 0)
    commit(detokenizer, [make_sequence(0, [A], 1)], [0], ended=[0])
    (delta,), _ = detokenizer.collect()
    assert delta.finish.failure.status == 500
    assert [record.fields for record in caplog.records] == [{"recovery": "internal_error"}]
