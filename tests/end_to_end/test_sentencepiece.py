"""A vocabulary like Mistral's: a text is encoded with a leading space, and decoded without it."""

import pytest
from http_calls import HELLO
from tiny_models import write_tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stretto.deploy import launch

MERGES = [("t", "h"), ("th", "e"), ("▁", "the"), ("Y", "e"), ("Ye", "s"), ("▁", "Yes")]
MERGES += [("N", "o"), ("▁", "No"), ("▁", "{")]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", *map(chr, range(0x21, 0x7F)), *map("".join, MERGES)]
IDS = {piece: i for i, piece in enumerate(PIECES)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("sentencepiece"), vocab_size=len(PIECES))
    tokenizer = Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with launch(folder, device="cpu", grammar_compilers=1, max_num_seqs=4) as client:
        yield client


def favouring(*pieces):
    bias = {IDS[piece]: 100 - 25 * i for i, piece in enumerate(pieces)}
    return {"logit_bias": bias, "temperature": 0, "max_tokens": 4}


@pytest.mark.parametrize("word", ["the", " the"])
def test_a_bad_word_is_banned_with_and_without_its_space(server, word):
    options = favouring("the", "▁the", "!")
    assert server.generate("a", **options).text == "the" * 4
    assert server.generate("a", bad_words=[word], **options).text == "!!!!"


@pytest.mark.parametrize(
    ("constraint", "pieces", "text"),
    [
        ({"choice": ["Yes", "No"]}, ["▁Yes", "No"], "Yes"),
        ({"choice": ["Yes", "No"]}, ["No", "▁Yes"], "No"),
        ({"json_schema": {"const": {}}}, ["▁{", "}"], "{}"),
        ({"choice": [" Yes", "No"]}, ["▁Yes", "No"], " Yes"),  # a space that the constraint wants
        ({"choice": [" Yes", "No"]}, ["▁No", "No"], "No"),
    ],
)
def test_a_chat_may_start_with_the_models_natural_token(server, constraint, pieces, text):
    result = server.chat(HELLO, **constraint, **favouring(*pieces))
    assert (result.text, result.finish_reason) == (text, "stop")
    assert result.token_ids[0] == IDS[pieces[pieces[0] == "▁No"]]


def test_beams_drop_the_space_too(server):
    options = {"use_beam_search": True, "n": 2, "max_tokens": 3, "choice": ["Yes", "No"]}
    results = server.chat(HELLO, allowed_token_ids=[2, IDS["▁Yes"], IDS["▁No"]], **options)
    assert sorted(result.text for result in results) == ["No", "Yes"]


def test_a_completion_keeps_its_space_so_the_constraint_must_allow_it(server):
    assert server.generate("a", choice=["Yes", "No"], **favouring("▁Yes", "No")).text == "No"
