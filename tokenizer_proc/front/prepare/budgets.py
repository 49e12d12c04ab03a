"""Checks `thinking_token_budget` and `complete_within_budget` against the rest of a request."""

from ....protocol.errors import RequestError
from ....protocol.settings import Settings
from ..request import Conversation, GenerationRequest

COMPLETE = "complete_within_budget"


def check_thinking_budget(request: GenerationRequest, settings: Settings) -> None:
    conflict = _conflict(request, settings)
    if not isinstance(request.input, Conversation):
        conflict = "a prompt: it needs `messages`"
    if conflict:
        field = request.field_names.thinking_token_budget
        raise RequestError(f"`{field}` does not go with {conflict}.", field)


def wants_completion(request: GenerationRequest, settings: Settings) -> bool:
    """The server's default is for the schemas and tools of requests that have no conflict."""
    options = request.sampling
    if not (options.complete_within_budget or settings.complete_within_budget):
        return False
    conflict = "`bad_words`" if options.bad_words else _conflict(request, settings)
    if options.complete_within_budget is None:
        covered = request.constraint is None or request.constraint.kind == "json_schema"
        return covered and not conflict and options.max_tokens != 0
    if options.complete_within_budget and conflict:
        raise RequestError(f"`{COMPLETE}` does not go with {conflict}.", COMPLETE)
    return options.complete_within_budget


def _conflict(request: GenerationRequest, settings: Settings) -> str | None:
    """What could keep a mask from forcing the tokens that a budget needs."""
    conflicts = {
        "--grammar-backend none": settings.grammar_backend == "none",
        "`use_beam_search`": request.use_beam_search,
        "`allowed_token_ids`": request.sampling.allowed_token_ids,
    }
    return next((name for name, found in conflicts.items() if found), None)
