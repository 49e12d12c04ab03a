"""The command line and the supervisor. Public: `launch` and `StartError`."""

from typing import TYPE_CHECKING, Any

from ..protocol.errors import StartError

if TYPE_CHECKING:
    from .launching import launch

__all__ = ["StartError", "launch"]


def __getattr__(name: str) -> Any:
    # Imported lazily: every child process imports this package, and none needs the SDK.
    if name == "launch":
        from .launching import launch

        return launch
    raise AttributeError(name)
