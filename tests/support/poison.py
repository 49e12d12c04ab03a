"""An observer that kills its worker, as a request that trips a native fault would."""

import os

from stretto.worker.observers.built_in import Entropy


class Poison(Entropy):
    name = "poison"

    def is_active(self, batch):
        os._exit(70)
