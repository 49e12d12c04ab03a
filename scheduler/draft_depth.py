"""Chooses how deep a model drafts, from the acceptance and the step times that it has seen."""

import numpy as np

_FIRST_DEPTH = 3
_TRIAL_STEPS = 3  # that time a depth next to the best one
_TRIAL_EVERY = 48  # steps
_CHOOSE_EVERY = 6
_DECAY = 0.97  # of the acceptance counts, at each choice
_PRIOR_DRAFTS = 4  # a depth with few counts is taken to do as well as the one before it


class DepthChooser:
    """Climbs to the depth with the most tokens a second, for one range of batch sizes."""

    def __init__(self, max_depth: int) -> None:
        self._best, self._steps = _FIRST_DEPTH, 0
        # By depth:
        self._seconds = [0.0] * (max_depth + 1)
        self._times_timed = [0] * (max_depth + 1)
        self._judged, self._accepted = np.zeros((2, max_depth + 1))
        self._depths = np.arange(max_depth + 1)[:, None]

    def choose(self, most: int) -> int:
        best = min(self._best, most)
        shallower, deeper = max(best - 1, 1), min(best + 1, most)
        for depth in (best, shallower, deeper):
            if self._times_timed[depth] < _TRIAL_STEPS:
                return depth
        trial, step = divmod(self._steps, _TRIAL_EVERY)
        return best if step >= _TRIAL_STEPS else (shallower, deeper)[trial % 2]

    def learn(self, depth: int, counts: np.ndarray, drafted: np.ndarray, seconds: float) -> None:
        """`counts` and `drafted` are as in a `StepReport`."""
        self._judged += (np.minimum(counts, drafted) >= self._depths).sum(1)
        self._accepted += (counts > self._depths).sum(1)
        # A busy host only ever adds time, so a slow step counts for less than a quick one.
        known = self._seconds[depth] or seconds
        self._seconds[depth] = known + (min(seconds, 2 * known) - known) / (
            4 if seconds > known else 2
        )
        self._times_timed[depth] += 1
        self._steps += 1
        if self._steps % _CHOOSE_EVERY == 0:
            self._best = self._fastest()
            self._judged *= _DECAY
            self._accepted *= _DECAY

    def _fastest(self) -> int:
        rate, reached, tokens, speeds = 0.5, 1.0, 1.0, {}
        for depth, seconds in enumerate(self._seconds[1:], 1):
            judged, accepted = self._judged[depth], self._accepted[depth]
            rate = (accepted + _PRIOR_DRAFTS * rate) / (judged + _PRIOR_DRAFTS)
            tokens += (reached := reached * rate)
            if seconds:
                speeds[depth] = tokens / seconds
        return max(speeds, key=speeds.__getitem__, default=self._best)
