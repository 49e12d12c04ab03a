import random

import numpy as np
import pytest
from tiny_models import EOS
from tokenizers import Tokenizer, decoders, models

from stretto.protocol.errors import StartError
from stretto.protocol.options import Constraint, Sampling
from stretto.protocol.sequences import SamplerOutput
from stretto.tokenizer_proc.detokenizer.vocabulary import DecodingVocabulary

CONSTRAINED = {"constraint": Constraint("regex", ".*")}
FRAGMENTS = ["the", " fox", " ", "  ", "\n", "🦉", "雪", "é", "<add 雪>", "[THINK]", "a", "ok", "."]


@pytest.mark.parametrize("skip", [True, False])
def test_text_equals_the_tokenizers_decode(rig, skip):
    rng = random.Random(0)
    for _ in range(100):
        ids = []
        for fragment in rng.choices(FRAGMENTS, k=rng.randint(0, 12)):
            ids += rig.encode(fragment) + rng.choice([[], [], [1], [rig.size - 1]])
        reply = rig.run(ids, skip_special_tokens=skip)
        assert reply.text == rig.tokenizer.decode(ids, skip)
        assert reply.token_ids == ids
        assert "\ufffd" not in reply.text


def test_broken_characters_are_replaced_as_the_tokenizer_does(byte_level, sentencepiece):
    rng = random.Random(1)
    broken = [i for i, text in enumerate(byte_level.vocabulary.texts) if "\ufffd" in text]
    for _ in range(200):
        ids = [rng.choice([rng.choice(broken), rng.randrange(byte_level.size)]) for _ in range(12)]
        assert byte_level.run(ids).text == byte_level.tokenizer.decode(ids)
    cut_short = sentencepiece.encode("a 🦉")[:-1]
    assert sentencepiece.run(cut_short).text == sentencepiece.tokenizer.decode(cut_short)


def test_every_tokens_text_is_the_tokenizers(byte_level):
    alone = [[i] for i in range(byte_level.size)]
    assert byte_level.vocabulary.texts == byte_level.tokenizer.decode_batch(alone, False)


def test_an_added_token_is_never_garbled():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["café"])
    assert DecodingVocabulary(tokenizer, 1).texts == ["café"]


def test_metaspace_decoder(sentencepiece):
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "b": 1, "▁▁c": 2, "▁": 3}, "b"))
    tokenizer.decoder = decoders.Metaspace()
    rig = type(sentencepiece)(tokenizer)
    for ids in ([0, 1, 2], [2, 0], [3, 0], [1, 3, 3]):
        assert rig.run(ids).text == tokenizer.decode(ids)


@pytest.mark.parametrize("decoder, name", [(decoders.WordPiece(), "WordPiece"), (None, "none")])
def test_other_decoders_are_refused_by_name(decoder, name):
    tokenizer = Tokenizer(models.BPE())
    if decoder:
        tokenizer.decoder = decoder
    with pytest.raises(StartError, match=name):
        DecodingVocabulary(tokenizer, 4)


def test_the_first_space_stays_in_completions_and_under_constraints(sentencepiece):
    assert sentencepiece.run("ok").text == "ok"
    assert sentencepiece.run("ok", continues_prompt=True).text == " ok"
    assert sentencepiece.run("ok", sequence=CONSTRAINED).text == " ok"


def test_a_constraint_keeps_special_tokens_but_not_eos(byte_level):
    ids = [*byte_level.encode("a<|im_start|>b"), EOS]
    assert byte_level.run(ids, "stop").text == "ab"
    assert byte_level.run(ids, "stop", sequence=CONSTRAINED).text == "a<|im_start|>b"


def test_echo_is_the_prompt_as_written(rig):
    prompt = "Snow[THINK] is 雪" if rig.size > 1000 else "Snow is 雪"
    ids = rig.tokenizer.encode(prompt).ids
    assert rig.run([], prompt=ids, echo=True, continues_prompt=True).text == prompt
    split = rig.run(ids[-1:], prompt=ids[:-1], echo=True, continues_prompt=True)
    assert split.text == prompt


def test_a_stop_id_has_no_text_unless_asked(byte_level):
    ids = byte_level.encode("one two")
    reply = byte_level.run(ids, "stop")
    assert (reply.text, reply.token_ids, reply.finish) == ("one", ids, ("stop", ids[-1]))
    assert byte_level.run(ids, "stop", include_stop=True).text == "one two"


def test_without_a_tokenizer_only_ids_flow(ids_only):
    reply = ids_only.run([9, 8, EOS], "stop")
    assert (reply.text, reply.token_ids, reply.finish) == ("", [9, 8, EOS], ("stop", EOS))


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_against_a_search_of_each_prefix(rig, include):
    rng = random.Random(2)
    for _ in range(200):
        ids = rig.encode("".join(rng.choices(["a", "b", " the", "\n", "雪", "雨"], k=14)))
        stops = ["".join(rng.choices("ab h\n雪", k=rng.randint(1, 3))) for _ in range(3)]
        whole = rig.tokenizer.decode(ids)
        expected = whole, ids, ("length", None)
        for end in range(len(whole), 0, -1):
            if found := [stop for stop in stops if whole[:end].endswith(stop)]:
                stop = max(found, key=len)
                prefixes = [ids[:n] for n in range(len(ids) + 1)]
                kept = next(p for p in prefixes if rig.tokenizer.decode(p).startswith(whole[:end]))
                expected = whole[: end if include else end - len(stop)], kept, ("stop", stop)
        reply = rig.run(ids, stop=tuple(stops), include_stop=include)
        assert (reply.text, reply.token_ids, reply.finish) == expected
        assert reply.dropped == ([7] if len(reply.token_ids) < len(ids) else [])


def test_only_what_might_start_a_stop_string_waits(byte_level):
    reply = byte_level.run("one two three four", stop=("two thirds",))
    assert [delta.text for delta in reply.deltas] == ["one", " two three", " four"]


def test_stop_strings_wait_for_min_tokens(byte_level):
    sequence = {"sampling": Sampling(max_tokens=99, min_tokens=2)}
    assert byte_level.run("a.b.c", stop=(".",), sequence=sequence).text == "a.b"


def test_observations_are_trimmed_with_their_tokens(byte_level):
    ids = np.array(byte_level.encode("one two three"), np.int32)
    sampled = SamplerOutput(ids, observations={"entropy": [0.5, 1.5, 2.5], "other": [1, 2, 3]})
    reply = byte_level.run(sampled, stop=("tw",), sequence={"observers": ("entropy",)})
    assert (reply.text, reply.observations) == ("one ", {"entropy": [0.5, 1.5]})


@pytest.mark.parametrize(
    "satisfied, text, finish",
    [
        ("000000", "one two three one two three", ("length", None)),
        ("000111", "one two three one", ("stop", "wo th")),  # cut where " two" starts
        ("001101", "one two three one two three", ("length", None)),  # only its first token counts
        ("010000", "one", ("stop", "wo th")),
    ],
)
def test_stop_strings_are_inert_until_the_constraint_is_met(byte_level, satisfied, text, finish):
    ids = np.array(byte_level.encode("one two three one two three"), np.int32)
    sampled = SamplerOutput(ids, satisfied=np.array([flag == "1" for flag in satisfied]))
    reply = byte_level.run(sampled, stop=("wo th",), sequence=CONSTRAINED)
    assert (reply.text, reply.finish) == (text, finish)
