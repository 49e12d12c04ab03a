"""Checks a request for routed experts against the server and the other options."""

from ....protocol.errors import RequestError
from ....protocol.settings import EngineConfig
from ..request import GenerationRequest

_FIELD = "return_routed_experts"


def routed_experts_start(
    request: GenerationRequest, settings: EngineConfig, prompt_len: int, max_tokens: int
) -> int | None:
    """The first position whose experts the reply returns, or None if it returns none."""
    if (asked := request.routed_experts) is None:
        return None
    are_kept = settings.enable_return_routed_experts
    obstacles = {
        "needs a server with --enable-return-routed-experts": not are_kept,
        "does not go with `use_beam_search`": request.use_beam_search,
        f"needs `{request.field_names.max_tokens}` of at least 1": not max_tokens,
    }
    if obstacle := next((name for name, present in obstacles.items() if present), None):
        if asked.required:
            raise RequestError(f"`{_FIELD}` {obstacle}.", _FIELD)
        return None
    if asked.start >= prompt_len:
        field = request.field_names.routed_experts_start
        raise RequestError(f"`{field}` must be below the prompt's length, {prompt_len}.", field)
    return asked.start
