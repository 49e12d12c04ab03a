"""The front's layers import in one direction, so that its core depends on no API."""

import subprocess
import sys

import pytest

FRONT = "stretto.tokenizer_proc.front"


@pytest.mark.parametrize(
    ("module", "may_load"),
    [
        ("engine.client", {"engine"}),
        ("prepare.preparer", {"prepare", "request"}),
        ("service", {"service", "engine", "prepare", "request"}),
        ("transport.http_server", {"transport", "service", "engine", "prepare", "request"}),
        ("transport.zmq_server", {"transport", "service", "engine", "prepare", "request"}),
    ],
)
def test_a_layer_loads_only_those_below_it(module, may_load):
    program = f"import sys, {FRONT}.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert {name.split(".")[3] for name in loaded if name.startswith(FRONT + ".")} == may_load
