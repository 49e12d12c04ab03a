"""Knows which part of which stored tensor goes where, as the layers have registered it."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from ...protocol.errors import StartError
from .safetensors import StoredTensor, open_tensors


class DummyValues(NamedTuple):
    """The normal distribution that `--load-format dummy` draws a tensor from."""

    mean: float = 0.0
    std: float = 0.0


DUMMY_MATRIX, DUMMY_BIAS = DummyValues(std=0.02), DummyValues()


@dataclass
class _Expected:
    shape: tuple[int, ...]
    dummy: DummyValues
    parts: list[tuple[tuple[slice, ...], torch.Tensor]] = field(default_factory=list)

    def copy_from(self, stored: StoredTensor | torch.Tensor) -> None:
        for index, target in self.parts:
            part = stored[index]
            target[: len(part)].copy_(part)  # the last rank's vocabulary may be padded


class WeightLoader:
    """Loads in place, so that CUDA graphs stay valid when the weights are updated."""

    def __init__(self, ignorable: Iterable[str]) -> None:
        self._ignorable = [re.compile(pattern) for pattern in ignorable]
        self._expected: dict[str, _Expected] = {}  # by stored name
        self._claimed: set[str] = set()

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        index: tuple[slice, ...],
        target: torch.Tensor,
        dummy: DummyValues,
    ) -> None:
        """The stored tensor `name` must have `shape`. Its part `index` is copied to `target`."""
        self._expected.setdefault(name, _Expected(shape, dummy)).parts.append((index, target))
        self.claim(name.rpartition(".")[0] + ".")

    def skip(self, name: str) -> None:
        """The tensor may be stored, and isn't needed. Others of its module would be."""
        self._ignorable.append(re.compile(re.escape(name)))
        self.claim(name.rpartition(".")[0] + ".")

    def claim(self, prefix: str) -> None:
        """We run this module, so a tensor in it that nothing reads would mean wrong output."""
        self._claimed.add(prefix)

    def check(self, folder: str) -> list[str]:
        """Raise `StartError` unless the folder's tensors fit. Returns those of other modules."""
        with open_tensors(Path(folder)) as stored:
            for name, expected in self._expected.items():
                if name not in stored:
                    raise StartError(f"the weights in {folder} lack {name}")
                dtype, shape = stored[name].get_dtype(), stored[name].get_shape()
                if dtype not in ("F32", "F16", "BF16"):
                    raise StartError(f"{name} is {dtype}: quantisation is not supported")
                if shape != (needed := list(expected.shape)):
                    raise StartError(f"{name} has shape {shape}, but the model needs {needed}")
            unread = [
                name
                for name in sorted(stored.keys() - self._expected.keys())
                if not any(pattern.fullmatch(name) for pattern in self._ignorable)
            ]
        if claimed := [name for name in unread if name.startswith(tuple(self._claimed))]:
            raise StartError(
                f"the weights in {folder} have {claimed[0]}, which this architecture and its "
                "config.json have no use for; serving without it would give wrong output"
            )
        return unread

    def load(self, folder: str) -> list[str]:
        """Read this rank's part of each tensor. Returns what `check` does."""
        unused = self.check(folder)
        with open_tensors(Path(folder)) as stored:
            for name, expected in self._expected.items():
                expected.copy_from(stored[name])
        return unused

    def load_dummy(self) -> None:
        """Each tensor is seeded by its name, so all ranks, replicas and restarts agree."""
        for name, expected in self._expected.items():
            target = expected.parts[0][1]
            generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
            values = target.new_empty(expected.shape)
            expected.copy_from(values.normal_(*expected.dummy, generator=generator))
