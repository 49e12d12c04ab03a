"""Decodes a JSON body, within limits on its nesting and on its number of values."""

import re
from typing import Any

import msgspec
import numpy as np

from ....protocol.errors import RequestError

MAX_NESTING = 128
# These two bound the memory that the decoded objects take.
MAX_CONTAINERS = 500_000
MAX_VALUES = 8_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING_STEP = np.zeros(256, np.int8)
_NESTING_STEP[list(b"[{")], _NESTING_STEP[list(b"]}")] = 1, -1


def decode(body: bytes) -> dict[str, Any]:
    _check_structure(body)
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        has_surrogate = re.search(rb"\\u[dD][89a-fA-F]", body)
        hint = " Does a string hold half of a surrogate pair?" if has_surrogate else ""
        raise RequestError(f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return fields


def _check_structure(body: bytes) -> None:
    """Check the limits on the raw bytes, before the decoder allocates anything."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING and len(body) <= MAX_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # drop what is inside strings
    if np.count_nonzero(marks == ord(",")) >= MAX_VALUES:
        raise RequestError(f"The body has more than {MAX_VALUES} JSON values.")
    steps = _NESTING_STEP[marks]
    steps = steps[steps != 0]
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The body has more than {MAX_CONTAINERS} JSON arrays and objects.")
    if steps.cumsum().max(initial=0) > MAX_NESTING:
        raise RequestError(f"The body's JSON is nested more than {MAX_NESTING} levels deep.")
