"""The one rule for requests that crash or hang a process, whichever it is and at whatever stage.

Every crash counts against all the requests that the process held. After two with no progress
between them, a request is a suspect. Suspects are tried on a replica that does nothing else: first
one, and then twice as many each time that all goes well. A request fails once it has crashed twice
on its own.
"""

from dataclasses import dataclass, field

from ....protocol.control import Peer
from .generation import Choice, Generation

CRASHES_BEFORE_TRIAL = 2
CRASHES_ALONE = 2  # one could be a coincidence
PROGRESS_TOKENS = 64  # a token or two would not do: each resumption's prefill gives one


@dataclass
class _CrashRecord:
    """A request's crashes since it last made progress, and where it stood at the latest."""

    crashes: int = 0
    crashes_alone: int = 0
    was_running: bool = False
    unfinished: int = 0
    lengths: list[int] = field(default_factory=list)


@dataclass
class Trial:
    scheduler: Peer
    generations: set[Generation]


class Suspects:
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self._records: dict[Generation, _CrashRecord] = {}
        self._group_size = 1

    def note_crash(self, lost: list[Choice], ends_trial: bool) -> Generation | None:
        """A process died that held these choices. Returns the request that must fail, if any."""
        alone = None
        if ends_trial and (trial := self.trial):
            self.trial, self._group_size = None, 1
            # That replica's other sequences were set aside.
            lost = [
                c
                for c in lost
                if c.scheduler != trial.scheduler or c.generation in trial.generations
            ]
            if len(trial.generations) == 1 and {c.generation for c in lost} == trial.generations:
                (alone,) = trial.generations
        running = {choice.generation for choice in lost if choice.scheduled}
        for generation in {choice.generation for choice in lost}:
            before = _CrashRecord() if self._is_cleared(generation) else self._records[generation]
            self._records[generation] = _CrashRecord(
                before.crashes + 1,
                before.crashes_alone + (generation is alone and before.crashes > 0),
                generation in running,
                generation.running,
                [len(choice.token_ids) for choice in generation.choices],
            )
        return alone if alone and self._records[alone].crashes_alone >= CRASHES_ALONE else None

    def ranked(self) -> list[Generation]:
        """The suspects, the likeliest first: a request that has just started to run."""
        suspects = [
            (record.crashes, record.was_running, generation.started_at, generation)
            for generation, record in list(self._records.items())
            if record.crashes >= CRASHES_BEFORE_TRIAL and not self._is_cleared(generation)
        ]
        return [each[3] for each in sorted(suspects, key=lambda each: each[:3], reverse=True)]

    def begin_trial(self, scheduler: Peer, ranked: list[Generation]) -> Trial:
        self.trial = Trial(scheduler, set(ranked[: self._group_size]))
        return self.trial

    def trial_goes_on(self) -> bool:
        if self.trial and all(map(self._is_cleared, self.trial.generations)):
            self.trial, self._group_size = None, 2 * self._group_size
        return self.trial is not None

    def forget(self, generation: Generation) -> None:
        self._records.pop(generation, None)

    def end_trials(self) -> None:
        self._group_size = 1

    def _is_cleared(self, generation: Generation) -> bool:
        """Whether a choice has finished or made progress since the last crash."""
        if (record := self._records.get(generation)) is None:
            return True
        gains = (
            len(choice.token_ids) - length
            for choice, length in zip(generation.choices, record.lengths, strict=True)
        )
        ended = generation.failure is not None or generation.running < record.unfinished
        if cleared := ended or any(gain >= PROGRESS_TOKENS for gain in gains):
            self.forget(generation)
        return cleared
