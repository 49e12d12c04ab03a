"""Checks a host for a GPU start, before any download or compile."""

from ..protocol.logs import log
from ..protocol.settings import Settings
from ..worker import requirements


def check_host(settings: Settings, workers: int) -> str | None:
    """Raise `StartError` if so many workers can't start on this host's GPUs.

    Returns a warning if `--device auto` will fall back to the CPU although there is a GPU.
    """
    if settings.device == "cpu":
        return None
    driver = requirements.find_driver()
    if settings.device == "auto" and not (driver and (driver.gpus or driver.error)):
        return None
    checks = requirements.driver_checks(driver)
    if settings.device == "auto" and (problems := [str(c) for c in checks if c.problem]):
        warning = f"SERVING ON THE CPU, because the GPU can't be used. {' '.join(problems)}"
        log.warning("%s", warning)
        return warning
    if driver and driver.gpus:
        checks += requirements.gpu_checks(driver.gpus[:workers]) + requirements.triton_checks()
    requirements.require(checks)
    if not settings.deterministic:
        # Not every model uses FlashInfer, so it is left to the worker to refuse.
        checks += requirements.flashinfer_checks()
    if settings.tensor_parallel_size > 1 and settings.tensor_parallel_backend != "gloo":
        checks.append(requirements.shm_check())
    for check in checks:
        if check.problem:
            log.warning("%s", check)
    return None
