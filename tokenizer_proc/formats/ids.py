"""The ids of tool calls."""

import hashlib

from . import TOOL_FORMATS


def call_id(nonce: str, choice: int, index: int, tool_format: str | None) -> str:
    """Return a call's id, from a `nonce` that no other reply has, and that survives resumption."""
    key = f"{nonce}/{choice}/{index}"
    if tool_format and TOOL_FORMATS[tool_format].short_ids:
        return short_call_id(key)
    return f"call_{_hex_digest(key)}"


def short_call_id(key: str) -> str:
    """Return an id of nine letters or digits, which Mistral's templates insist on."""
    return key if len(key) == 9 and key.isalnum() else _hex_digest(key)[:9]


def _hex_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:24]
