"""Most GPUs but the datacentre's largest give a block only 99 KiB of shared memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "support/shared_memory.py"


@pytest.mark.parametrize("capability", ["8 6", "12 0"], ids=["a10", "rtx-5090"])
def test_the_largest_tiles_fit(capability, tmp_path):
    command, env = (
        [sys.executable, SCRIPT, *capability.split()],
        os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},  # empty binaries
    )
    needs = [line.split() for line in subprocess.check_output(command, env=env).splitlines()]
    assert len(needs) == 4
    assert [kernel for kernel, size in needs if int(size) > 99 << 10] == []
