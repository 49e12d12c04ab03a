"""Checks and loads a trainer's tensors, which replace some or all of those of a folder."""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from ...protocol.control import ReceivedWeights
from ...protocol.errors import StartError
from ...protocol.transfers import DTYPES, SentTensor
from .loader import Needed, WeightLoader
from .safetensors import StoredTensor, list_tensors, open_file, open_tensors, renamed

_TORCH_NAMES = {ours: theirs for theirs, (ours, _) in DTYPES.items()}


class ReceivedLoader(NamedTuple):
    loader: WeightLoader
    folder: str | None  # of the tensors that the trainer hasn't sent; None for dummy ones

    def check(self, tensors: list[SentTensor]) -> None:
        """Raise `StartError` unless the model has a place for each."""
        loader = self.loader
        needed: dict[str, Needed] = {s.name: s.needed for s in loader.all_sources}
        needed |= {each.name: each for source in loader.computed for each in source.needed}
        unknown = []
        for sent in tensors:
            if (wanted := needed.get(name := renamed(sent.name, loader.renames))) is None:
                unknown += [] if loader.ignores(name) else [name]
            elif DTYPES[sent.dtype][0] not in wanted.dtypes:
                dtypes = " or ".join(_TORCH_NAMES[each] for each in wanted.dtypes)
                raise StartError(f"{sent.name} is {sent.dtype}, but the model needs {dtypes}")
            elif sent.shape not in wanted.shapes:
                shapes = [*sent.shape], [*wanted.shapes[0]]
                raise StartError(f"{sent.name} has shape %s, but the model needs %s" % shapes)
        # A checkpoint may have modules that we don't run, and then so does its trainer.
        stored = list_tensors(Path(self.folder), loader.renames) if unknown and self.folder else {}
        # Inside those, transformers' names may differ from the stored ones.
        unserved = {*map(_top_module, stored)} - {*map(_top_module, needed)}
        for name in unknown:
            if name not in stored and _top_module(name) not in unserved:
                raise StartError(f"the model has no tensor {name}")

    def count_missing(self, names: Collection[str]) -> int:
        """How many more tensors it would take to replace all the weights."""
        given = {renamed(name, self.loader.renames) for name in names}
        needed = {source.name for source in self.loader.sources(given)}
        for source in self.loader.computed:
            needed.update(each.name for each in source.needed if not each.optional)
        return len(needed - given)

    def load(
        self, received: ReceivedWeights, only_fresh: bool, before_copy: Callable[[int], None]
    ) -> None:
        """`only_fresh` says that the model holds the weights that these follow."""
        loader, renames = self.loader, self.loader.renames
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(open_file(Path(path), renames)) for path in received.files]
            stored = {name: tensor for file in files for name, tensor in file.items()}
            if only_fresh:
                files = files[len(files) - received.fresh :]
            elif self.count_missing(stored) and self.folder:
                loader.load(self.folder, before_copy)
            elif self.count_missing(stored):
                loader.load_dummy()
            # In the order of arrival, in case two layouts of the same weights were sent.
            order = {name: i for i, file in enumerate(files) for name in file}
            sources = [source for source in loader.all_sources if source.name in order]
            for source in sorted(sources, key=lambda source: order[source.name]):
                before_copy(source.target.nbytes)
                source.copy_from(stored[source.name])
            changed = [c for c in loader.computed if any(n.name in order for n in c.needed)]
            stored = self._with_companions([n for c in changed for n in c.needed], stored, stack)
            for computed in changed:
                before_copy(computed.size)
                computed.fill(stored)

    def _with_companions(
        self, needed: list[Needed], stored: dict[str, StoredTensor], stack: contextlib.ExitStack
    ) -> dict[str, StoredTensor]:
        """Matrices that are quantised together are read together, even if only one was sent."""
        if self.folder and any(each.name not in stored and not each.optional for each in needed):
            in_folder = stack.enter_context(open_tensors(Path(self.folder), self.loader.renames))
            stored = in_folder | stored
        for each in needed:
            each.check(stored, "the trainer's update")
        return stored


def _top_module(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]
