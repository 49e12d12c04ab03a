"""Request fields that several APIs share, and their translation.

The bounds here are those that don't depend on the model. They also keep the sampler's float32
arithmetic finite. A null in a body means "not given", and is removed before validation.
"""

from typing import Annotated, Any

from msgspec import Meta

from ....protocol.errors import RequestError
from ....protocol.options import MAX_LOGPROB_TOKEN_IDS, MAX_STOP_TOKEN_IDS
from ..request import Prompt, SamplingOptions
from .constraints import ConstraintFields

MAX_PROMPTS = 8192

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]
LogprobTokenIds = Annotated[list[int], Meta(max_length=MAX_LOGPROB_TOKEN_IDS)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Salt = Annotated[str, Meta(max_length=1024)]
LoraPath = Annotated[Any, Meta(description="The name of a LoRA adapter.")]  # anything empty is none
Observers = Annotated[list[str], Meta(max_length=64)]


class SamplingFields(ConstraintFields, kw_only=True):
    """A sampling option that is None takes the model's default."""

    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e9, le=1e9)]] = {}
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Phrase], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    stop: Phrase | Annotated[list[Phrase], Meta(max_length=128)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same
    skip_special_tokens: bool = True
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1  # -1 sets no limit
    complete_within_budget: bool | None = None


def sampling_options(body: SamplingFields, max_tokens: int | None) -> SamplingOptions:
    """Copy the sampling fields. `max_tokens` is given apart, since some APIs have two of them."""
    budget = body.thinking_token_budget
    return SamplingOptions(
        max_tokens=max_tokens,
        n=body.n,
        min_tokens=body.min_tokens,
        seed=body.seed,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        allowed_token_ids=body.allowed_token_ids,
        bad_words=body.bad_words,
        ignore_eos=body.ignore_eos,
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        stop_token_ids=body.stop_token_ids,
        include_stop_str_in_output=body.include_stop_str_in_output or body.no_stop_trim,
        skip_special_tokens=body.skip_special_tokens,
        thinking_token_budget=None if budget < 0 else budget,
        complete_within_budget=body.complete_within_budget,
    )


def split_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    """Return the prompts of a field that holds either one prompt or a batch."""
    if isinstance(given, str):
        return [given]
    if not given:
        raise RequestError(f"`{field}` must not be empty.", field)
    kinds = set(map(type, given))
    if kinds <= {int}:
        return [given]
    if int in kinds:
        raise RequestError(f"`{field}` mixes token ids with whole prompts.", field)
    if len(given) > MAX_PROMPTS:
        raise RequestError(f"`{field}` has more than {MAX_PROMPTS} prompts.", field)
    return given
