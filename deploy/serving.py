"""Resolves the settings, binds the HTTP port and runs the supervisor."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ..protocol.control import Directory
from ..protocol.cores import usable_cores
from ..protocol.credentials import api_key
from ..protocol.errors import StartError
from ..protocol.logs import configure, log
from ..protocol.model import ModelInfo
from ..protocol.settings import Settings
from ..tokenizer_proc.front.response_store import check_store_file
from .config.adapters import resolve_lora
from .config.checkpoint import read_checkpoint
from .config.speculation import resolve_speculation
from .launchers.local import Launcher, LocalLauncher, private_folder
from .preflight import check_host
from .supervision.listeners import bind_http
from .supervision.supervisor import Supervisor


def serve(settings: Settings, on_ready: Callable[[Directory], None]) -> None:
    """Run until SIGINT or SIGTERM. Call it from the main thread."""
    configure(settings)
    settings = _with_host_defaults(settings)
    assert settings.api_server_count
    with contextlib.ExitStack() as stack:
        listeners = bind_http(settings.host, settings.port, settings.api_server_count)
        for listener in listeners:
            stack.enter_context(listener)
        settings = replace(settings, port=listeners[0].getsockname()[1])
        workers = settings.tensor_parallel_size * settings.data_parallel_size
        # With Ray, each node checks itself.
        warning = check_host(settings, workers) if settings.ray_address is None else None

        def announce(directory: Directory) -> None:
            if warning:  # again, since the start's other lines have followed it
                log.warning("%s", warning)
            on_ready(directory)

        log.info("Reading %s", settings.model)
        model = read_checkpoint(settings)
        settings, model = resolve_speculation(_with_model_defaults(settings, model), model)
        settings, adapters = resolve_lora(settings, model)
        folder = stack.enter_context(private_folder())
        launcher = stack.enter_context(contextlib.closing(_launcher(settings, folder)))
        received = folder
        if settings.weight_transfer_dir:
            received = stack.enter_context(private_folder(settings.weight_transfer_dir))
        Supervisor(settings, model, adapters, folder, received, launcher, listeners, announce).run()


def _launcher(settings: Settings, folder: str) -> Launcher:
    if settings.ray_address is None:
        return LocalLauncher(settings, folder)
    if not importlib.util.find_spec("ray"):
        raise StartError("--ray-address needs Ray: pip install 'stretto[ray]'")
    from .launchers.ray_launcher import RayLauncher

    return RayLauncher(settings)


def _with_host_defaults(settings: Settings) -> Settings:
    if (allowed := settings.allow_weight_updates) is not None and not (
        allowed and Path(allowed).is_dir()
    ):
        raise StartError(f"--allow-weight-updates: {allowed!r} is not a folder")
    _check_weight_transfer(settings)
    cors_options = settings.allowed_methods, settings.allowed_headers, settings.allow_credentials
    if any(cors_options) and not settings.allowed_origins:
        raise StartError(
            "--allowed-methods, --allowed-headers and --allow-credentials need --allowed-origins"
        )
    if settings.response_store is not None:
        check_store_file(Path(settings.response_store).expanduser())
    cores = usable_cores()
    quarter = min(cores // 4, 4)
    return replace(
        settings,
        api_key=api_key(settings),
        api_server_count=settings.api_server_count or max(quarter, 1),
        grammar_compilers=settings.grammar_compilers or min(max(cores // 2, 2), 8),
    )


def _check_weight_transfer(settings: Settings) -> None:
    folder = settings.weight_transfer_dir
    if (folder is not None or settings.trainer_vllm_version) and not settings.allow_weight_transfer:
        raise StartError(
            "--weight-transfer-dir and --trainer-vllm-version need --allow-weight-transfer"
        )
    if folder is not None and not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
        raise StartError(f"--weight-transfer-dir: {folder!r} is not a writable folder")
    if settings.allow_weight_transfer and settings.ray_address is not None:
        raise StartError(
            "--allow-weight-transfer can't be used with --ray-address. Run a server on each node, "
            "which can all join one trainer's group, or use --allow-weight-updates."
        )


def _with_model_defaults(settings: Settings, model: ModelInfo) -> Settings:
    if model.eos_ids and not settings.skip_tokenizer_init:
        return settings
    if settings.grammar_backend not in ("auto", "none"):
        raise StartError("--grammar-backend needs a tokenizer, and a model with an EOS id")
    return replace(settings, grammar_backend="none")
