"""The checks of a GPU start, on a made-up host: a driver library built here, and empty tools."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from stretto.deploy import cli, serving
from stretto.deploy.launchers import local
from stretto.deploy.preflight import check_host
from stretto.protocol.control import ProcessConfig
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings
from stretto.worker import requirements

# The signatures and attribute numbers are those of cuda.h. $GPUS has two digits for each GPU.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int cuDriverGetVersion(int *version) { *version = atoi(getenv("VERSION")); return 0; }
int cuInit(unsigned flags) { return *getenv("GPUS") ? atoi(getenv("ERROR")) : 100; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("GPUS")) / 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Card %d", device);
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 97 ? 232448 : getenv("GPUS")[2 * device + attribute - 75] - '0';
    return 0;
}
"""


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


class Host:
    """To begin with, it has an H100 and all else that a start needs."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.set = folder, monkeypatch.setenv
        for name in ("CC", "CXX", "CUDA_PATH", "FLASHINFER_NVCC", "CPATH", "C_INCLUDE_PATH"):
            monkeypatch.delenv(name, raising=False)
        places = {"PATH": "bin", "CUDA_HOME": "cuda", "TRITON_CACHE_DIR": "cache"}
        for name, place in (places | {"FLASHINFER_WORKSPACE_BASE": "home"}).items():
            self.set(name, str(folder / place))
        for name, value in {"VERSION": "13000", "GPUS": "90", "ERROR": "0"}.items():
            self.set(name, value)
        for tool in ("bin/gcc", "bin/c++", "scripts/ninja", "cuda/bin/nvcc", "include/Python.h"):
            self.write(tool, "#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'")
        monkeypatch.setattr("sysconfig.get_path", lambda name, *_: str(folder / name))
        for package in ("torch", "flashinfer", "triton"):
            self.write(f"site/{package}/__init__.py")
            monkeypatch.delitem(sys.modules, package, raising=False)
        self.install_torch("13.0")
        self.install_flashinfer("0.6.18.post1")
        monkeypatch.syspath_prepend(folder / "site")

    def write(self, name, text=""):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def remove(self, *names):
        for name in names:
            (self.folder / name).unlink()

    def install_torch(self, cuda):
        self.write("site/torch/version.py", f"__version__ = '2.13.0'\ncuda = {cuda!r}")

    def install_flashinfer(self, version):
        metadata = f"Name: flashinfer-python\nVersion: {version}\n"
        self.write("site/flashinfer_python-0.dist-info/METADATA", metadata)


@pytest.fixture
def host(tmp_path, monkeypatch, driver_library):
    monkeypatch.setattr(requirements, "_DRIVER_LIBRARY", driver_library)
    return Host(tmp_path, monkeypatch)


def check(workers=1, **settings):
    return check_host(Settings(**settings), workers)


def check_flashinfer():
    """As the worker does, if its model uses FlashInfer."""
    requirements.require(requirements.flashinfer_checks())


@pytest.mark.parametrize(
    ("driver", "torch"), [("13000", "13.0"), ("12020", "12.8"), ("13010", "12.6")]
)
def test_a_complete_host_passes_in_silence(host, caplog, driver, torch):
    host.set("VERSION", driver)
    host.install_torch(torch)
    assert check() is None and check(device="cuda") is None and not caplog.text
    check_flashinfer()


def test_a_host_without_a_gpu_gets_no_warning_unless_it_asks_for_one(host, caplog, monkeypatch):
    host.set("GPUS", "")
    assert check() is None
    with pytest.raises(StartError, match="shows no GPU"):
        check(device="cuda")
    monkeypatch.setattr(requirements, "_DRIVER_LIBRARY", "libabsent.so.1")
    assert check() is None and not caplog.text
    with pytest.raises(StartError, match="Install NVIDIA driver 580 or newer"):
        check(device="cuda")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda host: host.set("VERSION", "12080"),
            "CUDA 12.8. This torch needs NVIDIA driver 580",
        ),
        (lambda host: host.set("ERROR", "803"), "CUDA error 803"),
        (lambda host: host.install_torch(None), "for CPUs only. Install a build for CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_never_passed_over_quietly(host, caplog, spoil, cause):
    spoil(host)
    assert check(device="cpu") is None and not caplog.text
    warning = check()
    assert "SERVING ON THE CPU" in warning and cause in warning and warning in caplog.text
    with pytest.raises(StartError, match=cause):
        check(device="cuda")


def test_a_gpu_before_ampere_is_refused_before_the_model_is_read(host, monkeypatch):
    host.set("GPUS", "8075")
    assert check(workers=1) is None
    monkeypatch.delattr(serving, "read_checkpoint")
    monkeypatch.setattr(serving, "configure", lambda settings: None)
    with pytest.raises(StartError, match=r"GPU 1: Card 1, .* capability 7\.5\. Stretto needs 8\.0"):
        serving.serve(Settings(port=0, data_parallel_size=2), print)


def test_triton_needs_a_compiler_and_headers_until_its_cache_is_filled(host, caplog):
    host.remove("bin/gcc", "include/Python.h")
    with pytest.raises(StartError, match=r"Install gcc.*python3-dev"):
        check(deterministic=True)
    host.write("cache/ABC/cuda_utils.cpython-311-x86_64-linux-gnu.so")
    assert check() is None and "Install gcc" in caplog.text


def test_flashinfer_needs_its_tools_unless_it_is_prebuilt_or_unused(host, caplog):
    host.remove("cuda/bin/nvcc", "scripts/ninja")
    assert check(deterministic=True) is None and not caplog.text
    assert check() is None and "nvcc: not found" in caplog.text
    with pytest.raises(StartError, match=r"pip install ninja.*Install the CUDA toolkit"):
        check_flashinfer()
    host.write("site/flashinfer/data/aot/sampling/sampling.so")
    caplog.clear()
    assert check() is None and not caplog.text
    check_flashinfer()


def test_flashinfers_versions_are_those_that_pip_is_asked_for(host, caplog):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = Requirement(project["optional-dependencies"]["cuda"][0]).specifier
    for version in ("0.6.6", "0.6.7", "0.6.7.post3", "0.6.18.post1", "0.7.0", "0.7.8"):
        host.install_flashinfer(version)
        package = requirements.flashinfer_checks()[0]
        assert (package.found, package.problem is None) == (version, version in allowed)
    check_flashinfer()  # a newer one may well work
    host.install_flashinfer("0.6.6")
    with pytest.raises(StartError, match="too old"):
        check_flashinfer()


def test_little_shared_memory_is_a_warning_and_only_with_several_ranks(host, caplog, monkeypatch):
    monkeypatch.setattr(requirements, "MIN_SHM_BYTES", 1 << 60)
    assert check() is None and not caplog.text
    assert check(tensor_parallel_size=2) is None and "--shm-size" in caplog.text


def test_a_worker_finds_the_ninja_of_a_venv_that_is_not_activated(host):
    worker = ProcessConfig(
        role="worker", replica=0, rank=0, settings=Settings(), model=None, supervisor="", folder=""
    )
    assert not shutil.which("ninja")
    subprocess.run(["ninja"], env=local._environment(worker), check=True, capture_output=True)


def test_doctor_prints_every_check_and_fails_if_a_start_would(host, capsys):
    assert cli.execute(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "Card 0, with 227 KiB" in said and "release 13.0" in said and "0.6.18.post1" in said
    host.remove("cuda/bin/nvcc")
    assert cli.execute(["doctor"]) == 1
    assert "FAIL nvcc" in capsys.readouterr().out
