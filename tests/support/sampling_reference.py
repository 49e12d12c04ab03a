"""Sampling as the docs define it, one row at a time in float64. It shares no code with Stretto."""

import struct
from itertools import groupby

import numpy as np


def splitmix64(seed, counters):
    with np.errstate(over="ignore"):
        z = np.uint64(seed) + (np.uint64(counters) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def gumbel_noise(seed, position, count):
    def exponential(words):
        return -np.log(((words >> np.uint64(41)) + 0.5) / 2**23)

    ids = np.arange(count)
    key = splitmix64(seed, 0)
    heads = splitmix64(splitmix64(key, 16 * position), ids // 64)
    tails = splitmix64(splitmix64(key, 16 * position + 1), ids)
    first = heads % np.uint64(64) == ids % 64
    return -np.log(exponential(heads) / 64 + np.where(first, 0, exponential(tails)))


def distributions(logits, new_request, tokens, mask, eos_ids):
    """Unnormalised log-weights under each logprobs mode. `tokens` is the sequence so far."""
    options, output = new_request.sampling, list(tokens[new_request.prompt_len :])
    model = logits.astype(np.float64)
    masked = model.copy()
    if mask is not None:
        masked[~mask[: len(model)]] = -np.inf
    if options.allowed_token_ids:
        masked[
            ~np.isin(np.arange(len(model)), np.frombuffer(options.allowed_token_ids, np.int32))
        ] = -np.inf

    x = masked.copy()
    for token, bias in struct.iter_unpack("if", options.logit_bias):
        x[token] += bias
    for token in set(tokens):
        x[token] *= options.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token in set(output):
        x[token] -= options.frequency_penalty * output.count(token) + options.presence_penalty
    packed = np.frombuffer(options.bad_words, np.int32).tolist()
    for *start, last in (word for is_end, word in groupby(packed, (-1).__eq__) if not is_end):
        if not start or output[-len(start) :] == start:
            x[last] = -np.inf
    early, constrained = len(output) < options.min_tokens, new_request.grammar_id is not None
    held = x.copy()
    if early or (constrained and options.ignore_eos):
        held[list(eos_ids if constrained else eos_ids + options.stop_token_ids)] = -np.inf
    if not constrained or np.isfinite(held).any():
        x = held

    tempered = x / options.temperature if options.temperature else x
    sampled = filtered(tempered, options) if options.temperature else x
    return {"model": model, "masked": masked, "tempered": tempered, "sampled": sampled}


def filtered(x, options):
    x = x.copy()
    if not np.isfinite(x).any():
        return x
    x[np.exp(x - x.max()) < options.min_p] = -np.inf
    if 0 < options.top_k < len(x):
        x[x < np.sort(x)[-options.top_k]] = -np.inf
    if options.top_p < 1:
        ordered = np.sort(x)[::-1]
        x[x < ordered[np.argmax(np.exp(log_softmax(ordered)).cumsum() >= options.top_p)]] = -np.inf
    return x


def log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())
