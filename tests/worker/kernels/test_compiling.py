"""A dry run, which replaces a method of Triton's. It compiles for a GPU that isn't here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = """
import threading, pytest, torch, triton
from shared_memory import empty, pretend

run, threads = triton.JITFunction.run, []
with pretend(9, 0):
    from stretto.worker.kernels.activation import soft_cap
    from stretto.worker.kernels.compiling import dry_run
triton.JITFunction.run = run
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
with dry_run():
    for cap in 10.0, 10.0, 20.0:
        soft_cap(empty(2, 64, dtype=torch.float16 if cap == 10 else torch.bfloat16), cap)
assert len(threads) == 2 and threading.main_thread() not in threads
with pytest.raises(AttributeError, match="launcher_cls"):  # now it is launched
    soft_cap(empty(2, 64), 20.0)
"""


def test_it_compiles_each_kernel_once_in_a_thread_and_launches_none(tmp_path):
    support, env = Path(__file__).parents[2] / "support", os.environ | {"TRITON_INTERPRET": "0"}
    env["TRITON_CACHE_DIR"] = str(tmp_path)  # since the binaries are empty
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=support, env=env, check=True)
