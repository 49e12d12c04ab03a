"""`stretto doctor`: the checks of a GPU start, and the versions that a bug report needs."""

import argparse
import asyncio
import importlib.metadata
import platform

import msgspec

from ...protocol import VERSION
from ...protocol.cores import usable_cores
from ...worker import requirements
from ...worker.requirements import Check
from . import CommandError, CommandParser
from .inputs import printable
from .remote import Remote, add_server

_LIBRARIES = ("xgrammar", "llguidance", "tokenizers", "pyzmq")


class _RunningServer(msgspec.Struct):
    version: str


def add_arguments(parser: CommandParser) -> None:
    add_server(parser, default=None)


async def _server_check(remote: Remote) -> Check:
    try:
        async with remote, remote.request("/health"), remote.request("/version") as response:
            server = msgspec.json.decode(await response.read(), type=_RunningServer)
    except CommandError as error:
        return Check("Server", remote.url, printable(str(error)))
    return Check("Server", printable(f"{remote.url} serves, with version {server.version}"))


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
    remotes = [Remote(arguments.url, arguments.api_key, silence=10)] if arguments.url else []
    servers = [asyncio.run(_server_check(remote)) for remote in remotes]
    for check in checks + servers:
        verdict = "ok" if not check.problem else "FAIL" if check.fatal else "warn"
        print(f"{verdict:5}{check.name:14}{check.found}")
        if check.problem:
            print(f"{'':19}{check.problem}")
    failed = any(check.problem and check.fatal for check in checks)
    print("\nA GPU start would fail; a CPU needs none of this." if failed else "\nReady for a GPU.")
    return int(failed or any(check.problem for check in servers))
