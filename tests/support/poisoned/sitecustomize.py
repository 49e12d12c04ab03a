"""On PYTHONPATH, this makes a server's process exit over a request whose `cache_salt` names it."""

import os
import sys


def exit_if(owner, name, is_poison):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: os._exit(70) if is_poison(*args) else original(*args))


if sys.orig_argv[-1] == "scheduler":  # as it arrives, before it has a row
    from stretto.scheduler.request import WaitingQueue

    exit_if(WaitingQueue, "push", lambda _, request: request.sequence.cache_salt == "scheduler")
elif sys.orig_argv[-1] == "detokenizer":
    from stretto.tokenizer_proc.detokenizer.batch import BatchDetokenizer

    exit_if(
        BatchDetokenizer,
        "add",
        lambda _, step: any(each.sequence.cache_salt == "detokenizer" for each in step.openings),
    )
elif sys.orig_argv[-1] in ("front", "stretto.tokenizer_proc.front.helper"):
    from stretto.tokenizer_proc.front.transport import validation

    exit_if(validation, "read", lambda raw, *_: b'"front"' in raw.data)
