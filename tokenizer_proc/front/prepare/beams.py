"""Turns a sequence into a beam search, and refuses the options that a search can't honour."""

from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.options import Beam, Sampling, logprobs_mode
from ....protocol.sequences import Sequence
from ..request import GenerationRequest

# A search ranks beams by the model's own logprobs, and has no output until it ends. So these
# options are accepted only with values that change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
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
    "stop": ((),),
}


def as_beam_search(sequence: Sequence, request: GenerationRequest, max_logprobs: int) -> Sequence:
    options = request.sampling
    mode = sequence.logprobs.mode if sequence.logprobs else request.logprobs.mode or "masked"
    if logprobs_mode(mode) != "masked" and not request.logprobs.mode:
        raise RequestError(
            'The logprobs of a beam search are "masked", which is not the --logprobs-mode of this '
            "server. Set `logprobs_mode` to that.",
            "logprobs_mode",
        )
    conflicts = {
        "stream": request.stream,
        **{name: getattr(options, name) not in values for name, values in _NEUTRAL_VALUES.items()},
        "observers": request.observers,
        "logprobs_mode": logprobs_mode(mode) != "masked",
    }
    for field, conflicting in conflicts.items():
        if conflicting:
            raise RequestError(f"`{field}` does not go with `use_beam_search`.", field)
    if sequence.logprobs and sequence.logprobs.prompt_start is not None:
        raise RequestError(
            "Logprobs of the prompt do not go with `use_beam_search`.", "use_beam_search"
        )
    if sequence.constraint and options.ignore_eos:
        raise RequestError("Under a constraint, a beam search can't `ignore_eos`.", "ignore_eos")
    if 2 * options.n > max_logprobs:
        raise RequestError(
            f"With `use_beam_search`, `n` must be at most {max_logprobs // 2}: "
            "half of --max-logprobs.",
            "n",
        )
    sampling = Sampling(  # without the model's sampling defaults
        max_tokens=0,
        allowed_token_ids=sequence.sampling.allowed_token_ids,
        ignore_eos=sequence.sampling.ignore_eos,
        stop_token_ids=sequence.sampling.stop_token_ids,
    )
    beam = Beam(0, options.n, request.length_penalty)
    return replace(sequence, sampling=sampling, beam=beam)
