"""Which roles a chat template takes, found by rendering short conversations with it."""

import functools
from typing import Any

from ....protocol.errors import RequestError
from .templates import ChatTemplate

Json = dict[str, Any]

MAX_OWN_ROLES = 16
_COMMON_ROLES = {"system", "user", "assistant", "tool"}
_CALLER = "assistant with a call"  # stands in a probe's list of roles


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

    def adapted(self, messages: list[Json]) -> list[Json]:
        """Recast and merge the messages that this template would refuse or drop.

        Agents send system messages in mid-conversation. Those become the user's, in their place:
        moving them to the start would change the cached prefix.
        """
        runs: list[list[Json]] = []
        for message in messages:
            role, before = message["role"], runs[-1][0]["role"] if runs else None
            if role == "system" and not self._takes_system(len(runs), before):
                role = "user"
            if before and self._must_merge(before, role):
                runs[-1].append(message)
            else:
                runs.append([message | {"role": role}])
        return [run[0] | {"content": "\n\n".join(m["content"] for m in run)} for run in runs]

    def _takes_system(self, index: int, before: str | None) -> bool:
        if index == 0 or (index == 1 and before == "system"):
            return self._writes("system", "user")
        turn = ("system", "user", "assistant")  # a template that counts turns may take only one
        return self._writes(*turn, "user", "system") and self._writes(*turn, "system", "user")

    def _must_merge(self, before: str, role: str) -> bool:
        match before, role:
            case "system", "system":
                return not self._writes("system", "system", "user")
            case "user", "user":
                return not self._writes("user", "user")
            case "tool", "user":
                called = ("user", _CALLER, "tool")
                return self._writes(*called) and not self._writes(*called, "user")
        return False

    def _writes_uncached(self, *roles: str) -> bool:
        """Return whether the prompt has the texts of messages with these roles, in their order."""
        messages = [_probe_message(role, f"Probed text {i}") for i, role in enumerate(roles)]
        try:
            prompt = self._template.render(messages, None, {"add_generation_prompt": True})
        except RequestError:
            return False
        places = [prompt.find(message["content"]) for message in messages if message["content"]]
        return places[0] >= 0 and places == sorted(places)


def _probe_message(role: str, text: str) -> Json:
    call = {"id": "probed123", "type": "function", "function": {"name": "f", "arguments": {}}}
    if role == _CALLER:
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": role, "content": text} | (
        {"tool_call_id": call["id"]} if role == "tool" else {}
    )
