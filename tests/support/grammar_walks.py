"""Random walks through a grammar's masks, and an independent check of what they spell."""

import json
import re
import time
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import jsonschema
import numpy as np
import referencing
import regex
from tokenizers import Tokenizer

from stretto.grammar.completion.costs import run
from stretto.grammar.completion.steering import CostCache, Steering
from stretto.protocol.model import ModelInfo

ENDS = ("<|im_end|>", "<|endoftext|>", "</s>", "<|eot_id|>")


def model_info(folder, padding=70):
    """What the engines need of a model, from its tokenizer alone."""
    tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    count = tokenizer.get_vocab_size()
    return ModelInfo(
        folder=str(folder),
        tokenizer_folder=str(folder),
        architecture="",
        model_type="",
        stored_dtype="",
        context=0,
        vocab_size=count + padding,
        tokenizer_vocab_size=count,
        eos_ids=tuple(i for i in map(tokenizer.token_to_id, ENDS) if i is not None),
        generation_defaults={},
    )


@dataclass
class Walk:
    text: str = ""
    finished: bool = False
    error: str = ""
    mask_seconds: list = field(default_factory=list)


class Walker:
    def __init__(self, engines, model):
        self.model = model
        self.costs = CostCache(engines.vocabulary)
        self.filler = engines.filler(1)
        self.tokenizer = Tokenizer.from_file(str(Path(model.folder) / "tokenizer.json"))
        self.mask = np.zeros((1, -(-model.vocab_size // 32)), np.int32)
        texts = self.tokenizer.decode_batch([[i] for i in range(model.tokenizer_vocab_size)])
        texts += [""] * (model.vocab_size - model.tokenizer_vocab_size)
        self.closing = np.array([bool(re.fullmatch(r'["\]}]+', text)) for text in texts])
        self.closing[list(model.eos_ids)] = True
        self.single = np.array([len(text) == 1 for text in texts])
        self.awkward = np.array([bool(re.fullmatch(r'[\\"u0-9eE.,:{\[-]', text)) for text in texts])

    def allowed(self, matcher):
        assert not self.filler.fill([matcher], self.mask), matcher.error()
        return self.ids_in_mask()

    def ids_in_mask(self):
        return np.flatnonzero(np.unpackbits(self.mask.view(np.uint8), bitorder="little").view(bool))

    def steered(self, source, grammar, seed, spare):
        """A walk with so many tokens more than the shortest output. It has no wish to close."""
        max_tokens = source.completion.fewest_tokens + spare
        steering = Steering(source.completion, max_tokens, self.costs)
        rng, matcher, tokens = np.random.default_rng(seed), grammar.matcher(), []
        while len(tokens) < max_tokens and not matcher.ends:
            self.allowed(matcher)
            output = np.array(tokens, int)
            if narrowed := run(steering.narrow(output, self.mask[0])):
                assert not (narrowed.by_budget and steering.free_tokens(output))
                self.mask[0] = narrowed.bits
            ids = self.ids_in_mask()
            for group, chance in ((~self.closing, 0.8), (self.awkward, 0.4), (self.single, 0.4)):
                if rng.random() < chance and len(some := ids[group[ids]]):
                    ids = some
            tokens.append(int(rng.choice(ids)))
            assert matcher.advance(tokens[-1:])
        text = self.tokenizer.decode(tokens[: -1 if matcher.ends else None], False)
        return Walk(text, bool(matcher.ends))

    def walk(self, grammar, seed, steps=400):
        """Favours the characters that JSON gives a meaning, and ever more those that close."""
        rng, matcher, walk, tokens = np.random.default_rng(seed), grammar.matcher(), Walk(), []
        for step in range(steps):
            start = time.perf_counter()
            failed = self.filler.fill([matcher], self.mask)
            walk.mask_seconds.append(time.perf_counter() - start)
            ids = self.ids_in_mask()
            if failed or not len(ids):
                walk.error = f"no token is allowed ({matcher.error()})"
                break
            for group, chance in (
                (self.closing, 0.1 + step / 150),
                (self.awkward, 0.4),
                (self.single, 0.4),
            ):
                if rng.random() < chance and len(some := ids[group[ids]]):
                    ids = some
                    break
            token = int(ids[rng.integers(len(ids))])
            if self.filler.advance([matcher], [token]):
                walk.error = f"the allowed token {token} was rejected ({matcher.error()})"
                break
            if token in self.model.eos_ids:
                walk.finished = True
                break
            tokens.append(token)
        walk.text = self.tokenizer.decode(tokens, skip_special_tokens=False)
        return walk


def _ascii_pattern(_, pattern, value, __):
    """Python's classes and its $ differ from those of ECMAScript, which JSON Schema uses."""
    spaces = "\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
    pattern = re.sub(r"(?<!\\)\$(?=[)|]|$)", r"\\Z", pattern)
    flags = regex.UNICODE if "\\p{" in pattern else regex.ASCII
    if not isinstance(value, str):
        return
    text = re.sub(f"[{spaces}]", " ", value) if "\\s" in pattern.lower() else value
    if not regex.search(pattern, text, flags):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _decimal_multiple(_, step, value, __):
    if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def schema_errors(schema, text):
    try:
        instance = json.loads(text)
    except ValueError as error:
        return [str(error)]
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    own = {"pattern": _ascii_pattern, "multipleOf": _decimal_multiple}
    if isinstance(schema, dict):  # or a $ref to the root would switch back to the stock validator
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    validator = jsonschema.validators.extend(draft, own)(
        schema, registry=referencing.Registry(), format_checker=formats
    )
    try:
        return [error.message for error in validator.iter_errors(instance)]
    except re.error:  # jsonschema reads patternProperties with `re`, which has no \p
        return []
