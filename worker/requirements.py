"""What a worker needs from its host to run on a GPU. These checks don't import torch.

They look for each thing where Triton and FlashInfer do, so that they refuse no host that works.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from ..protocol.errors import StartError

MIN_CAPABILITY = (8, 0)  # Ampere: the kernels use bfloat16 and asynchronous copies
# Before the first, `plan()` raises with our arguments. The second is the first that wasn't checked.
FLASHINFER_VERSIONS = ("0.6.7.post3", "0.7")
MIN_SHM_BYTES = 1 << 30
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_DRIVER_LIBRARY = "libcuda.so.1"
_TORCH_URL = "https://pytorch.org/get-started/locally/"
_TOOLKIT_URL = "https://developer.nvidia.com/cuda-downloads"
_UNKNOWN = "of an unknown version"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_MAJOR, _MINOR, _SHARED_MEMORY = 75, 76, 97  # values of CUdevice_attribute


class Check(NamedTuple):
    name: str
    found: str
    problem: str | None = None  # what is wrong, and how to mend it
    fatal: bool = True  # if not, the start may work in spite of the problem

    def __str__(self) -> str:
        return f"{self.name}: {self.found}. {self.problem}"


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_memory: int  # bytes that one block may use


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it supports
    gpus: list[Gpu]  # those that CUDA_VISIBLE_DEVICES leaves
    error: int = 0  # of `cuInit`, unless that only found no GPU


def require(checks: Iterable[Check]) -> None:
    if fatal := [str(check) for check in checks if check.problem and check.fatal]:
        raise StartError(f"can't start on a GPU. {' '.join(fatal)} Or pass --device cpu.")


def tool_path() -> str:
    """PATH for workers. pip puts ninja beside `stretto`, in a venv that may not be activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def find_driver() -> Driver | None:
    """Ask the driver's library. That creates no CUDA context, and so takes no GPU memory."""
    try:
        library = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        library[function](ctypes.byref(value), *arguments)
        return value.value

    version, error = ask("cuDriverGetVersion"), library.cuInit(0)
    gpus, name = [], ctypes.create_string_buffer(256)
    for index in range(0 if error else ask("cuDeviceGetCount")):
        device = ask("cuDeviceGet", index)
        library.cuDeviceGetName(name, len(name), device)
        major, minor, shared_memory = (
            ask("cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR, _SHARED_MEMORY)
        )
        gpus.append(Gpu(name.value.decode(errors="replace"), (major, minor), shared_memory))
    return Driver((version // 1000, version % 1000 // 10), gpus, error * (error != _NO_DEVICE))


def driver_checks(driver: Driver | None) -> list[Check]:
    """Whether torch can use the GPUs at all."""
    build = runpy.run_path(str(package_folder("torch") / "version.py"))
    needed = int(build["cuda"].partition(".")[0]) if build["cuda"] else 0
    torch = Check(
        "torch",
        f"{build['__version__']}, for {'CUDA ' + build['cuda'] if needed else 'CPUs only'}",
        None if needed else f"Install a build for CUDA: {_TORCH_URL}.",
    )
    first = _FIRST_DRIVERS.get(needed)
    wanted = f"NVIDIA driver {first} or newer" if first else "a current NVIDIA driver"
    if driver is None:
        advice = f"Install {wanted}. A container needs --gpus all."
        return [torch, Check("Driver", f"no {_DRIVER_LIBRARY}", advice)]
    problem = None
    if driver.cuda[0] < needed:  # within a major version, any driver will do
        problem = f"This torch needs {wanted}. Upgrade the driver, or install a torch that was "
        problem += f"built for CUDA {driver.cuda[0]}: {_TORCH_URL}."
    elif driver.error:
        problem = f"It fails to start, with CUDA error {driver.error}. See what nvidia-smi says."
    elif not driver.gpus:
        problem = "It shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    found = f"{_driver_release()}for CUDA {driver.cuda[0]}.{driver.cuda[1]}"
    return [torch, Check("Driver", found, problem)]


def gpu_checks(gpus: list[Gpu]) -> list[Check]:
    advice = "Stretto needs {}.{} or more, as in an A10, A100, L4 or H100.".format(*MIN_CAPABILITY)
    return [
        Check(
            f"GPU {index}",
            f"{gpu.name}, with {gpu.shared_memory >> 10} KiB of shared memory a block and "
            "compute capability {}.{}".format(*gpu.capability),
            advice if gpu.capability < MIN_CAPABILITY else None,
        )
        for index, gpu in enumerate(gpus)
    ]


def triton_checks() -> list[Check]:
    """Triton compiles a C extension at its first launch, and then keeps it in its cache."""
    home = Path(os.environ.get("TRITON_HOME", "~")).expanduser()
    cache = Path(os.environ.get("TRITON_CACHE_DIR", home / ".triton/cache"))
    compiler = _which(os.environ["CC"]) if "CC" in os.environ else _which("gcc") or _which("clang")
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    header = next((str(p) for each in folders if (p := Path(each, "Python.h")).exists()), None)
    cached = not (compiler and header) and any(cache.glob("*/cuda_utils*.so"))
    return [
        _presence("Triton", _version("triton", "triton"), "Install it: pip install triton."),
        _presence("C compiler", compiler, "Install gcc, or set CC.", fatal=not cached),
        _presence("Python.h", header, "Install Python's headers: python3-dev.", fatal=not cached),
    ]


def flashinfer_checks() -> list[Check]:
    """FlashInfer builds a module with ninja and nvcc, unless it was installed prebuilt."""
    oldest, unchecked = FLASHINFER_VERSIONS
    advice = f"pip install 'flashinfer-python>={oldest},<{unchecked}'."
    if not (version := _version("flashinfer", "flashinfer-python")):
        return [Check("FlashInfer", "not found", f"Install it: {advice}")]
    package = Check("FlashInfer", version)
    if version == _UNKNOWN or Version(version) >= Version(unchecked):
        package = Check("FlashInfer", version, f"That is untested. If it fails: {advice}", False)
    elif Version(version) < Version(oldest):
        package = Check("FlashInfer", version, f"That is too old: {advice}")

    toolkit = f"Install the CUDA toolkit of torch's version, or set CUDA_HOME: {_TOOLKIT_URL}."
    base = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", "~")).expanduser()
    built = any(base.glob(f".cache/flashinfer/{version}/*/cached_ops/*/*.so"))
    tools = [
        _presence("ninja", _which("ninja"), "Install it: pip install ninja."),
        _presence("nvcc", _find_nvcc(), toolkit, fatal=not built),
        _presence("C++ compiler", _which(os.environ.get("CXX", "c++")), "Install g++.", not built),
    ]
    aot = package_folder("flashinfer") / "data/aot"
    if importlib.util.find_spec("flashinfer_jit_cache") or any(aot.glob("*/*.so")):
        excuse = "not found, and not needed for FlashInfer's prebuilt modules"
        tools = [Check(tool.name, excuse) if tool.problem else tool for tool in tools]
    return [package, *tools]


def shm_check() -> Check:
    """NCCL's ranks on one host meet in /dev/shm, of which Docker gives only 64 MiB."""
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    advice = "With several ranks, NCCL may need more. A container needs --shm-size 2g."
    return Check(
        "/dev/shm", f"{free >> 20:,} MiB free", advice if free < MIN_SHM_BYTES else None, False
    )


def _presence(name: str, found: str | None, advice: str, fatal: bool = True) -> Check:
    return Check(name, found) if found else Check(name, "not found", advice, fatal)


def _which(command: str) -> str | None:
    """`command` may have arguments, as in CXX="ccache g++"."""
    return shutil.which(command.partition(" ")[0], path=tool_path())


def _version(module: str, distribution: str) -> str | None:
    """A module may come from a source tree, or from a distribution of another name."""
    versions = (each.version for each in importlib.metadata.distributions(name=distribution))
    return next(versions, _UNKNOWN) if importlib.util.find_spec(module) else None


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else Path(os.devnull)


def _find_nvcc() -> str | None:
    """Its path and release."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    default = f"{home}/bin/nvcc" if home else _which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not (nvcc := _which(os.environ.get("FLASHINFER_NVCC", default))):
        return None
    said = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return ", ".join([nvcc, *re.findall(r"release [\d.]+", said)])


def _driver_release() -> str:
    path = Path("/sys/module/nvidia/version")
    return f"{path.read_text().strip()}, " if path.exists() else ""
