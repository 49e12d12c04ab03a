"""A real rank of the admission consensus, whose compiles wait for a file or fail on cue."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from stretto.protocol.collectives import join_gloo
from stretto.worker.grammar import store

folder, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def compile_on_cue(grammar_source):
    cue = json.loads(grammar_source.text).get(str(rank))
    if cue == "fail":
        raise ValueError(cue)
    while cue and not Path(folder, cue).exists():
        time.sleep(0.001)
    return grammar_source.text


def agree_aloud(group, number, statuses, agree=store.agree):
    verdicts = agree(group, number, statuses)
    print(json.dumps([number, verdicts]), flush=True)
    return verdicts


store.agree = agree_aloud
group = join_gloo(SimpleNamespace(rendezvous=f"{folder}/replica"), "admission", rank, ranks + 1)
grammars = store.GrammarStore(compile_on_cue, group, f"ipc://{folder}/{rank}")
for line in sys.stdin:
    try:
        held = bool(grammars[int(line)])
    except KeyError:
        held = False
    print(json.dumps({"holds": held}), flush=True)
