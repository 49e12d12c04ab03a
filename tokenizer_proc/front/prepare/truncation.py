"""Drops a conversation's oldest messages until its prompt fits."""

import bisect
import itertools
from collections.abc import Callable

from msgspec.structs import replace

from ..request import Conversation


def truncated(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Return the longest ending that fits, or else the shortest.

    Whole turns go first, and then the last turn's oldest calls, each with its results. The leading
    instructions and the last user message always stay.
    """
    if fits(conversation):
        return conversation
    messages, roles = conversation.messages, [message.role for message in conversation.messages]
    lead = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
    users = [i for i, role in enumerate(roles) if role == "user"]
    last_user = users[-1] if users else lead
    steps = [i for i in range(last_user + 2, len(roles)) if roles[i] == "assistant"]

    def starting_at(cut: int) -> Conversation:
        question = [messages[last_user]] if users and cut > last_user else []
        return replace(conversation, messages=[*messages[:lead], *question, *messages[cut:]])

    if not (cuts := users + steps):
        return conversation
    found = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(starting_at(cut)))
    return starting_at(cuts[found])
