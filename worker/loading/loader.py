"""Knows which part of which stored tensor goes where, as the layers have registered it."""

import itertools
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ...protocol.errors import StartError
from .safetensors import StoredTensor, open_tensors

FLOATS = ("F32", "F16", "BF16")


class DummyValues(NamedTuple):
    """What `--load-format dummy` fills a tensor with. Bytes that have any spread are uniform."""

    mean: float = 0.0
    std: float = 0.0


DUMMY_MATRIX, DUMMY_BIAS, DUMMY_ONES = DummyValues(std=0.02), DummyValues(), DummyValues(mean=1.0)


class Needed(NamedTuple):
    """A stored tensor, with the shapes and types that it may have."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    optional: bool = False

    def check(self, stored: Mapping[str, StoredTensor], folder: str) -> None:
        if (name := self.name) not in stored:
            if not self.optional:
                raise StartError(f"the weights in {folder} lack {name}")
        elif (dtype := stored[name].get_dtype()) not in self.dtypes:
            raise StartError(
                f"{name} is {dtype}, but with its config's quantisation the model needs "
                + " or ".join(self.dtypes)
            )
        elif tuple(shape := stored[name].get_shape()) not in self.shapes:
            raise StartError(f"{name} has shape {shape}, but the model needs {[*self.shapes[0]]}")


class ComputedSource(NamedTuple):
    """Weights that are made from several stored tensors, as quantised ones are."""

    needed: list[Needed]
    size: int  # about that many bytes
    fill: Callable[[Mapping[str, StoredTensor] | None], None]  # with None, randomly


class Source(NamedTuple):
    """The stored tensor `name` must have `shape`. Its part `part` is copied to `target`."""

    name: str
    shape: tuple[int, ...]
    part: tuple[slice, ...]
    target: torch.Tensor  # a view with the part's elements in their order, in any shape
    dummy: DummyValues
    repack: Callable[[torch.Tensor], torch.Tensor] | None = None  # on the target's device
    may_be_transposed: bool = False  # a stack of matrices, whose stored shape then says so

    @property
    def needed(self) -> Needed:
        shapes = (self.shape, self._transposed_shape) if self.may_be_transposed else (self.shape,)
        return Needed(self.name, shapes, FLOATS if self.target.is_floating_point() else ("U8",))

    @property
    def _transposed_shape(self) -> tuple[int, ...]:
        count, rows, columns = self.shape
        return count, columns, rows

    def copy_from(self, stored: StoredTensor | torch.Tensor) -> None:
        shape = stored.shape if isinstance(stored, torch.Tensor) else stored.get_shape()
        if self.may_be_transposed and tuple(shape) != self.shape:
            matrices, rows, columns, *_ = *self.part, slice(None)
            values = stored[matrices, columns, rows].mT
        else:
            values = stored[self.part]
        if self.repack:
            values = self.repack(values.to(self.target.device))
        target = self.target[: len(values)]  # the last rank's vocabulary may be padded
        target.copy_(values.reshape(target.shape))


class WeightLoader:
    """Loads in place, so that CUDA graphs stay valid when the weights are updated."""

    def __init__(
        self, ignorable: Iterable[str], renames: dict[str, str], companions: Iterable[str] = ()
    ) -> None:
        """`renames` turn parts of stored names into those that the layers know.

        `companions` name the tensors that are stored beside a quantised "weight", or in its place.
        """
        self._companions = list(companions)
        self.computed: list[ComputedSource] = []
        self._ignorable = [re.compile(pattern) for pattern in ignorable]
        self.renames = renames
        self._alternatives: list[tuple[list[Source], ...]] = []
        self._skipped: set[str] = set()
        self._claimed: set[str] = set()

    def add(self, source: Source) -> None:
        self.add_alternatives([source])

    def add_alternatives(self, *layouts: list[Source]) -> None:
        """Checkpoints store these weights in one of several ways. The first found is read."""
        self._alternatives.append(layouts)
        self.claim(_module_of(layouts[0][0].name))

    def add_computed(self, source: ComputedSource) -> None:
        self.computed.append(source)
        self.claim(_module_of(source.needed[0].name))

    def skip(self, name: str) -> None:
        """The tensor may be stored, and isn't needed. Others of its module would be."""
        self._skipped.add(name)
        if name.endswith(".weight"):
            self._skipped.update(_module_of(name) + end for end in self._companions)
        self.claim(_module_of(name))

    def claim(self, prefix: str) -> None:
        """We run this module, so a tensor in it that nothing reads would mean wrong output."""
        self._claimed.add(prefix)

    @property
    def all_sources(self) -> list[Source]:
        """Those of every layout."""
        return [source for layouts in self._alternatives for each in layouts for source in each]

    def ignores(self, name: str) -> bool:
        return name in self._skipped or any(each.fullmatch(name) for each in self._ignorable)

    def check(self, folder: str) -> list[str]:
        """Raise `StartError` unless the folder's tensors fit. Returns those of other modules."""
        with open_tensors(Path(folder), self.renames) as stored:
            needed = [each for source in self.computed for each in source.needed]
            needed += [source.needed for source in self.sources(stored)]
            for each in needed:
                each.check(stored, folder)
            others = sorted(stored.keys() - {each.name for each in needed})
            unread = [name for name in others if not self.ignores(name)]
        if claimed := [name for name in unread if name.startswith(tuple(self._claimed))]:
            raise StartError(
                f"the weights in {folder} have {claimed[0]}, which this architecture and its "
                "config.json have no use for; serving without it would give wrong output"
            )
        return unread

    def load(self, folder: str, before_copy: Callable[[int], None] = lambda _: None) -> list[str]:
        """Read this rank's part of each tensor, and give its size to `before_copy` first.

        Returns what `check` does.
        """
        unused = self.check(folder)
        with open_tensors(Path(folder), self.renames) as stored:
            for source in self.sources(stored):
                before_copy(source.target.nbytes)
                source.copy_from(stored[source.name])
            for computed in self.computed:
                before_copy(computed.size)
                computed.fill(stored)
        return unused

    def load_dummy(self) -> None:
        """Each tensor is seeded by its name, so all ranks, replicas and restarts agree."""
        for name, group in itertools.groupby(self.sources(()), lambda source: source.name):
            first, *others = group
            values, (mean, std) = first.target.new_empty(first.shape), first.dummy
            generator = torch.Generator(values.device).manual_seed(zlib.crc32(name.encode()))
            if not std:
                values.fill_(mean)
            elif values.is_floating_point():
                values.normal_(mean, std, generator=generator)
            else:
                values.random_(generator=generator)
            for source in (first, *others):
                source.copy_from(values)
        for computed in self.computed:
            computed.fill(None)

    def sources(self, stored: Collection[str]) -> list[Source]:
        """Those of the layouts that these names belong to."""
        chosen = (
            next((layout for layout in layouts if layout[0].name in stored), layouts[0])
            for layouts in self._alternatives
        )
        return [*itertools.chain.from_iterable(chosen)]


def _module_of(name: str) -> str:
    return name.rpartition(".")[0] + "."
