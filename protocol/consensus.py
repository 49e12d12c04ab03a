"""One consensus round of grammar admission: an all-gather of every member's statuses."""

import enum

import torch
import torch.distributed as dist

ROUND_SLOTS = 255  # the most grammars that one round can decide on


class Status(enum.IntEnum):
    """Ordered so that the verdict on a grammar is the highest status that any member gives it."""

    READY = 0
    PENDING = 1
    FAILED = 2  # a rank could not compile it
    EXPIRED = 3  # only the scheduler reports this, once a rank counts as hung


def agree(group: dist.ProcessGroupGloo, number: int, statuses: list[Status]) -> list[Status]:
    """Run round `number`, and return each grammar's verdict, which is the same on all members.

    The group's members are the TP ranks, and then the scheduler. All must call this once a round.
    """
    own = torch.zeros(1 + ROUND_SLOTS, dtype=torch.int64)
    own[: 1 + len(statuses)] = torch.tensor([number, *statuses])
    gathered = own.new_empty(group.size(), len(own))
    group.allgather([list(gathered)], [own]).wait()  # type: ignore[attr-defined]
    if (gathered[:, 0] != number).any():
        raise RuntimeError(f"admission is out of step: rounds {gathered[:, 0].tolist()} have met")
    return [Status(value) for value in gathered[:, 1 : 1 + len(statuses)].amax(0).tolist()]
