"""On PYTHONPATH, this makes every fifth batch of masks in a server's worker come late."""

import itertools
import sys
import time

if sys.orig_argv[-1] == "worker":
    from stretto.worker.grammar.fillers import MASK_TIMEOUT, BatchedMaskFiller

    calls, fill = itertools.count(1), BatchedMaskFiller._fill

    def sometimes_slowly(*arguments):
        time.sleep(4 * MASK_TIMEOUT * (next(calls) % 5 == 0))
        return fill(*arguments)

    BatchedMaskFiller._fill = sometimes_slowly
