"""Renders a conversation that has images, with a mark where each of them goes."""

import functools
from typing import Any

from ....protocol.errors import RequestError
from .templates import IMAGE_MARK, ChatTemplate

Json = dict[str, Any]


class ImageTemplate(ChatTemplate):
    """The model's template, changed to write `IMAGE_MARK` in place of its placeholder.

    So a placeholder that is in a user's text, such as "<image>", stands for no image.
    """

    def __init__(self, folder: str, override: str | None, placeholder: str, inline: str) -> None:
        """`inline` is what stands for an image where the template itself would write none."""
        self._placeholder, self._inline = placeholder, inline
        self._writes_images = functools.lru_cache(64)(self._probe)
        super().__init__(folder, override)
        for name, token in self.special_tokens.items():
            self.special_tokens[name] = IMAGE_MARK if token == placeholder else token

    def _rewritten(self, source: str) -> str:
        return source.replace(self._placeholder, IMAGE_MARK)

    def _shaped(self, message: Json) -> Json:
        content = message["content"]
        if not (isinstance(content, str) and IMAGE_MARK in content):
            return super()._shaped(message)
        if not self._writes_images(message["role"]):
            return super()._shaped(message | {"content": content.replace(IMAGE_MARK, self._inline)})
        parts: list[Json] = []
        for text in content.split(IMAGE_MARK):
            parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
        return message | {"content": parts[:-1]}

    def _probe(self, role: str) -> bool:
        """Whether the template writes an image of this role. Many do so only for the user."""
        probed = {"role": role, "content": [{"type": "image"}, {"type": "text", "text": "Probe"}]}
        question = {"role": "user", "content": "Question"}
        openings: dict[str, list[Json]] = {"user": [probed], "system": [probed, question]}
        messages = openings.get(role)
        if messages is None:
            call = {
                "id": "probed123",
                "type": "function",
                "function": {"name": "f", "arguments": {}},
            }
            calling = {"role": "assistant", "content": "", "tool_calls": [call]}
            messages = [question, calling, probed | {"tool_call_id": call["id"]}]
        try:
            return self.render(messages, None, {}).count(IMAGE_MARK) == 1
        except RequestError:
            return False
