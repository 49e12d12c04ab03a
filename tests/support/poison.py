"""Plug-ins that bring a replica down."""

import os

from stretto.worker.observers.built_in import Entropy
from stretto.worker.sampling import TorchProvider


class Poison(Entropy):
    """Kills its worker, as a request that trips a native fault would."""

    name = "poison"

    def is_active(self, batch):
        os._exit(70)


class Dissenter(TorchProvider):
    """Once the file $DISSENT holds a worker's pid, that worker draws other tokens."""

    def draw(self, logits, batch, out):
        super().draw(logits, batch, out)
        with open(os.environ["DISSENT"]) as cue:
            if cue.read() == str(os.getpid()):
                out += 1
