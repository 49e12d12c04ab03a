"""Checks `thinking_token_budget`, and tells the workers how to keep it."""

from ....protocol.errors import RequestError
from ....protocol.settings import Settings
from ..request import Conversation, GenerationRequest


def check_thinking_budget(request: GenerationRequest, settings: Settings) -> None:
    conflicts = {
        "a prompt: it needs `messages`": not isinstance(request.input, Conversation),
        "--grammar-backend none": settings.grammar_backend == "none",
        "`use_beam_search`": request.use_beam_search,
        "`allowed_token_ids`": request.sampling.allowed_token_ids,
    }
    for conflict, found in conflicts.items():
        if found:
            field = request.field_names.thinking_token_budget
            raise RequestError(f"`{field}` does not go with {conflict}.", field)
