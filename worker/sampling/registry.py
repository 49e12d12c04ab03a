"""Sampling providers by name."""

import pkgutil
import sys
from importlib.metadata import entry_points

from ...protocol.errors import StartError
from .provider import Provider

ENTRY_POINT_GROUP = "stretto.sampling_backends"
ALIASES = {"flashinfer_full": "flashinfer", "triton_full": "triton"}
# These are import paths, so that a provider's libraries are imported only if it is chosen.
BUILT_IN = {
    "torch": f"{__package__}.torch_provider:TorchProvider",
    "greedy": f"{__package__}.torch_provider:GreedyProvider",
    "flashinfer": f"{__package__}.flashinfer_provider:FlashInferProvider",
    "triton": f"{__package__}.triton_provider:TritonProvider",
}

_registered: dict[str, type[Provider]] = {}


def register_backend(name: str, cls: type[Provider]) -> None:
    """Make `cls` available as `sampling_backend=name` to servers that this process launches."""
    if name == "auto" or name in BUILT_IN or name in ALIASES or ":" in name:
        raise ValueError(f"{name!r} can't name a sampling backend: it is built in or has a colon")
    if not (isinstance(cls, type) and issubclass(cls, Provider)):
        raise TypeError(f"{cls!r} is not a subclass of {__package__}.Provider")
    _registered[name] = cls


def import_path(name: str) -> str | None:
    """The `module:Class` by which another process finds a class given to `register_backend`."""
    if (cls := _registered.get(name)) is None:
        return None
    if cls.__module__ == "__main__" or cls.__module__ not in sys.modules or "<" in cls.__qualname__:
        raise StartError(
            f"Workers can't import the sampling backend {name!r}: define {cls.__name__} at the "
            "top level of a module, not in a script or a function."
        )
    return f"{cls.__module__}:{cls.__qualname__}"


def resolve(name: str, on_gpu: bool) -> tuple[str, type[Provider]]:
    """The backend's canonical name, and its class."""
    name = ("triton" if on_gpu else "torch") if name == "auto" else ALIASES.get(name, name)
    if name in _registered:
        return name, _registered[name]
    paths = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
    if name not in paths and ":" not in name:
        known = ", ".join(["auto", *sorted({*paths, *_registered})])
        raise StartError(f"Unknown sampling backend {name!r}. Choose {known}, or module:Class.")
    try:
        cls = pkgutil.resolve_name(paths.get(name, name))
    except Exception as error:
        raise StartError(f"The sampling backend {name!r} can't be loaded: {error!r}") from error
    if not (isinstance(cls, type) and issubclass(cls, Provider)):
        raise StartError(f"The sampling backend {name!r} is no subclass of {__package__}.Provider.")
    return name, cls
