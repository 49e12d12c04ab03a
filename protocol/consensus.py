"""One round of grammar admission: every member states what it knows, and all judge alike."""

import enum

import torch
import torch.distributed as dist

ROUND_SLOTS = 255  # grammars that one round can decide on


class Status(enum.IntEnum):
    """Ordered so that the verdict on a grammar is the highest status that any member gives it."""

    READY = 0
    PENDING = 1
    FAILED = 2  # a rank could not compile it
    EXPIRED = 3  # only the scheduler, which keeps the clock, says this


def agree(group: dist.ProcessGroupGloo, number: int, statuses: list[Status]) -> list[Status]:
    """The group is the ranks, then the scheduler. All must call this once for each round."""
    own = torch.zeros(1 + ROUND_SLOTS, dtype=torch.int64)
    own[: 1 + len(statuses)] = torch.tensor([number, *statuses])
    gathered = own.new_empty(group.size(), len(own))
    group.allgather([list(gathered)], [own]).wait()  # type: ignore[attr-defined]
    if (gathered[:, 0] != number).any():
        raise RuntimeError(f"admission is out of step: rounds {gathered[:, 0].tolist()} have met")
    return [Status(value) for value in gathered[:, 1 : 1 + len(statuses)].amax(0).tolist()]
