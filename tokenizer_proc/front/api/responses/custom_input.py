"""Takes a custom tool's input out of its function's arguments, while they stream."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')


class InputDecoder:
    """A grammar makes the arguments `{"input": "..."}`, so only that shape is read."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = self._closed = False
        self._high_surrogate = ""  # it waits for the escape of its pair

    def feed(self, arguments: str) -> str:
        """Return the characters of the input that this piece of the arguments completes."""
        if self._closed:
            return ""
        text = self._unread = self._unread + arguments
        if not self._opened:
            if not (opening := _OPENING.match(text)):
                return ""
            self._opened, text = True, text[opening.end() :]
        end = match.end() if (match := _WHOLE_CHARACTERS.match(text)) else 0
        self._unread = text[end:]
        self._closed = self._unread.startswith('"')
        decoded = self._high_surrogate + str(json.loads(f'"{text[:end]}"', strict=False))
        self._high_surrogate = ""
        if "\ud800" <= decoded[-1:] <= "\udbff" and not self._closed:
            decoded, self._high_surrogate = decoded[:-1], decoded[-1]
        return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
