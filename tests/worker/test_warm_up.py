"""The steps of a GPU's warm-up, run on the CPU."""

import torch
from local_engine import LocalEngine

from stretto.worker import model_runner


def test_it_runs_each_kind_of_chunk_and_waits_for_each_step(tiny_model, monkeypatch):
    """A kernel that it missed would compile inside a request, and a step's plan may be in use."""
    runner, calls = LocalEngine(tiny_model).runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda *step: calls.append(step[1]) or run(*step))
    monkeypatch.setattr(model_runner.Event, "wait", lambda _: calls.append("wait"))
    with torch.inference_mode():
        runner.warm_up(64)
    steps = calls[::2]
    assert calls[1::2] == ["wait"] * len(steps)
    assert {tuple(chunk.start > 0 for chunk in chunks) for chunks in steps} == {
        (),
        (False,),
        (True,),
    }
