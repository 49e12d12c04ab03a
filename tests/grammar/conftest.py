import functools
import json

import pytest
from grammar_walks import Walker, model_info
from tiny_models import smollm2_folder
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from stretto.grammar.engines import Engines
from stretto.protocol.options import Constraint

WORDS = ["▁", "▁a", "ab", "é", "雪", '",', '":', '{"', '"}', "▁{", "10", "true", "null", "></"]


class Bench:
    """One backend on one tokenizer."""

    def __init__(self, folder, backend):
        self.backend = backend
        self.model = model_info(folder)
        self.engines = Engines(self.model, backend)
        self.walker = Walker(self.engines, self.model)

    def choose(self, kind, body, **options):
        text = body if kind in ("regex", "ebnf") else json.dumps(body)
        return self.engines.choose(Constraint(kind, text, **options))

    def grammar(self, kind, body, **options):
        return self.choose(kind, body, **options)[1]

    def accepted(self, grammar, texts):
        return [text for text in texts if self.engines.accepts(grammar, text)]

    def ids(self, *parts):
        """The first token of SentencePiece text gets no space of its own here."""
        tokenizer = self.walker.tokenizer
        return [i for part in parts for i in tokenizer.encode(part, add_special_tokens=False).ids]


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    """A small vocabulary in Mistral's style, with special and plain added tokens."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*map(chr, range(0x21, 0x7F)), *WORDS]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|eot_id|>", "[CALLS]", "[/THINK]"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<call>", "</think>")])
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def bench_of(sentencepiece_folder):
    @functools.cache
    def make(backend, byte_level=False):
        return Bench(smollm2_folder() if byte_level else sentencepiece_folder, backend)

    return make


@pytest.fixture(params=["xgrammar", "llguidance"])
def each(request, bench_of):
    return bench_of(request.param)


@pytest.fixture
def auto(bench_of):
    return bench_of("auto")
