import numpy as np
import pytest

from stretto.protocol.options import LogprobOptions
from stretto.protocol.sequences import Logprobs, SamplerOutput
from stretto.tokenizer_proc.detokenizer.tokens import token_scores

A, B, C, D = 81, 82, 83, 84  # "a" to "d" in SmolLM2's vocabulary


def scores(*rows, picked=(-7.0, -8.0)):
    """Build a `SamplerOutput`. Each row is the sampled id and {id: logprob}, likeliest first."""
    chosen = [table[token] for token, table in rows]
    return Logprobs(
        np.array(chosen, np.float32),
        np.array([1 + sum(v > t[i] for v in t.values()) for i, t in rows], np.int32),
        np.array([list(table) for _, table in rows], np.int32),
        np.array([list(table.values()) for _, table in rows], np.float32),
        np.array([picked] * len(rows), np.float32),
    )


def sampled(*rows):
    return SamplerOutput(np.array([token for token, _ in rows], np.int32), scores(*rows))


def asking(**fields):
    return {"logprobs": LogprobOptions(**fields)}


TABLE = {A: -0.5, B: -1.5, C: -1.5, D: -np.inf}
PROMPT = {"prompt": [A, B, C], "scores": [scores((B, TABLE)), scores((C, TABLE))]}


def test_completions_with_echo(byte_level):
    reply = byte_level.run(
        sampled((A, TABLE), (D, TABLE)),
        **PROMPT,
        sequence=asking(top=1, prompt_start=1, prompt_top=3),
        dialects=("completions",),
        echo=True,
        shown_top=1,
    )
    assert reply.text == "abcad"
    assert reply.logprobs == {
        "tokens": list("abcad"),
        "token_logprobs": [None, -1.5, -1.5, -0.5, -9999],
        "top_logprobs": [
            None,
            {"a": -0.5, "b": -1.5},
            {"a": -0.5, "c": -1.5},
            {"a": -0.5},
            {"a": -0.5, "d": -9999},
        ],
        "text_offset": [0, 1, 2, 3, 4],
    }


def test_scoring_without_output(byte_level):
    sequence = asking(top=0, prompt_start=1)
    reply = byte_level.run([], **PROMPT, sequence=sequence, dialects=("completions",), echo=True)
    assert reply.logprobs["top_logprobs"] == [None, {"b": -1.5}, {"c": -1.5}]


def test_offsets_and_bytes_follow_the_text(rig):
    ids = rig.encode("a 🦉 b") + rig.encode("🦉")[:-1] + rig.encode(" fox")
    output = sampled(*((i, {i: -1.0}) for i in ids))
    options = {"sequence": asking(top=0), "continues_prompt": True}
    reply = rig.run(output, dialects=("completions", "chat"), **options)
    for token, offset in zip(reply.logprobs["tokens"], reply.logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:\\x") or reply.text[offset:].startswith(token)
    data = b"".join(bytes(record["bytes"]) for record in reply.logprobs["content"])
    assert "a 🦉 b".encode() in data
    assert data.decode(errors="ignore") == reply.text.replace("\ufffd", "")


def test_tokens_that_read_alike_are_all_kept(byte_level, sentencepiece):
    halves = [byte_level.tokenizer.token_to_id(letter) for letter in "éê"]
    output = sampled((halves[1], dict(zip(halves, (-1.0, -2.0), strict=True))))
    reply = byte_level.run(output, sequence=asking(top=2), dialects=("completions",))
    assert reply.logprobs["top_logprobs"] == [{"bytes:\\xe9": -1.0, "bytes:\\xea": -2.0}]

    letter, byte, other = map(sentencepiece.tokenizer.token_to_id, ["a", "<0x61>", "b"])
    table = {letter: -1.0, byte: -2.0, other: -3.0}
    output = sampled((byte, table), (other, table))
    reply = sentencepiece.run(output, sequence=asking(top=2), dialects=("completions",))
    assert reply.logprobs["top_logprobs"] == [
        {f"token_id:{letter}": -1.0, "a": -2.0},
        {"a": -1.0, f"token_id:{byte}": -2.0, "b": -3.0},
    ]


def test_chat_has_a_record_for_the_stop_id(byte_level):
    output = sampled((C, TABLE))
    reply = byte_level.run(output, "stop", sequence=asking(top=1), dialects=("chat",))
    best = {"token": "a", "logprob": -0.5, "bytes": [97]}
    assert reply.text == ""
    assert reply.logprobs == {
        "content": [{"token": "c", "logprob": -1.5, "bytes": [99], "top_logprobs": [best]}]
    }


def test_records_end_with_the_stop_string(byte_level):
    output = sampled(*((i, TABLE) for i in (A, B, C, A)))
    options = {"dialects": ("chat", "vllm"), "stop": ("bc",), "tokens_as_ids": True}
    reply = byte_level.run(output, sequence=asking(top=0), **options)
    assert [r["token"] for r in reply.logprobs["content"]] == [f"token_id:{i}" for i in (A, B, C)]
    assert reply.cumulative_logprob == -3.5


def test_sglang(byte_level):
    reply = byte_level.run(
        sampled((A, TABLE)),
        prompt=[A, B, C],
        scores=[scores((C, TABLE))],
        sequence=asking(top=2, prompt_start=2, prompt_top=1, token_ids=(D,)),
        dialects=("sglang",),
        shown_prompt_start=1,
        text_in_logprobs=True,
    )
    assert reply.logprobs == {
        "input_token_logprobs": [[None, B, "b"], [-1.5, C, "c"]],
        "input_top_logprobs": [None, [[-0.5, A, "a"]]],
        "input_token_ids_logprobs": [None, [[-7, D, "d"]]],
        "output_token_logprobs": [[-0.5, A, "a"]],
        "output_top_logprobs": [[[-0.5, A, "a"], [-1.5, B, "b"]]],
        "output_token_ids_logprobs": [[[-7, D, "d"]]],
    }


@pytest.mark.parametrize("start, expected", [(2, [[None, C, None]]), (3, None)])
def test_sglang_from_the_prompts_end(ids_only, start, expected):
    options = {"dialects": ("sglang",), "shown_prompt_start": start, "prompt": [A, B, C]}
    reply = ids_only.run([], sequence=asking(top=0, prompt_start=start + 1), **options)
    assert reply.logprobs.get("input_token_logprobs") == expected


def test_vllm_ranks_ties_alike(byte_level):
    reply = byte_level.run(
        sampled((D, TABLE), (A, TABLE)),
        **PROMPT,
        sequence=asking(top=3, prompt_start=1),
        dialects=("vllm", "vllm_prompt"),
    )
    a, b, c, d = (
        {"logprob": logprob, "rank": rank, "decoded_token": text}
        for logprob, rank, text in [(-0.5, 1, "a"), (-1.5, 2, "b"), (-1.5, 2, "c"), (-9999, 4, "d")]
    )
    assert [list(position.values()) for position in reply.logprobs["logprobs"]] == [
        [d, a, b, c],
        [a, b, c],
    ]
    assert reply.logprobs["prompt_logprobs"] == [None, {str(B): b}, {str(C): c}]
    assert reply.cumulative_logprob == -9999.5


def test_a_logprob_is_short_and_keeps_its_float32_bits():
    chosen = -np.exp(np.random.default_rng(0).uniform(-60, 9, 20_000)).astype(np.float32)
    none = np.empty((len(chosen), 0), np.float32)
    scores = token_scores(Logprobs(chosen, chosen.astype(np.int32), none, none, none))
    written = [score.logprob for score in scores]
    assert np.array(written, np.float32).tobytes() == chosen.tobytes()
    assert all(value == float(f"{value:.9g}") for value in written if value < -1e-13)
