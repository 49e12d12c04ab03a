"""Checks a request for sampling masks against its other options."""

from ....protocol.errors import RequestError
from ....protocol.options import Sampling
from ..request import GenerationRequest


def returns_mask(request: GenerationRequest, sampling: Sampling) -> bool:
    if not (field := request.sampling_mask_field) and not request.sampling_mask_if_filtered:
        return False
    filters = sampling.top_k or sampling.top_p < 1 or sampling.min_p or sampling.allowed_token_ids
    obstacle = None
    if request.use_beam_search:
        obstacle = "does not go with `use_beam_search`"
    elif sampling.temperature and not filters:
        obstacle = "needs top_k, top_p or min_p. Without them, every id could have been drawn"
    if obstacle and field:
        raise RequestError(f"`{field}` {obstacle}.", field)
    return not obstacle
