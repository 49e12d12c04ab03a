"""--deterministic is refused wherever it could not be kept."""

import pytest

from stretto.deploy import StartError, launch
from stretto.protocol.settings import Settings
from stretto.worker import startup

HOPPER, A100 = 227 << 10, 163 << 10  # bytes of shared memory that a block may ask for


def check_on_a_gpu(monkeypatch, shared_memory, **settings):
    monkeypatch.setattr(startup, "_shared_memory", lambda: shared_memory)
    startup._check_determinism(Settings(model="m", deterministic=True, **settings), on_gpu=True)


def test_a_server_on_a_cpu_refuses(tiny_model):
    with pytest.raises(StartError, match="--deterministic can't be kept with a CPU"):
        launch(str(tiny_model), device="cpu", deterministic=True).__enter__()


def test_an_older_gpu_refuses(monkeypatch):
    check_on_a_gpu(monkeypatch, HOPPER)
    with pytest.raises(StartError, match="less shared memory"):
        check_on_a_gpu(monkeypatch, A100)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"sampling_backend": "flashinfer"}, "sampling backend"),
        ({"speculative_algorithm": "draft", "speculative_acceptance": "rejection"}, "rejection"),
    ],
)
def test_settings_that_depend_on_the_batch_refuse(monkeypatch, settings, cause):
    with pytest.raises(StartError, match=cause):
        check_on_a_gpu(monkeypatch, HOPPER, **settings)
