import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from sample_observers import Contrarian
from sampling_rig import ON_GPU, Rig, make_request

from stretto.protocol.errors import StartError
from stretto.protocol.options import FEATURES
from stretto.worker.sampling import register_backend, registry
from stretto.worker.sampling.flashinfer_provider import FlashInferProvider


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_auto_and_aliases():
    names = [("auto", False), ("auto", True), ("triton_full", True), ("flashinfer_full", True)]
    resolved = [registry.resolve(*name)[0] for name in names]
    assert resolved == ["torch", "triton", "triton", "flashinfer"]


def test_greedy_declares_that_it_does_not_sample():
    missing = FEATURES - Rig("greedy", rows=1).sampler.features
    assert missing == {"temperature", "top_k", "top_p", "min_p"}


def test_a_registered_provider_draws_under_its_name_and_its_path():
    register_backend("contrarian", Contrarian)
    assert registry.import_path("torch") is None
    for name in ("contrarian", registry.import_path("contrarian")):
        rig = Rig(name, rows=1)
        rig.add([make_request(0)])
        rig.draw([0], -np.eye(rig.token_count, dtype=np.float32)[[42]]).collect()
        assert (rig.tokens(0), rig.sampler.features) == ([5, 6, 42], frozenset())


def test_installed_providers_are_found_and_an_unknown_name_lists_them(tmp_path, monkeypatch):
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    points = "[stretto.sampling_backends]\nplug = sample_observers:Contrarian\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.resolve("plug", False) == ("plug", Contrarian)
    with pytest.raises(StartError, match=r"'fast'.*auto, flashinfer, greedy, plug, torch, triton"):
        registry.resolve("fast", False)


@pytest.mark.parametrize("path", ["no_such_module:Class", "sample_observers:Recorder"])
def test_a_path_that_is_no_provider_is_refused(path):
    with pytest.raises(StartError, match=path):
        registry.resolve(path, False)


def test_what_cannot_be_registered_or_handed_to_a_worker():
    class Local(Contrarian):
        pass

    with pytest.raises(ValueError, match="built in"):
        register_backend("triton", Contrarian)
    with pytest.raises(TypeError, match="not a subclass"):
        register_backend("plain", object)
    register_backend("local", Local)
    with pytest.raises(StartError, match="top level of a module"):
        registry.import_path("local")


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
def test_gpu_providers_refuse_a_cpu(backend, monkeypatch):
    registry.resolve(backend, False)  # defines the kernels while the interpreter is still on
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartError, match="needs an NVIDIA GPU"):
        Rig(backend)


@pytest.mark.parametrize(
    ("module", "cause"),
    [(None, "needs flashinfer-python:"), (SimpleNamespace(__version__="0.6.3"), "not 0.6.3")],
)
def test_flashinfer_must_be_there_and_new_enough(module, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr("torch.zeros_like", lambda tensor: None)
    with pytest.raises(StartError, match=cause):
        FlashInferProvider(SimpleNamespace(needs=SimpleNamespace(is_cuda=True), scale=None))


def test_importing_the_sampler_imports_no_gpu_library():
    code = (
        "import sys, stretto.worker.sampling.sampler;"
        "print({'triton', 'flashinfer'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert result.stdout.strip() == b"set()"
