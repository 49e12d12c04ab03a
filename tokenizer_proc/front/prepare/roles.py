"""Which roles a chat template takes, found by rendering short conversations with it."""

import functools
from typing import Any

from ....protocol.errors import RequestError
from .templates import ChatTemplate

Json = dict[str, Any]

MAX_OWN_ROLES = 16
_COMMON_ROLES = {"system", "user", "assistant", "tool"}


class TemplateRoles:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._writes = functools.lru_cache(256)(self._writes_uncached)

    def check(self, messages: list[Json], field: str) -> None:
        """Refuse a role that the template doesn't know, since many drop such messages silently."""
        own_roles = {message["role"] for message in messages} - _COMMON_ROLES
        if len(own_roles) > MAX_OWN_ROLES:
            raise RequestError(f"`{field}` has more than {MAX_OWN_ROLES} unusual roles.", field)
        for role in sorted(own_roles):
            places = (role, "user"), ("user", role), ("user", "assistant", role)
            if not any(self._writes(*roles) for roles in places):
                raise RequestError(f"The chat template has no use for the role {role!r}.", field)

    def _writes_uncached(self, *roles: str) -> bool:
        """Return whether the prompt has the texts of messages with these roles, in their order."""
        messages = [{"role": role, "content": f"Probed text {i}"} for i, role in enumerate(roles)]
        try:
            prompt = self._template.render(messages, None, {"add_generation_prompt": True})
        except RequestError:
            return False
        places = [prompt.find(message["content"]) for message in messages]
        return places[0] >= 0 and places == sorted(places)
