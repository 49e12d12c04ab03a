import os

import pytest
import torch
from tiny_models import smollm2_folder, write_tiny_model

# For the servers that tests start: on a busy machine, threads that spin are slower than one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random two-layer Llama with SmolLM2's tokenizer, template and context."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """One server with default settings for all tests: an SDK client. The model is "tiny"."""
    from stretto.deploy import launch

    with launch(str(tiny_model), served_model_name="tiny", device="cpu", max_num_seqs=8) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_url(tiny_server):
    return tiny_server.server_info()["url"]


@pytest.fixture(scope="session")
def smollm2_server():
    """Slow: only for what needs a trained model. The model is "smollm2"."""
    from stretto.deploy import launch

    with launch(str(smollm2_folder()), served_model_name="smollm2", device="cpu") as client:
        yield client


@pytest.fixture(scope="session")
def smollm2_url(smollm2_server):
    return smollm2_server.server_info()["url"]
