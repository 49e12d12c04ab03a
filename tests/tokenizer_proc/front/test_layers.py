"""The front's layers import in one direction, so that its core depends on no API."""

import subprocess
import sys

import pytest

FRONT = "stretto.tokenizer_proc.front"
CORE = {"service", "offload", "read_journal", "response_store"}
CORE |= {"bodies", "engine", "images", "pipes", "prepare", "request"}


@pytest.mark.parametrize(
    ("module", "may_load"),
    [
        ("engine.client", {"engine"}),
        ("prepare.preparer", {"prepare", "request"}),
        ("service", CORE),
        ("transport.http_server", {"transport", *CORE}),
        ("transport.zmq_server", {"transport", *CORE}),
    ],
)
def test_a_layer_loads_only_those_below_it(module, may_load):
    program = f"import sys, {FRONT}.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert {name.split(".")[3] for name in loaded if name.startswith(FRONT + ".")} == may_load
