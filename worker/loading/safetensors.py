"""Opens a checkpoint's safetensors files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open

from ...protocol.errors import StartError

# What a missing, cut-off or malformed file or index can raise.
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError)


class StoredTensor(Protocol):
    """A tensor in a file. Only the part that is indexed is read."""

    def get_dtype(self) -> str: ...

    def get_shape(self) -> list[int]: ...

    def __getitem__(self, index: tuple[slice, ...] | EllipsisType) -> torch.Tensor: ...


class TensorInfo(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


def list_tensors(folder: Path, renames: dict[str, str]) -> dict[str, TensorInfo]:
    with open_tensors(folder, renames) as stored:
        return {name: TensorInfo(t.get_dtype(), tuple(t.get_shape())) for name, t in stored.items()}


@contextlib.contextmanager
def open_tensors(folder: Path, renames: dict[str, str]) -> Iterator[dict[str, StoredTensor]]:
    index = folder / "model.safetensors.index.json"
    stored: dict[str, StoredTensor] = {}
    with contextlib.ExitStack() as stack:
        try:
            files = ["model.safetensors"]
            if index.exists():
                files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            for name in files:
                if Path(name).name != name:
                    raise ValueError(f"the index names {name}, which is not in the folder itself")
                stored |= stack.enter_context(open_file(folder / name, renames))
            for path in folder.glob("*_Dense/model.safetensors"):  # sentence-transformers' modules
                file = stack.enter_context(safe_open(path, framework="pt"))
                keys = file.keys()
                stored |= {f"{path.parent.name}.{key}": file.get_slice(key) for key in keys}
        except _READ_ERRORS as error:
            raise StartError(f"can't read the safetensors in {folder}: {error}") from None
        yield stored


@contextlib.contextmanager
def open_file(path: Path, renames: dict[str, str]) -> Iterator[dict[str, StoredTensor]]:
    try:
        opened = safe_open(path, framework="pt")
    except _READ_ERRORS as error:
        raise StartError(f"can't read the safetensors in {path.parent}: {error}") from None
    with opened as file:
        yield {renamed(key, renames): file.get_slice(key) for key in file.keys()}  # noqa: SIM118


def renamed(name: str, renames: dict[str, str]) -> str:
    """A part that starts with "^" is replaced only at the start of a name."""
    for old, new in renames.items():
        name = f"^{name}".replace(old, new).removeprefix("^")
    return name
