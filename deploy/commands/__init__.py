"""The tools beside `stretto serve`. Each has `add_arguments(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Callable
from typing import Any


class CommandParser(argparse.ArgumentParser):
    """A parser that lists its flags, so that a mistyped one gets a suggestion.

    argparse's own list is private.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        self.flags: list[str] = []
        super().__init__(*args, **options)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        return self._record(super().add_argument(*names, **options))

    def exclusive_group(self) -> Callable[..., argparse.Action]:
        """Returns an `add_argument` for flags of which at most one may be given."""
        group = self.add_mutually_exclusive_group()
        return lambda *names, **options: self._record(group.add_argument(*names, **options))

    def _record(self, action: argparse.Action) -> argparse.Action:
        self.flags += action.option_strings
        return action


class CommandError(Exception):
    """A tool can't do its job. Shown without a traceback, with exit status 2."""
