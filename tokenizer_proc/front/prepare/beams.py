"""What a beam search can be combined with."""

from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.options import Beam, Sampling
from ....protocol.sequences import Sequence
from ..api.fields import OpenAIRequest

# A search ranks by the model's own logprobs, and has no output until it ends.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "temperature": (None, 0, 1),
    "top_k": (None, 0, -1),
    "top_p": (None, 1),
    "min_p": (None, 0),
    "repetition_penalty": (None, 1),
    "frequency_penalty": (None, 0),
    "presence_penalty": (None, 0),
    "logit_bias": ({},),
    "bad_words": ([],),
    "min_tokens": (0,),
    "stop": (None, []),
    "observers": ([],),
    "logprobs_mode": ("masked",),
}


def asked_for(request: OpenAIRequest) -> bool:
    if request.length_penalty != 1 and not request.use_beam_search:
        raise RequestError("`length_penalty` needs `use_beam_search`.", "length_penalty")
    return request.use_beam_search


def as_search(sequence: Sequence, request: OpenAIRequest, max_logprobs: int) -> Sequence:
    for field, neutral in _NEUTRAL_VALUES.items():
        if getattr(request, field) not in neutral:
            raise RequestError(f"`{field}` does not go with `use_beam_search`.", field)
    if sequence.logprobs and sequence.logprobs.prompt_start is not None:
        raise RequestError(
            "Logprobs of the prompt do not go with `use_beam_search`.", "use_beam_search"
        )
    if sequence.constraint and request.ignore_eos:
        raise RequestError("Under a constraint, a beam search can't `ignore_eos`.", "ignore_eos")
    if 0 in (request.max_tokens, request.max_completion_tokens):
        raise RequestError("A beam search needs `max_tokens` of at least 1.", "max_tokens")
    if 2 * request.n > max_logprobs:
        raise RequestError(
            f"With `use_beam_search`, `n` must be at most {max_logprobs // 2}: "
            "half of --max-logprobs.",
            "n",
        )
    asked = sequence.sampling  # the model's defaults for sampling don't apply
    sampling = Sampling(
        max_tokens=0,
        allowed_token_ids=asked.allowed_token_ids,
        ignore_eos=asked.ignore_eos,
        stop_token_ids=asked.stop_token_ids,
    )
    scoring = sequence.logprobs and replace(sequence.logprobs, mode="masked")
    beam = Beam(0, request.n, request.length_penalty)
    return replace(sequence, sampling=sampling, logprobs=scoring, beam=beam)
