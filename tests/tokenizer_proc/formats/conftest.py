import functools

import pytest
from chat_templates import SPECIAL_TOKENS
from grammar_walks import Walker, model_info
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stretto.grammar.engines import Engines

# Tokens that straddle the markup, or that tempt a random walk to write some.
WORDS = ["</", "parameter", ">\n", "\n</", "</parameter>", '">', "null", "None", "true", '{"', "12"]


@pytest.fixture(scope="session")
def grammars_of(tmp_path_factory):
    """Engines and a walker over a small vocabulary, whose markers are special tokens or not."""

    @functools.cache
    def make(backend, special=True):
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = sorted(bytewise.alphabet()) + [bytewise.pre_tokenize_str(w)[0][0] for w in WORDS]
        tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
        tokenizer.add_special_tokens(["</s>"])
        (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(SPECIAL_TOKENS)
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        folder = tmp_path_factory.mktemp("vocabulary")
        tokenizer.save(str(folder / "tokenizer.json"))
        engines = Engines(model := model_info(folder), backend)
        return engines, Walker(engines, model)

    return make


@pytest.fixture(scope="session")
def allows(grammars_of):
    """Whether a constraint allows a reply, as the model's tokens and then EOS."""

    def check(constraint, reply, backend="auto", special=True):
        engines, walker = grammars_of(backend, special)
        token_ids = walker.tokenizer.encode(reply).ids + list(walker.model.eos_ids)
        return grammar_of(engines, constraint).matcher().advance(token_ids)

    grammar_of = functools.cache(lambda engines, constraint: engines.choose(constraint)[1])
    return check
