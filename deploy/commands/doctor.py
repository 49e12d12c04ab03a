"""`stretto doctor`: the checks of a GPU start, and the versions that a bug report needs."""

import argparse
import importlib.metadata
import platform

from ...protocol import VERSION
from ...protocol.cores import usable_cores
from ...worker import requirements
from ...worker.requirements import Check
from . import CommandParser

_LIBRARIES = ("xgrammar", "llguidance", "tokenizers", "pyzmq")


def add_arguments(parser: CommandParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    driver = requirements.find_driver()
    checks = [
        Check("Stretto", VERSION),
        Check("Python", platform.python_version()),
        Check("Host", f"{platform.platform()}, {usable_cores()} usable cores"),
        *(Check(name, importlib.metadata.version(name)) for name in _LIBRARIES),
        *requirements.driver_checks(driver),
        *requirements.gpu_checks(driver.gpus if driver else []),
        *requirements.triton_checks(),
        *requirements.flashinfer_checks(),
        requirements.shm_check(),
    ]
    for check in checks:
        verdict = "ok" if not check.problem else "FAIL" if check.fatal else "warn"
        print(f"{verdict:5}{check.name:14}{check.found}")
        if check.problem:
            print(f"{'':19}{check.problem}")
    failed = any(check.problem and check.fatal for check in checks)
    print("\nA GPU start would fail; a CPU needs none of this." if failed else "\nReady for a GPU.")
    return int(failed)
