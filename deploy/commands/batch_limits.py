"""For `stretto batch`: whether a reply was cut off, and its request with a larger limit."""

import math

import msgspec


class _FinishedChoice(msgspec.Struct):
    finish_reason: str | None = None


class _IncompleteDetails(msgspec.Struct):
    reason: str | None = None


class _OutputUsage(msgspec.Struct):
    completion_tokens: int = 0
    output_tokens: int = 0  # the Responses API's name


class _FinishedReply(msgspec.Struct):
    choices: list[_FinishedChoice] = []
    incomplete_details: _IncompleteDetails | None = None
    usage: _OutputUsage | None = None


def cut_off_at(reply: msgspec.Raw) -> int:
    """Return the mean tokens of a reply's choices if any of them was cut off, and otherwise 0.

    So a request that only scores its prompt, with `max_tokens` 0, doesn't count as cut off.
    """
    try:
        body = msgspec.json.decode(reply, type=_FinishedReply)
    except msgspec.ValidationError:  # another server's reply may have any shape
        return 0
    reasons = [choice.finish_reason for choice in body.choices]
    if body.incomplete_details:
        reasons.append(body.incomplete_details.reason)
    if not body.usage or not {"length", "max_output_tokens"}.intersection(reasons):
        return 0
    return math.ceil((body.usage.completion_tokens or body.usage.output_tokens) / len(reasons))


def with_max_tokens(url: str, body: msgspec.Raw, max_tokens: int) -> msgspec.Raw | None:
    """Return the body with this limit, or None if its own is at least as large."""
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])  # the rest stays as written
    null = msgspec.Raw(b"null")
    name = "max_output_tokens" if url == "/v1/responses" else "max_completion_tokens"
    if name == "max_completion_tokens" and fields.get(name, null) == null:
        name = "max_tokens"
    own = msgspec.json.decode(fields.get(name, null))
    if isinstance(own, int) and own >= max_tokens:
        return None
    return msgspec.Raw(msgspec.json.encode({**fields, name: max_tokens}))
