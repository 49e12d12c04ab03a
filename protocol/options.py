"""A request's options as the engine sees them: validated, defaulted and alike for every API."""

from collections.abc import Iterable, Sequence
from typing import Literal, cast

import msgspec
import numpy as np

# The features that a sampling provider may support. Greedy decoding needs none of them.
FEATURES = frozenset(
    {
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "logit_bias",
        "allowed_token_ids",
        "bad_words",
        "min_tokens",
        "logprobs",
        "grammar",
    }
)

# Sizes of the sampler's per-row tables.
MAX_BAD_WORD_TOKENS = 1024  # over all of a request's bad words
MAX_STOP_TOKEN_IDS = 128
MAX_LOGPROB_TOKEN_IDS = 256
# Tokens times their logprobs, where all are delivered at once: a prompt's, or a beam search's.
MAX_LOGPROBS_AT_ONCE = 2**22

LogprobsMode = Literal["model", "masked", "tempered", "sampled"]
LogprobsModeName = Literal[LogprobsMode, "raw_logprobs", "processed_logprobs"]  # as users give it
VLLM_LOGPROBS_MODES: dict[str, LogprobsMode] = {
    "raw_logprobs": "masked",
    "processed_logprobs": "sampled",
}


def logprobs_mode(name: LogprobsModeName) -> LogprobsMode:
    return VLLM_LOGPROBS_MODES.get(name) or cast(LogprobsMode, name)


class ThinkingLimit(msgspec.Struct, frozen=True, kw_only=True):
    """After so many tokens of thinking, the sampler is left no choice but to write `closing`."""

    tokens: int | None  # None, with `Constraint.completes`, takes a share of `max_tokens`
    start: str  # the marker that opens the thinking
    label: str  # it may follow `start`, and is not counted
    end: str
    closing: str  # `end`, and the text that the format has around it
    opened: bool  # the prompt ends inside the thinking
    reopens: bool  # `start` opens the thinking anywhere in a reply, not only at its start


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int  # 0 only scores the prompt; prompt and output always fit the context
    seed: int = 0  # of the noise, in [0, 2**63); each choice of a request has its own
    temperature: float = 0.0  # 0 is greedy, which turns off top_k, top_p and min_p
    top_k: int = 0  # 0 keeps all; otherwise below the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # These can be as long as the vocabulary, so they are packed, and only workers unpack them.
    logit_bias: bytes = b""  # `BIAS` records
    allowed_token_ids: bytes = b""  # int32; empty allows all
    bad_words: bytes = b""  # int32: token sequences that the output may not contain, each then -1
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()  # in addition to the model's EOS ids
    routed_experts_start: int | None = None  # the first position whose experts are returned
    thinking: ThinkingLimit | None = None
    returns_mask: bool = False  # each token comes with the ids that it could have been drawn from


BIAS = np.dtype([("id", np.int32), ("value", np.float32)])


def pack_bias(bias: dict[int, float]) -> bytes:
    return np.fromiter(bias.items(), BIAS, len(bias)).tobytes() if bias else b""


def pack_ids(token_ids: Sequence[int]) -> bytes:
    return np.array(token_ids, np.int32).tobytes() if len(token_ids) else b""


def pack_words(words: Iterable[Sequence[int]]) -> bytes:
    return pack_ids([token_id for word in words if word for token_id in (*word, -1)])


class LogprobOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which logprobs to compute. Prompt logprobs always use the mode `model`."""

    mode: LogprobsMode = "masked"
    top: int | None = None  # top logprobs for each output token; None for no output logprobs
    prompt_start: int | None = None  # first prompt position to score, from 1; None scores none
    prompt_top: int = 0
    token_ids: tuple[int, ...] = ()  # also scored, at every scored position


class Constraint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the output must match. Equal constraints share one compiled grammar."""

    kind: Literal["json_schema", "regex", "choice", "ebnf", "structural_tag"]
    text: str  # JSON for a schema, a tag, or a choice's list of strings; GBNF or Lark for ebnf
    compact: bool = False  # JSON with no whitespace between its tokens
    lenient: bool = False  # enforce the supported keywords; the front validates the finished text
    # With a reasoning parser, the constraint starts after the thinking:
    think_end: str = ""  # the marker that ends the thinking; empty if the model doesn't think
    think_start: str = ""  # the marker that may start the thinking; empty if it is in the prompt
    think_gap: str = ""  # the exact text between `think_end` and the answer
    think_excludes: tuple[str, ...] = ()  # what the thinking may not hold, such as a call's marker
    answer_start: str = ""  # the exact text before the answer, with or without thinking
    prefill: str = ""  # the start of the answer, which is already in the prompt
    # The output starts a text, of which SentencePiece drops a leading space. So it may have one.
    starts_text: bool = False
    completes: bool = False  # steer the output to a valid end within `max_tokens`


class Beam(msgspec.Struct, frozen=True):
    """A sequence's place in a beam search.

    A search's sequences are submitted together and in order of `rank`. They receive its results,
    best first.
    """

    rank: int
    width: int
    length_penalty: float


LogprobDialect = Literal["completions", "chat", "sglang", "vllm", "vllm_prompt", "vllm_tokens"]


class TextOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Options for the detokenizer. The scheduler only passes them on."""

    stream: bool = False  # when False, deltas may come in larger pieces
    stop: tuple[str, ...] = ()
    include_stop: bool = False  # keep the stop string, or the stop token's text
    skip_special_tokens: bool = True
    continues_prompt: bool = False  # for completions: the first token keeps its leading space
    skips_space: bool = False  # set at admission, from `GrammarSource.skips_space`
    echo: bool = False  # the prompt's text, and its logprobs if scored, come first
    # The APIs' logprob formats to render. `Delta.logprobs` lists the columns of each.
    dialects: tuple[LogprobDialect, ...] = ()
    shown_top: int = 0  # alternatives of an echoed prompt token in the completions dialect
    shown_prompt_top: int | None = None  # in the vllm_prompt dialect; None for all that are scored
    shown_prompt_start: int | None = None  # SGLang's logprob_start_len
    text_in_logprobs: bool = False  # SGLang's return_text_in_logprobs
    tokens_as_ids: bool = False  # vLLM's return_tokens_as_token_ids
    locates_text: bool = False  # a parser sets `Segment.tokens`
    tool_format: str | None = None  # parse tool calls in this format
    # For formats whose values don't show their types: by tool and key, the JSON types, as msgpack.
    parameter_types: bytes = b""
    calls_or_json: bool = False  # a reply that doesn't start with a call has none
    prefill: str = ""  # the start of the answer, which is in the prompt and may open a call
    reasoning_format: str | None = None  # split off thinking in this format
    starts_thinking: bool = False  # the prompt ends inside the thinking
