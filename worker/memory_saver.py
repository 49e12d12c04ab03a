"""Finds torch_memory_saver's library, which a worker must preload to sleep. It needs no torch.

The library replaces `cudaMalloc`, so that physical memory can go while addresses stay.
"""

import os
import runpy

from ..protocol.settings import Settings
from .requirements import find_driver, package_folder

PRELOADED = "torch_memory_saver_hook_mode_preload"


def sleep_obstacle() -> str | None:
    """Why a GPU worker on this host can't sleep."""
    if not _libraries():
        return "it needs torch-memory-saver: pip install 'stretto[cuda]'"
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if any(word in os.environ.get(name, "") for word in ("expandable_segments:True", "Async")):
            return f"it needs torch's default allocator, and {name} chooses another"
    return None


def sleep_environment(settings: Settings) -> dict[str, str]:
    """A worker's variables, by which all that it allocates can be moved to the host."""
    if not settings.wants_sleep or settings.device == "cpu" or sleep_obstacle():
        return {}
    if not ((driver := find_driver()) and driver.gpus):
        return {}
    preload = ":".join(filter(None, [*_libraries(), os.environ.get("LD_PRELOAD")]))
    return {
        "LD_PRELOAD": preload,
        "TMS_INIT_ENABLE": "1",
        "TMS_INIT_ENABLE_CPU_BACKUP": "1",
        # Otherwise a graph's collectives may keep hold of their buffers' physical memory.
        "NCCL_GRAPH_REGISTER": "0",
    }


def _libraries() -> list[str]:
    """The hook, and then torch's CUDA runtime, which pip puts where the linker doesn't look."""
    torch = package_folder("torch")
    major = (runpy.run_path(str(torch / "version.py"))["cuda"] or "").partition(".")[0]
    hooks = [*package_folder("torch_memory_saver").parent.glob(f"{PRELOADED}_cu{major}.*.so")]
    runtimes = [*torch.parent.glob(f"nvidia/*/lib/libcudart.so.{major}")]
    return [str(path) for path in hooks[:1] + runtimes[:1]] if hooks else []
