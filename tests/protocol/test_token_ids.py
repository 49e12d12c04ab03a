import json

import pytest
from fake_engine import FAKE_MODEL
from msgspec.structs import replace
from tokenizers import Tokenizer

from stretto.grammar.vocabulary import Vocabulary
from stretto.protocol.errors import StartError
from stretto.protocol.token_ids import TokenIds

BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
UNIGRAM = {"type": "Unigram", "unk_id": 0, "vocab": [["a", 0], ["b", -1.5], ["b", -2]]}
DECODER = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}


def write(folder, model, added):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokens = [{"id": token_id, "content": content, **flags} for token_id, content in added]
    path = folder / "tokenizer.json"
    path.write_text(json.dumps({"model": model, "added_tokens": tokens, "decoder": DECODER}))
    return Tokenizer.from_file(str(path))


def test_a_real_vocabulary_is_the_tokenizers(tiny_model):
    expected = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).get_vocab()
    assert TokenIds(tiny_model).by_piece == expected


@pytest.mark.parametrize("model", [BPE, UNIGRAM])
@pytest.mark.parametrize(
    "added",
    [[], [(7, "<x>"), (3, "<y>")], [(5, "b"), (2, "<y>"), (3, ""), (4, "<y>"), (5, "z")]],
)
def test_added_tokens_get_the_ids_that_the_tokenizer_gives_them(tmp_path, model, added):
    expected = write(tmp_path, model, added).get_vocab()
    assert TokenIds(tmp_path).by_piece == expected


def test_grammars_spell_a_misnumbered_token_as_the_tokenizer_does(tmp_path):
    tokenizer = write(tmp_path, BPE, [(3, "<x>"), (2, "<y>")])
    model = replace(FAKE_MODEL, tokenizer_folder=str(tmp_path), vocab_size=4, eos_ids=())
    assert Vocabulary(model).tokens == [tokenizer.decode([i]).encode() for i in range(4)]


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff", b"[]", b'{"model": {"vocab": {"a": "b"}}}']
)
def test_an_unreadable_file_is_named_with_a_way_round(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(StartError, match=r"tokenizer\.json .* --skip-tokenizer-init"):
        TokenIds(tmp_path)
