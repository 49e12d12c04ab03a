"""Tokenizers of each kind, and a stand-in for the scheduler that feeds `BatchDetokenizer`."""

import json
import random
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pytest
from tiny_models import smollm2_folder
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers

from stretto.protocol.options import Sampling, TextOptions
from stretto.protocol.sequences import (
    Committed,
    Ending,
    Opening,
    PromptScores,
    Resumed,
    SamplerOutput,
    Sequence,
)
from stretto.tokenizer_proc.detokenizer.batch import BatchDetokenizer
from stretto.tokenizer_proc.detokenizer.vocabulary import DecodingVocabulary
from stretto.tokenizer_proc.tokenizer import load_tokenizer

EOS = 2  # in both tokenizers
PADDING = 8
MARKERS = ["<|python_tag|>", "[TOOL_CALLS]", "[THINK]", "[/THINK]"]
MARKERS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
MARKERS += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def sentencepiece_tokenizer():
    """A tokenizer like Llama 2's and Mistral's: BOS, byte fallback, and a leading space."""
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizer
    words = "the quick brown fox jumps over a lazy dog and Snow is cold ok café"
    learner.train_from_iterator([*words.split(), "{}[]:,.\"'"], trainers.BpeTrainer(vocab_size=120))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *learned["vocab"]]
    vocab = {token: i for i, token in enumerate(tokens)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizer
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


@dataclass
class JoinedDeltas:
    """A sequence's deltas, joined as a client would."""

    token_ids: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list = field(default_factory=list)  # [name, arguments]
    logprobs: dict = field(default_factory=dict)
    observations: dict = field(default_factory=dict)
    cumulative_logprob: float | None = None
    cached_tokens: list = field(default_factory=list)
    finish: tuple | None = None
    deltas: list = field(default_factory=list, compare=False, repr=False)
    dropped: list = field(default_factory=list, compare=False)

    def add(self, delta):
        assert self.finish is None
        self.deltas.append(delta)
        self.token_ids += delta.token_ids
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.reasoning_tokens += delta.reasoning_tokens
        for call in delta.tool_calls:
            if call.name is not None:
                self.calls.append([call.name, ""])
            assert call.index == len(self.calls) - 1
            self.calls[-1][1] += call.text
        for name, parts in delta.logprobs.items():
            self.logprobs.setdefault(name, []).extend(
                msgspec.json.decode(b"[%s]" % b",".join(parts))
            )
        for name, values in delta.observations.items():
            self.observations.setdefault(name, []).extend(values)
        if delta.cumulative_logprob is not None:
            self.cumulative_logprob = delta.cumulative_logprob
        if delta.cached_tokens is not None:
            self.cached_tokens.append(delta.cached_tokens)
        if delta.finish:
            self.finish = delta.finish.reason, delta.finish.matched


class DetokenizerRig:
    def __init__(self, tokenizer):
        self.tokenizer, self.vocabulary = tokenizer, None
        if tokenizer:
            tokenizer.add_special_tokens([AddedToken(m, normalized=False) for m in MARKERS])
            tokenizer.add_tokens([AddedToken("<add 雪>", normalized=False)])
            self.size = tokenizer.get_vocab_size() + PADDING
            self.vocabulary = DecodingVocabulary(tokenizer, self.size)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def run(self, output, reason="length", prompt=(5,), scores=(), sequence=None, **options):
        """Detokenize `output`, which is a text, token ids or a `SamplerOutput`.

        The result must be the same when streamed token by token, unstreamed, fed in bursts, and
        resumed after a crash.
        """
        output = self.encode(output) if isinstance(output, str) else output
        sampled = (
            output
            if isinstance(output, SamplerOutput)
            else SamplerOutput(np.array(output, np.int32))
        )
        fields = {"sampling": Sampling(max_tokens=9999), **(sequence or {})}
        prompt_ids = np.array(prompt, np.int32)

        def feed(stream, burst, joined=None, crash=None):
            joined, resumed = joined or JoinedDeltas(), None
            if joined.deltas:
                so_far = np.array(joined.token_ids, np.int32)
                resumed = Resumed(so_far, joined.cumulative_logprob or 0.0)
            text = TextOptions(stream=stream, **options)
            opened = Sequence(
                id=7,
                request_id="r",
                front=0,
                prompt_ids=prompt_ids,
                text=text,
                resumed=resumed,
                **fields,
            )
            detokenizer = BatchDetokenizer(self.vocabulary, (EOS,))
            openings = [Opening(opened, 3)]
            prompt_scores = [] if resumed else [PromptScores(7, chunk) for chunk in scores]
            start, total, endings = len(joined.token_ids), len(sampled.token_ids), []
            while not endings:
                end = min(start + burst(), total)
                if crash is not None and end > crash:
                    return feed(stream, burst, joined) if joined.finish is None else joined
                endings = [Ending(7, reason)] if end == total else []
                owners, step = np.full(end - start, 7), sampled.take(np.arange(start, end))
                detokenizer.add(Committed(openings, prompt_scores, owners, step, endings))
                openings, prompt_scores, start = [], [], end
                while detokenizer.has_work:
                    deltas, dropped = detokenizer.collect()
                    joined.dropped += dropped
                    for delta in deltas:
                        joined.add(delta)
            return joined

        rng = random.Random(len(sampled.token_ids))
        streamed = feed(True, lambda: 1)
        assert streamed.finish is not None
        assert streamed.cached_tokens == [3]
        assert feed(False, lambda: 1) == streamed
        assert feed(True, lambda: 10**6) == streamed
        for crash in rng.sample(range(len(sampled.token_ids)), min(len(sampled.token_ids), 8)):
            assert feed(True, lambda: rng.randint(1, 3), crash=crash) == streamed
        return streamed


@pytest.fixture(scope="session")
def byte_level():
    return DetokenizerRig(load_tokenizer(str(smollm2_folder())))


@pytest.fixture(scope="session")
def sentencepiece():
    return DetokenizerRig(sentencepiece_tokenizer())


@pytest.fixture(scope="session")
def ids_only():
    return DetokenizerRig(None)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def rig(request):
    return request.getfixturevalue(request.param)
